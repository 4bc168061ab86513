"""Anyone's task, model, optimizer and callback get the whole trainer."""

import random
import re
import runpy
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

import megalith.train as package
from megalith.models import initial_weights, load_model
from megalith.train import TrainError, check, load_settings, train
from megalith.train.checkpoint.tensors import read_checkpoint_weights
from megalith.train.preflight.job import prepare_job
from tests.ranks import on_ranks
from tests.support import ROOT, megalith
from tests.train import plugins
from tests.train.runs import CALM_ADAM, Run, assert_other_losses, assert_same_run, layout

EXAMPLE = ROOT / "examples/custom_task/run.yaml"
COMMON = (
    *(
        "batch.micro_size=2",
        "batch.global_size=8",
        "duration.steps=5",
        "optimizer.lr=0.01",
        "data.drop_last=false",
    ),
    *("precision.dtype=fp32", "hardware.accelerator=cpu", "log.every=1", "log.tensorboard=false"),
)
REGRESSION = ("data.kind=tests.train.plugins:Regression", *COMMON)
RATINGS = ("data.kind=tests.train.plugins:Ratings", *COMMON, CALM_ADAM)


def run_in(folder, *settings, **objects):
    with patch("megalith.train.preflight.hardware.launch", on_ranks):
        train([*settings, f"run_dir={folder}"], **objects)
    return Run(folder)


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    runs = {}
    return lambda *settings: (
        runs.get(settings) or runs.setdefault(settings, run_in(tmp_path_factory.mktemp("alone"), *settings))
    )


def test_the_example_is_the_same_on_two_sharded_ranks_that_pause_and_resume_on_one(tmp_path):
    short = (EXAMPLE, "duration.steps=12", "validation.every=4", "log.every=1", "hardware.accelerator=cpu")
    expected = run_in(tmp_path / "one", *short)
    paused = run_in(tmp_path / "two", *short, *layout("2 sharding=optimizer"), "duration.pause_every=7")
    assert paused.steps_with("loss")[-1] == 7
    assert paused.column("parameters_on_rank")[0] < 0.51 * expected.column("parameters_on_rank")[0]
    resumed = run_in(
        tmp_path / "two", tmp_path / "two/config.yaml", "hardware.devices=1", "duration.pause_every=null"
    )
    assert_same_run(resumed, expected, 1e-5, scores=("val_loss", "validation_accuracy", "best_val_loss"))
    assert not {"spiral_task", "spiral_model", "lars", "patience"} & sys.modules.keys()


def test_a_simple_task_trains_as_a_plain_loop_does_and_exports_its_own_names(tmp_path):
    settings = [
        *REGRESSION,
        "data.shuffle=false",
        "optimizer.weight_decay=0",
        "optimizer.clip=0.5",
        "duration.steps=3",
    ]
    job, result = prepare_job(load_settings(settings).config), run_in(tmp_path, *settings)
    network = plugins.Network(noisy=False)
    network.load_state_dict(run_in(tmp_path / "start", *settings, "optimizer.lr=0").weights)
    optimizer, losses = torch.optim.AdamW(network.parameters(), 0.01, weight_decay=0), []
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    for rows in np.split(np.arange(17), [8, 16]):
        loss = job.task.loss(network, job.samples.batch(rows)["batch"]).mean()
        optimizer.zero_grad(set_to_none=False)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
        optimizer.step()
        losses.append(loss.item())
    assert result.column("loss") == pytest.approx(losses, rel=1e-5)
    torch.testing.assert_close(result.weights, dict(network.state_dict()))
    held_out = job.evaluations["validation"][0].source.batch(np.arange(17))["batch"]
    error = job.task.measure(network, held_out)["error"].mean().item()
    assert result.column("validation_error")[-1] == pytest.approx(error, rel=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "2",
        "4 sharding=full memory.recompute=full",
        "2 sharding=gradients memory.offload=true batch.micro_size=1",
        "1 hardware.compile=true hardware.compile_backend=eager",
    ],
)
def test_frozen_unused_and_rarely_used_parameters_train_alike_on_any_ranks(alone, tmp_path, text):
    settings = (*REGRESSION, CALM_ADAM)
    result = run_in(tmp_path, *settings, *layout(text))
    assert_same_run(result, alone(*settings), 1e-5, scores=("val_loss", "validation_error"))


@pytest.mark.parametrize(
    "extra", ["precision.dtype=fp16", "precision.dtype=bf16 precision.half_weights=true"]
)
def test_a_simple_task_gets_half_precision(alone, tmp_path, extra):
    result, expected = run_in(tmp_path, *REGRESSION, CALM_ADAM, *extra.split()), alone(*REGRESSION, CALM_ADAM)
    assert_other_losses(result, expected)
    assert result.column("loss") == pytest.approx(expected.column("loss"), rel=0.05)


@pytest.mark.parametrize("ranks", [1, 2])
def test_random_items_dropout_and_running_statistics_resume_bit_for_bit(tmp_path, ranks):
    settings = (
        *REGRESSION,
        "data.noisy=true",
        "data.rows=16",
        f"hardware.devices={ranks}",
        "validation.every=2",
    )
    run_in(tmp_path / "broken", *settings, "duration.pause_every=3", f"data.workers={2 - ranks}")
    resumed, unbroken = (run_in(tmp_path / name, *settings) for name in ("broken", "unbroken"))
    assert_same_run(resumed, unbroken)
    assert resumed.weights["noise.1.num_batches_tracked"] == 5 * 4 // ranks


def test_a_random_item_is_drawn_anew_in_each_epoch():
    job = prepare_job(load_settings([*REGRESSION, "data.noisy=true", "data.shuffle=false"]).config)
    first, again, second = (job.samples.batch(job.order.take(at, 4)[0])["batch"] for at in (0, 0, 17))
    assert (
        first["name"] == second["name"] and first["x"].equal(again["x"]) and not first["x"].equal(second["x"])
    )


@pytest.mark.parametrize(
    ("text", "optimizer"),
    [
        ("4 pipeline=2 virtual_stages=2 sharding=optimizer", CALM_ADAM),
        ("4 pipeline=4", CALM_ADAM),
        (
            "4 tensor=2 sequence=true sharding=full memory.recompute=full",
            "optimizer.kind=tests.train.plugins:Sgd",
        ),
    ],
)
def test_an_added_head_and_frozen_parameters_work_on_every_layout(alone, tmp_path, text, optimizer):
    settings = (*RATINGS[:-1], optimizer)
    result = run_in(tmp_path, *settings, *layout(text))
    assert_same_run(result, alone(*settings), 1e-5, scores=("val_loss", "val_rating_loss"))
    before = initial_weights(plugins.Ratings.model_config, seed=1234)
    unchanged = {name for name, weight in result.weights.items() if weight.equal(before[name])}
    assert unchanged == {name for name in before if name.startswith(plugins.Ratings.frozen)}


def test_a_transform_shapes_the_export_and_a_frozen_parameter_has_no_state(alone):
    result = alone(*RATINGS)
    assert load_model(result.folder / "model").config == plugins.Ratings.model_config
    checkpoint = result.folder / "checkpoints/step=5"
    assert "rater.weight" in read_checkpoint_weights(checkpoint)
    keys = (checkpoint / ".metadata").read_bytes()
    assert b"optimizer.mean.rater.weight" in keys and b"optimizer.mean.embedding.weight" not in keys


def test_a_callback_sees_the_run_keeps_its_state_and_ends_it(configs, tmp_path):
    settings, diary = (
        (configs["gpt"], "duration.steps=9", "validation.every=2"),
        plugins.Diary(pause_at=3, stop_at=5),
    )
    run_in(tmp_path, *settings, callbacks=[diary])
    assert diary.calls == ["start 0", "val_loss 2", "step=2 True", "step=3 True", "close"]
    for calls in (["start 3", "val_loss 4", "step=4 True", "val_loss 5", "step=5 True"], ["start 5"]):
        diary = plugins.Diary(stop_at=5)
        result = run_in(tmp_path, *settings, callbacks=[diary])
        assert diary.calls == [*calls, "test_loss 5", "end", "close"]
        assert result.column("counted") == [1, 2, 3, 4, 5] and result.weights
    assert run_in(tmp_path, *settings, "duration.steps=6").steps_with("loss")[-1] == 6


def test_objects_reach_the_ranks_and_one_ranks_wish_stops_all(alone, tmp_path):
    objects = {
        "task": plugins.Regression(rows=20),
        "optimizer": plugins.Sgd(),
        "callbacks": [plugins.Diary(stop_at=3)],
    }
    result = run_in(tmp_path, *COMMON, "hardware.devices=2", **objects)
    named = (*REGRESSION, "data.rows=20", "optimizer.kind=tests.train.plugins:Sgd", "duration.steps=3")
    assert_same_run(result, alone(*named), 1e-5)
    objects["task"].unsendable = lambda: 0
    with pytest.raises(TrainError, match="cannot be sent to its 2 ranks"):
        run_in(tmp_path / "other", *COMMON, "hardware.devices=2", **objects)


def test_train_leaves_its_callers_process_as_it_was(configs, tmp_path, monkeypatch):
    def state():
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return generators, torch._dynamo.config.recompile_limit, list(sys.path)

    tuned, before = [], state()
    monkeypatch.setattr("megalith.train.engine.rank.tune_cpu", lambda _: tuned.append(True))
    compiled = ("hardware.compile=true", "hardware.compile_backend=eager")
    run_in(tmp_path / "called", *REGRESSION, "data.noisy=true", "data.rows=16", *compiled)
    assert state() == before and not tuned
    assert megalith("train", *REGRESSION, f"run_dir={tmp_path}/command").exit_code == 0 and tuned


SOURCE = """
import torch
from megalith.train import *
from tests.train.plugins import Regression, RatingSpec, Ratings
class Mine(Regression):
    {}
"""
FAULTS = {
    "no module theirs in": ("pass", "data.kind=theirs:Mine"),
    "write module:Class, without .py": ("pass", "data.kind=some/mine.py:Mine"),
    "mine has no Mien. Did you mean Mine?": ("pass", "data.kind=mine:Mien"),
    "importing mine fails with SyntaxError.*line 6": ("def", ""),
    "importing mine fails at .*mine.py, line 6, with ModuleNotFoundError": ("import absent_library", ""),
    "Mine is no subclass of megalith.train.Optimizer": ("pass", "optimizer.kind=mine:Mine"),
    "SimpleTask does not define build_model or dataset or loss": ("pass", "data.kind=mine:SimpleTask"),
    "constructor must take its Options": ("def __init__(self, size): pass", ""),
    "data.row is not an option of Mine. Did you mean data.rows": ("pass", "data.row=3"),
    "data.rows cannot be 'many'": ("pass", "data.rows=many"),
    "ZeroDivisionError: division by zero\n.*mine.py, line 6": ("def dataset(self, part): 1 / 0", ""),
    "IndexError.*\n.*mine.py, line 6": ("def collate(self, items): [][0]", "data.workers=1"),
    "KeyError: 'z'\n.*mine.py, line 6": ("def loss(self, model, batch): batch['z']", "hardware.devices=2"),
    "a value for each of the 2 samples": (
        "def loss(self, model, batch): return model(batch['x']).mean()",
        "",
    ),
    "has no gradient": ("def loss(self, model, batch): return batch['y']", ""),
    "must be an nn.Module, but is a NoneType": ("def build_model(self): pass", ""),
    "empty or unindexed generator": ("def dataset(self, part): yield 1", ""),
    "scores .'error'., but its `metrics` are .'eror'.": ("metrics = {'eror': 'min'}", ""),
    "no parameter to train": (
        "def build_model(self): return super().build_model().requires_grad_(False)",
        "",
    ),
    "tensor is 2, but Mine's model declares no tensor plan": ("pass", "hardware.devices=2 parallel.tensor=2"),
    "pipeline is 2, but Mine's model declares no stages": ("pass", "hardware.devices=2 parallel.pipeline=2"),
    "recompute cannot be used: Mine's model declares no blocks": (
        "blocks = lambda *_: []",
        "memory.recompute=full",
    ),
    "no use for precision.half_softmax": ("pass", "precision.half_softmax=true"),
    "no use for the tokenizer section": ("pass", "tokenizer.source=somewhere"),
    "declares no loss with a perplexity": ("pass", "log.perplexity=true"),
    "NeMo has no such model": ("pass", "checkpoint.save_nemo=at_end"),
    "never logged; use one of val_loss, validation_error, loss, step": (
        "pass",
        "checkpoint.monitor=val_error",
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_bad_plugin_gets_one_clear_message(tmp_path, message):
    body, overrides = FAULTS[message]
    (tmp_path / "mine.py").write_text(SOURCE.format(body))
    settings = ("data.kind=mine:Mine", *COMMON, f"plugin_path={tmp_path}", f"run_dir={tmp_path}/run")
    with patch("megalith.train.preflight.hardware.launch", on_ranks):
        result = megalith("train", *settings, *overrides.split())
    assert result.exit_code == 2 and re.search(message, result.stderr), result.stderr
    assert result.stderr.count("Error: ") <= 2 and "Traceback" not in result.stderr


def test_a_plan_that_names_no_module_and_a_module_that_hides_behind_another_are_refused(tmp_path):
    layout_of = plugins.RatingSpec.layout

    def with_a_slip(spec, model):
        parts = layout_of(spec, model)
        parts.tensor_plan["*.mlp.upp"] = []
        return parts

    with (
        patch.object(plugins.RatingSpec, "layout", with_a_slip),
        pytest.raises(TrainError, match=r"names \*.mlp.upp"),
    ):
        check(RATINGS)
    (tmp_path / "random.py").write_text(SOURCE.format("pass"))
    with pytest.raises(TrainError, match="Python has another module called random") as caught:
        check(["data.kind=random:Mine", *COMMON, f"plugin_path={tmp_path}"])
    assert caught.value.keys == ["data.kind"]


def test_only_train_and_check_import_a_plugin_and_another_model_cannot_resume(tmp_path):
    source, mark, folder = tmp_path / "mine.py", tmp_path / "imported", tmp_path / "run"
    source.write_text(SOURCE.format(f"open({str(mark)!r}, 'w').close()"))
    settings = ("data.kind=mine:Mine", *COMMON, f"plugin_path={tmp_path}")
    run_in(folder, *settings)
    mark.unlink()
    for model in (folder, folder / "model", folder / "checkpoints/step=5"):
        for command in (("predict", model, "--text", "a"), ("convert", model, tmp_path / "out")):
            result = megalith(*command)
            assert result.exit_code == 2 and "the plug-in mine:Mine" in result.stderr
    saved = folder / "config.yaml"
    assert megalith("report", folder, "--output", tmp_path / "page.html").exit_code == 0
    assert megalith("migrate", saved).exit_code == 0
    assert (
        megalith("plan", saved, "--gpus", 1).exit_code
        == megalith("data", "batch", saved, "--step", 1).exit_code
        == 2
    )
    assert not mark.exists()
    assert "Mine's model with" in check(saved) and mark.exists()
    changes = {
        "data.noisy=true": "noise.1.weight was absent",
        "optimizer.kind=tests.train.plugins:Sgd": "was adamw",
    }
    for change, message in changes.items():
        with pytest.raises(TrainError, match=f"cannot resume.*{message}"):
            run_in(folder, *settings, change, "duration.steps=6")


def test_whatever_is_logged_can_be_monitored_and_an_error_has_its_keys(run, configs):
    result = run("bert", "checkpoint.monitor=val_perplexity", "validation.every=1", "checkpoint.keep=1")
    perplexities = result.column("val_perplexity")
    assert perplexities == pytest.approx(np.exp(result.column("val_token_loss")))
    assert f"step={1 + np.argmin(perplexities)}" in result.checkpoints
    with pytest.raises(TrainError, match="--micro-batch-size") as caught:
        load_settings(["--micro-batch-size", "0"])
    assert "batch.micro_size" in caught.value.keys


def test_few_files_ask_which_family_they_hold():
    source = Path(package.__file__).parent
    asks = re.compile(r"(?<!`model)\.family\b|\b(Bert|Gpt|T5)Config\b|models\.(Bert|Gpt|T5)\b")
    files = (path for path in source.rglob("*.py") if not {"config", "dialects", "specs"} & set(path.parts))
    assert len([path for path in files if asks.search(path.read_text())]) <= 3


def test_the_manuals_task_learns_and_the_reference_is_current(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(
        (ROOT / "docs/extending.md").read_text().split("```python")[1].partition("```")[0],
        {"__name__": "__main__"},
    )
    errors = Run(tmp_path / "runs/default").column("validation_error")
    assert errors[-1] < 0.5 * errors[0]
    page = runpy.run_path(ROOT / "docs/reference.py")["page"]()
    assert page == (ROOT / "docs/reference.md").read_text(), (
        "run: python docs/reference.py > docs/reference.md"
    )
    assert all(f"class {name}" in page for name in ("Vocabulary", "Shard", "BertSamples", "Layout"))


def test_sparse_gradients_and_channels_last_weights_train_on_any_layout(tmp_path):
    settings = ("data.kind=tests.train.plugins:UnusualLayers", *COMMON, CALM_ADAM)
    sharded = run_in(tmp_path / "two", *settings, *layout("2 sharding=full"))
    assert_same_run(sharded, run_in(tmp_path / "one", *settings), 1e-5)
