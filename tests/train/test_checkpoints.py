import json
import os
import pickle

import pytest
import torch

from megalith.parallel import CheckpointError
from megalith.train import Predictor, TrainError, train
from megalith.train.checkpoint.checkpoints import Checkpoint, checkpoint_name
from megalith.train.checkpoint.tensors import read_checkpoint_weights
from tests.support import megalith
from tests.train.runs import Run, assert_same_run


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ("checkpoint.keep=2 checkpoint.monitor=step checkpoint.mode=min", [1, 2, 5]),
        ("checkpoint.keep=2 checkpoint.monitor=step", [4, 5]),
        ("checkpoint.keep=0", [5]),
        ("checkpoint.keep=2 validation.batches=0", [4, 5]),
        ("checkpoint.keep=-1 checkpoint.on_validation=false checkpoint.every=2", [2, 4, 5]),
        ("checkpoint.enabled=false", []),
    ],
)
def test_which_checkpoints_stay(run, settings, kept):
    result = run("gpt", "duration.steps=5", "validation.every=1", *settings.split())
    assert result.checkpoints == [f"step={step}" for step in kept]


def test_the_best_checkpoint_is_exported_tested_and_reported(configs, tmp_path):
    precision = (
        "precision.dtype=bf16",
        "precision.half_weights=true",
    )  # Their copies must follow the masters.
    best = ("validation.every=1", "checkpoint.mode=max", "checkpoint.keep=1", "checkpoint.export_best=true")
    command = ("train", configs["gpt"], *precision, f"run_dir={tmp_path}/run", *best)
    reported, result = json.loads(megalith(*command).stdout), Run(tmp_path / "run")
    losses = result.column("val_loss")
    step = losses.index(max(losses)) + 1
    torch.testing.assert_close(
        result.weights, read_checkpoint_weights(result.folder / f"checkpoints/step={step}")
    )
    # A run that ends at that step has the same model as its last.
    short = megalith(
        "train", configs["gpt"], *precision, f"run_dir={tmp_path}/short", f"duration.steps={step}"
    )
    assert step < 4 and reported == json.loads(short.stdout) | {"last_step": 4}
    assert json.loads(megalith(*command).stdout) == reported


def test_the_result_and_the_predictions_are_the_exported_models(configs, tmp_path):
    def result(name, *settings):
        prefix = f"data.validation.predictions_prefix={tmp_path}/{name}"
        latest = train(
            [configs["pairs"], f"run_dir={tmp_path}/{name}", "model.num_layers=1", prefix, *settings]
        )
        (predictions,) = tmp_path.glob(f"{name}_*")
        return latest["step"], latest["val_loss"], predictions.read_text()

    # The first step is exported, though it was not validated.
    first = (
        "checkpoint.every=1",
        "checkpoint.monitor=step",
        "checkpoint.mode=min",
        "checkpoint.export_best=true",
    )
    assert result("best", *first) == result("short", "duration.steps=1")
    unscored = ("model.num_layers=1", "duration.steps=2", "validation.batches=0")
    assert "val_loss" not in train([configs["pairs"], f"run_dir={tmp_path}/short", *unscored])


def test_names_follow_lightnings_templates():
    values = {"val_loss": 2.314, "step": 100, "consumed_samples": 800}
    template = "bert--{val_loss:.2f}-{step}-{consumed_samples}"
    assert checkpoint_name(template, values) == "bert--val_loss=2.31-step=100-consumed_samples=800"
    assert checkpoint_name("{f1:.3f}{step.real}", values) == "f1=none{step.real}-step=100"


def test_a_crash_while_saving_leaves_the_earlier_checkpoint(run, baseline, monkeypatch):
    write_record = Checkpoint.write_record

    def crash_at_step_four(checkpoint, draft):
        write_record(checkpoint, draft)
        if checkpoint.progress.step == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "write_record", crash_at_step_four)
        run("gpt", "checkpoint.every=2", name="run")
    resumed = run("gpt", "checkpoint.every=2", name="run")
    assert resumed.steps_with("loss") == [1, 2, 3, 4]
    assert resumed.checkpoints == ["step=2", "step=4"]
    assert_same_run(resumed, baseline("gpt"))


def test_running_a_finished_run_again_changes_nothing(run):
    rows = run("gpt", name="run").rows
    assert run("gpt", name="run").rows == rows


def test_a_fresh_start_sets_the_earlier_run_aside(run):
    first = run("gpt", name="run")
    rows, weights = first.rows, first.weights
    run("gpt", "checkpoint.resume=never", "seed=1", name="run")
    earlier = Run(first.folder / "run_0")
    assert earlier.rows == rows != first.rows
    assert earlier.checkpoints == ["step=4"]
    torch.testing.assert_close(earlier.weights, weights)


def test_resuming_from_a_chosen_checkpoint(run, baseline):
    first = run("gpt", "checkpoint.every=2", name="run")
    start = f"checkpoint.resume_from={first.folder}/checkpoints/step=2"
    run("gpt", start, "duration.pause_every=3", name="branch")
    branch = run("gpt", start, name="branch")
    assert branch.column("loss") == first.column("loss")[2:]
    assert not (branch.folder / "run_0").exists()
    assert_same_run(run("gpt", start, name="run"), baseline("gpt"))
    assert Run(first.folder / "run_0").checkpoints == ["step=4"]


def test_the_resolved_config_repeats_the_run(baseline, tmp_path):
    first = baseline("pairs")
    train([first.folder / "config.yaml", f"run_dir={tmp_path}"])
    assert_same_run(Run(tmp_path), first)


@pytest.mark.parametrize("place", ["", "model", "checkpoints/step=4"])
def test_a_run_its_export_and_its_checkpoint_all_open(run, baseline, place):
    first = baseline("gpt")
    torch.testing.assert_close(Predictor(first.folder / place).model.state_dict(), first.weights)
    second = run("gpt", f"init_from={first.folder / place}", "tokenizer=null", "validation.at_start=true")
    assert second.column("val_loss")[0] == first.column("val_loss")[-1]


class _Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_metadata_never_runs_code(run, tmp_path):
    (checkpoint,) = run("gpt", name="run").folder.glob("checkpoints/*")
    (checkpoint / ".metadata").write_bytes(pickle.dumps(_Trap(tmp_path / "sprung")))
    with pytest.raises(TrainError, match="differs from its checksum"):
        Predictor(checkpoint)
    with pytest.raises(CheckpointError, match="mkdir, which no checkpoint of ours holds"):
        read_checkpoint_weights(checkpoint, verify=False)
    assert not (tmp_path / "sprung").exists()


def test_a_newer_format_is_refused(run):
    (record,) = run("gpt", name="run").folder.glob("checkpoints/*/checkpoint.json")
    record.write_text(json.dumps({"format_version": 99}))
    with pytest.raises(TrainError, match="newer Megalith"):
        run("gpt", name="run")


def test_a_resume_with_another_model_says_what_changed(run):
    run("gpt", name="run")
    with pytest.raises(TrainError, match=r"model\.num_heads was 4 and is 2"):
        run("gpt", "model.num_heads=2", "model.hidden_dropout=0.2", name="run")


def test_old_nemo_checkpoints_are_never_trained_over(run, tmp_path):
    (tmp_path / "run" / "checkpoints").mkdir(parents=True)
    (tmp_path / "run" / "checkpoints" / "bert-last.ckpt").touch()
    with pytest.raises(TrainError, match="NeMo or Megatron-LM checkpoints"):
        run("gpt", name="run")
