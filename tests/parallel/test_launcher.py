import os
import signal
import subprocess
import sys
import time

import pytest
import torch

from megalith.parallel import RankError, join_world, launch
from tests.support import ROOT


class MistakeError(ValueError):
    is_user_error = True


def collectives():
    with join_world() as world:
        return world.everyone.sum(torch.tensor(world.rank + 1.0)).item(), world.everyone.gather(world.rank), os.environ["PROBE"]


def fail_on_rank_one(how):
    with join_world(timeout_seconds=1 if how == "stall" else 60) as world:
        if world.rank == 1:
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            if how == "stall":
                time.sleep(600)
            raise {"mistake": MistakeError("bad file"), "bug": KeyError("lost")}[how]
        world.barrier()


def announce_and_wait():
    print(os.getpid(), flush=True)
    time.sleep(600)


def test_ranks_communicate_and_see_the_callers_environment(monkeypatch):
    for value in ("first", "second"):
        monkeypatch.setenv("PROBE", value)
        assert launch(collectives, 2) == [(3.0, [0, 1], value)] * 2


@pytest.mark.parametrize(
    ("how", "error", "text"),
    [
        ("mistake", MistakeError, "^bad file$"),
        ("bug", RankError, r"(?s)rank 1 failed.*KeyError: 'lost'"),
        ("kill", RankError, "rank 1 was killed"),
    ],
)
def test_the_failing_ranks_error_is_the_one_raised(how, error, text):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(error, match=text):
        launch(fail_on_rank_one, 2, how)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_stalled_rank_ends_the_job():
    with pytest.raises(RankError, match=r"(?i)timed? ?out"):
        launch(fail_on_rank_one, 2, "stall")


def test_ranks_die_with_a_killed_launcher():
    script = f"from {__name__} import *; launch(announce_and_wait, 2)"
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT, stdout=subprocess.PIPE) as parent:
        ranks = {int(parent.stdout.readline()) for _ in range(2)}
        parent.kill()
        # The pipe closes, and this returns, only when every process that holds it has ended.
        parent.communicate(timeout=60)
    assert len(ranks) == 2
