"""Launchers, and ranks that are signalled, stall or die."""

import multiprocessing
import os
import runpy
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed import run as torchrun

from megalith.parallel import PeerError, launch
from megalith.train import TrainError, load_settings, train
from megalith.train.engine.rank import run_rank
from megalith.train.preflight.job import prepare_job
from tests.support import ROOT, megalith
from tests.train.runs import CALM_ADAM, Run, assert_same_run, before_step


def train_and_signal(settings, step, number, process=None):
    """Rank 1 sends the signal, to itself unless another process is given."""

    def send():
        if os.environ.get("RANK", "1") == "1":
            os.kill(process or os.getpid(), number)

    with before_step(step, send):
        return train(settings)


def test_sigterm_to_the_launcher_saves_on_every_rank(configs, tmp_path):
    settings = [configs["gpt"], f"run_dir={tmp_path}", "duration.steps=10000", "parallel.sharding=optimizer"]
    first, second = launch(train_and_signal, 2, settings, 2, signal.SIGTERM, os.getpid())
    assert first["step"] == second["step"] < 10000
    assert signal.SIGTERM in (first.get("signal"), second.get("signal"))
    assert f"step={first['step']}" in Run(tmp_path).checkpoints


def test_a_stalled_rank_ends_the_job_at_the_timeout(configs, tmp_path):
    settings = [configs["gpt"], f"run_dir={tmp_path}", "hardware.timeout_minutes=0.05", "parallel.pipeline=2"]
    with pytest.raises(PeerError, match="waited 3 s for another rank"):
        launch(train_and_signal, 2, settings, 2, signal.SIGSTOP)


def run_rank_until_killed(job):
    with before_step(2 if os.environ["RANK"] == "1" else None, lambda: signal.raise_signal(signal.SIGKILL)):
        run_rank(job)


def test_a_dead_rank_ends_the_job_and_is_named(configs, tmp_path, monkeypatch):
    monkeypatch.setattr("megalith.train.engine.rank.run_rank", run_rank_until_killed)
    result = megalith("train", configs["gpt"], f"run_dir={tmp_path}", "hardware.devices=2")
    assert result.exit_code == 1
    assert "Error: rank 1 was killed" in result.stderr


def test_torchrun_restarts_after_a_rank_dies_and_the_run_carries_on(configs, baseline, tmp_path):
    settings = [str(configs["gpt"]), f"run_dir={tmp_path}/run", CALM_ADAM, "checkpoint.every=1"]
    (tmp_path / "job.py").write_text(
        f"import os, signal, {__name__} as tests\n"
        "is_first = os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'\n"
        f"tests.train_and_signal({settings}, 4 if is_first else None, signal.SIGKILL)\n"
        f"open('{tmp_path}/attempt' + os.environ['TORCHELASTIC_RESTART_COUNT'], 'w').close()\n"
    )
    flags = (
        "--standalone --local-addr localhost --nproc-per-node 2 --max-restarts 1 --start-method forkserver"
    )
    with ThreadPoolExecutor() as thread:  # On the main thread, torchrun would take this process's signals.
        thread.submit(torchrun.main, [*flags.split(), "--run-path", str(tmp_path / "job.py")]).result()
    assert [path.name for path in tmp_path.glob("attempt*")] == ["attempt1"]
    assert not (tmp_path / "run/run_0").exists()  # It did not start afresh.
    assert_same_run(Run(tmp_path / "run"), baseline("gpt", CALM_ADAM), 1e-5)


def test_two_runs_cannot_share_a_folder_and_a_dead_ones_lock_frees_itself(configs, baseline, tmp_path):
    settings = [configs["gpt"], f"run_dir={tmp_path}"]
    first = multiprocessing.get_context("forkserver").Process(
        target=train_and_signal, args=(settings, 2, signal.SIGSTOP)
    )
    first.start()
    try:
        while first.is_alive() and not ((tmp_path / "metrics.jsonl").exists() and Run(tmp_path).rows):
            time.sleep(0.05)
        with pytest.raises(TrainError, match="another run is using"):
            train(settings)
        with pytest.raises(TrainError, match="another run is using"):  # As if both had started at once.
            run_rank(prepare_job(load_settings(settings).config))
        assert Run(tmp_path).steps_with("loss") == [1]
    finally:
        first.kill()
        first.join()
    train(settings)
    assert_same_run(Run(tmp_path), baseline("gpt"))


@pytest.mark.parametrize(("ranks", "kills"), [(1, 2), (2, 2)])
@pytest.mark.slow
def test_a_short_soak(tmp_path, ranks, kills):
    soak = runpy.run_path(str(ROOT / "benchmarks" / "soak.py"))["soak"]
    outcome = soak(tmp_path, ranks, kills)
    assert (outcome.kills, outcome.differences) == (kills, [])
