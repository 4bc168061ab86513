import os
import signal
import subprocess
import sys

import pytest
import torch

import tests.ranks  # noqa: F401  Its ranks start sooner.
from megalith.parallel import RankError, join_world, launch


class MistakeError(ValueError):
    is_user_error = True


def collectives():
    with join_world() as world:
        return (
            world.everyone.sum(torch.tensor(world.rank + 1.0)).item(),
            world.everyone.gather(world.rank),
            os.environ["PROBE"],
        )


def fail_on_rank_one(how):
    with join_world(timeout_seconds=60) as world:
        if world.rank == 1:
            if how == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise {"mistake": MistakeError("bad file"), "bug": KeyError("lost")}[how]
        world.barrier()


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


def test_ranks_die_with_a_killed_launcher():
    rank = "import time; print('started', flush=True); time.sleep(600)"
    script = f"from megalith.parallel import launch; launch(exec, 2, {rank!r})"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        started = parent.stdout.read(16)
        parent.kill()
        # The pipe closes, and this returns, only when every process that holds it has ended.
        parent.communicate(timeout=60)
    assert started.count(b"started") == 2
