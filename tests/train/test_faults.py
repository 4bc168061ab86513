"""Damaged files, full disks, signals and changed settings cost no more than the steps since the last checkpoint."""

import errno
import io
import os
import resource
import shutil
import signal
import stat
import sys
import threading
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from megalith.parallel import launch
from megalith.train import TrainError, train
from megalith.train.callbacks import events, loggers
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.tensors import read_checkpoint_weights
from megalith.train.engine.engine import Engine
from tests.support import megalith
from tests.train.runs import VOCAB, Run, assert_same_run, before_step

EVERY_STEP = ("checkpoint.every=1", "checkpoint.keep=-1")


@pytest.fixture
def command(configs, tmp_path):
    return lambda *overrides: megalith("train", configs["gpt"], f"run_dir={tmp_path}/run", *overrides)


@pytest.fixture
def paused(copy_of):
    """A run of four steps that has saved its first three."""
    return copy_of("gpt", *EVERY_STEP, "duration.pause_every=3")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("__0_0.distcp", flip_a_bit),
        (".metadata", lambda path: os.truncate(path, 100)),
        ("__0_0.distcp", os.remove),
        ("checkpoint.json", flip_a_bit),
        ("tokenizer.json", flip_a_bit),
    ],
)
def test_a_damaged_checkpoint_is_reported_and_the_one_before_is_used(paused, command, baseline, name, harm):
    harm(paused.folder / "checkpoints/step=3" / name)
    messages = command().stderr
    assert "step=3 is damaged" in messages
    assert "Resuming after step 2" in messages
    assert_same_run(paused, baseline("gpt"))
    assert (paused.folder / "run_0/checkpoints/step=3").is_dir()


def test_all_ranks_pass_over_the_damage_that_one_finds(paused, run):
    flip_a_bit(paused.folder / "checkpoints/step=3/__0_0.distcp")
    flip_a_bit(paused.folder / "checkpoints/step=2/.metadata")
    assert run("gpt", "hardware.devices=2", name="run").steps_with("loss") == [1, 2, 3, 4]
    assert Run(paused.folder / "run_0").checkpoints == ["step=2", "step=3"]


def test_with_every_checkpoint_damaged_nothing_is_touched(paused, command):
    for path in paused.folder.glob("checkpoints/*/.metadata"):
        flip_a_bit(path)
    result = command()
    assert (result.exit_code, paused.steps_with("loss"), len(paused.checkpoints)) == (2, [1, 2, 3], 3)
    assert "every checkpoint" in result.stderr


def test_a_damaged_best_checkpoint_is_not_exported(paused, command):
    flip_a_bit(paused.folder / "checkpoints/step=1/__0_0.distcp")
    assert (
        "step=1 is damaged"
        in command("checkpoint.monitor=step", "checkpoint.mode=min", "checkpoint.export_best=true").stderr
    )
    torch.testing.assert_close(paused.weights, read_checkpoint_weights(paused.folder / "checkpoints/step=2"))


def test_a_checkpoint_is_written_while_training_goes_on_and_appears_once_synced(run, paused, monkeypatch):
    next_step_is_over, synced, seen = threading.Event(), set(), {}
    fsync, write_record = os.fsync, Checkpoint.write_record

    def note_sync(descriptor):
        if not (paused.folder.parent / "slow/checkpoints/step=1").exists():
            synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    def write_late(checkpoint, draft):
        write_record(checkpoint, draft)
        if checkpoint.progress.step == 1:
            seen["overlaps"] = next_step_is_over.wait(60)
            seen["visible"] = Run(checkpoint.path.parent.parent).checkpoints

    monkeypatch.setattr(os, "fsync", note_sync)
    monkeypatch.setattr(Checkpoint, "write_record", write_late)
    with before_step(2, next_step_is_over.set):
        folder = run("gpt", *EVERY_STEP, name="slow").folder / "checkpoints/step=1"
    assert seen == {"overlaps": True, "visible": []}
    assert {path.stat().st_ino for path in (folder, *folder.iterdir())} <= synced
    expected = read_checkpoint_weights(paused.folder / "checkpoints/step=1")
    torch.testing.assert_close(read_checkpoint_weights(folder), expected, rtol=0, atol=0)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_at_the_next_step_and_exits(command, baseline, tmp_path, number):
    with before_step(2, lambda: signal.raise_signal(number)):
        result = command()
    assert (result.exit_code, Run(tmp_path / "run").checkpoints) == (128 + number, ["step=3"])
    assert "The same command resumes" in result.stderr
    assert command().exit_code == 0
    assert_same_run(Run(tmp_path / "run"), baseline("gpt"))


def fail(*_, **__):
    raise BrokenPipeError(errno.EPIPE, "Broken pipe")


@pytest.mark.parametrize("moment", ["start", "signal"])
def test_failing_loggers_are_dropped_and_a_signal_still_saves(
    command, baseline, tmp_path, monkeypatch, moment
):
    """A scheduler's SIGTERM ends the helper process of Weights & Biases too."""
    service = SimpleNamespace(log=lambda _: None, define_metric=lambda *_, **__: None, finish=fail)
    wandb = SimpleNamespace(
        init=fail if moment == "start" else lambda **_: service, Error=KeyError, __spec__=os.__spec__
    )
    monkeypatch.setitem(sys.modules, "wandb", wandb)

    def end_helpers():
        service.log = fail
        monkeypatch.setattr(events.EventFile, "add", fail)
        signal.raise_signal(signal.SIGTERM)

    with before_step(2, end_helpers):
        result = command("log.wandb=true", "log.tensorboard=true")
    assert (result.exit_code, Run(tmp_path / "run").checkpoints) == (143, ["step=3"])
    assert [
        result.stderr.count(f"Warning: {name} failed") for name in ("TensorBoard", "Weights & Biases")
    ] == [1, 1]
    assert command().exit_code == 0
    assert_same_run(Run(tmp_path / "run"), baseline("gpt"))


def test_a_run_outlives_its_terminal_and_an_awkward_file_system(run, baseline, monkeypatch):
    fsync, unlink, held_open = os.fsync, os.unlink, []

    def sync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")
        fsync(descriptor)

    def unlink_like_nfs(path, **options):
        if str(path).endswith(".distcp"):
            held_open.append(path)
            raise OSError(errno.EBUSY, "Device or resource busy")
        unlink(path, **options)

    expected = baseline("gpt")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", sync_files_only)
        patch.setattr(os, "unlink", unlink_like_nfs)
        patch.setattr(sys, "stderr", type("Closed", (io.StringIO,), {"write": fail})())
        for _ in range(2):
            result = run(
                "gpt", "checkpoint.every=1", "checkpoint.keep=0", "duration.pause_every=2", name="nfs"
            )
    assert held_open and result.checkpoints == ["step=4"]
    assert_same_run(result, expected)


def train_with_little_room_on_the_last_rank(settings):
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    train(settings)


@pytest.mark.parametrize(("ranks", "background"), [(1, False), (2, True)])
def test_a_checkpoint_that_does_not_fit_keeps_the_earlier_ones(
    configs, paused, run, baseline, ranks, background
):
    settings = [configs["gpt"], f"run_dir={paused.folder}", f"checkpoint.background={background}"]
    with pytest.raises(TrainError, match=r"step 4 was not saved.*File too large.*Free some space"):
        launch(train_with_little_room_on_the_last_rank, ranks, [*settings, "checkpoint.keep=0"])
    assert paused.checkpoints == ["step=1", "step=2", "step=3"]
    assert_same_run(run("gpt", name="run"), baseline("gpt"))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")  # noqa: PTH110
def test_a_full_disk_under_the_metrics(paused, command, monkeypatch):
    metrics = loggers._Metrics
    monkeypatch.setattr(loggers, "_Metrics", lambda _: metrics(Path("/dev/full")))
    result = command()
    assert (result.exit_code, len(paused.checkpoints)) == (2, 3)
    assert "(No space left on device). Free some space" in result.stderr


@pytest.mark.parametrize(
    ("settings", "last_step", "message"),
    [
        ("precision.fixed_scale=1e30", 4, "every step was skipped"),
        (
            "precision.initial_scale=1e31 precision.min_scale=1e30 duration.steps=70",
            50,
            "in 50 steps in a row",
        ),
    ],
)
def test_a_run_without_an_update_fails_and_leaves_no_model(command, tmp_path, settings, last_step, message):
    tiny = ("model.num_layers=1", "batch.micro_size=1", "batch.global_size=1", "checkpoint.every=1")
    result, run = command("precision.dtype=fp16", *tiny, *settings.split()), Run(tmp_path / "run")
    assert (result.exit_code, run.steps_with("loss")[-1], run.checkpoints) == (2, last_step, [])
    assert message in result.stderr and "a lower loss scale (precision." in result.stderr
    assert megalith("predict", run.folder, "--text", "the").exit_code == 2


@pytest.mark.parametrize("steps", [4, 5, 70])
def test_wrecked_weights_are_not_exported_and_push_out_no_sound_checkpoint(paused, command, steps):
    settings = ("checkpoint.every=1", "checkpoint.keep=0", f"duration.steps={steps}", "batch.micro_size=8")
    result = command(*settings, "optimizer.lr=1e20")
    assert (result.exit_code, paused.checkpoints[-1], (paused.folder / "model").exists()) == (
        2,
        "step=3",
        False,
    )
    assert "checkpoints/step=3. Resume with a lower optimizer.lr" in result.stderr
    assert command(*settings, "duration.steps=5").exit_code == 0
    assert (paused.column("skipped"), paused.checkpoints) == ([False] * 5, ["step=5"])


def test_a_save_reads_no_earlier_checkpoint(run, monkeypatch):
    reads, read = [], Checkpoint.read
    monkeypatch.setattr(Checkpoint, "read", lambda path: reads.append(path) or read(path))
    assert len(run("gpt", *EVERY_STEP).checkpoints) == 4
    assert reads == []


def test_a_dataset_that_is_cut_short_during_a_run_is_named(command, corpus, tmp_path):
    for ending in ("bin", "idx"):
        shutil.copy(corpus / f"documents.{ending}", tmp_path)
    with before_step(2, lambda: os.truncate(tmp_path / "documents.bin", 0)):
        result = command(f"data.prefixes={tmp_path}/documents", "duration.steps=20")
    assert result.exit_code == 2
    assert "documents.bin or its .idx was truncated" in result.stderr


def fill_a_gpu(*_, **__):
    raise torch.OutOfMemoryError("CUDA out of memory.")


@pytest.mark.parametrize(
    "step", [fill_a_gpu, lambda *_, **__: torch.empty(2**58), lambda *_, **__: bytearray(2**60)]
)
def test_running_out_of_memory_names_the_settings_to_try(command, step):
    with patch.object(Engine, "step", step):
        result = command()
    assert result.exit_code == 2
    assert "a lower batch.micro_size, memory.recompute=full" in result.stderr


def test_a_resume_refuses_another_tokenizer(paused, command, tmp_path):
    *rest, last_but_one, last = VOCAB.read_text().splitlines()
    (tmp_path / "vocab.txt").write_text("\n".join([*rest, last, last_but_one]) + "\n")
    result = command(f"tokenizer.vocab_file={tmp_path}/vocab.txt")
    assert (result.exit_code, paused.steps_with("loss")) == (2, [1, 2, 3])
    assert "tokenizer.vocab_file was" in result.stderr and "the tokenizer gives other ids" in result.stderr
