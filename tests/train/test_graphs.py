"""Runs with rounded batches and replayed graphs, on a CPU whose stand-in repeats operators as a CUDA graph would."""

import gc
import math
import re
import weakref
from contextlib import contextmanager
from itertools import groupby
from unittest.mock import patch

import pytest
import torch

from megalith.train import Callback, train
from megalith.train.engine import engine as engine_module
from megalith.train.engine.engine import Engine
from megalith.train.model import graphs
from megalith.train.model.staged import StagedModel
from tests.models.kernels import stand_in_for_flash
from tests.ranks import on_ranks
from tests.train import cuda_graphs, every_task
from tests.train.runs import CALM_ADAM, DROPOUT, Run, assert_same_run

GRAPHS = "hardware.cuda_graphs=true"
NO_VALIDATION = ("validation.batches=0", "validation.test_batches=0")
QUICK = {"bert", "documents", "experts", "pairs", "spans", "lora", "teacher", "embedding", "preference"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return every_task.write_files(tmp_path_factory.mktemp("every_task"))


@pytest.fixture
def card(monkeypatch):
    return cuda_graphs.install(monkeypatch)


def untimed(rows):
    return [{name: value for name, value in row.items() if "second" not in name} for row in rows]


@pytest.mark.parametrize(
    "task", [pytest.param(task, marks=[pytest.mark.slow] * (task not in QUICK)) for task in every_task.TASKS]
)
def test_every_task_trains_and_validates_as_it_does_without_graphs(
    files, corpus, tmp_path, monkeypatch, capsys, caplog, task
):
    settings = [*every_task.task_settings(task, files, corpus), "hardware.accelerator=cpu"]
    train([*settings, f"run_dir={tmp_path}/exact"])
    card = cuda_graphs.install(monkeypatch)
    stand_in_for_flash(monkeypatch)
    train([*settings, f"run_dir={tmp_path}/replayed", GRAPHS])
    replayed, exact = Run(tmp_path / "replayed"), Run(tmp_path / "exact")
    assert_same_run(replayed, exact, 2e-5)
    for row, expected in zip(untimed(replayed.rows), untimed(exact.rows), strict=True):
        assert row.pop("expert_load", None) == expected.pop("expert_load", None)
        assert row == pytest.approx(expected, abs=1e-4)
    assert not re.search("fast paths|CUDA graph could not", capsys.readouterr().err + caplog.text)
    # Training and validation each replay a graph on a batch that it was not recorded for; so does the update.
    assert card.reused >= {"backward", "forward", "update"}


def test_dropout_is_drawn_alike_whether_a_pass_is_replayed_and_a_resume_is_bit_for_bit(
    run, card, monkeypatch
):
    settings = (*DROPOUT, GRAPHS, "validation.every=2")
    unbroken = run("bert", *settings)
    run("bert", *settings, "duration.pause_every=3", name="broken")
    assert_same_run(run("bert", *settings, name="broken"), unbroken)
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 0)
    replays = card.replays
    assert_same_run(run("bert", *settings), unbroken)
    assert card.replays == replays > 0


@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        ("memory.recompute=full optimizer.centred_norms=true optimizer.roles.embedding.lr=0.03", 1e-5),
        ("optimizer.kind=muon", 1e-4),
        ("precision.dtype=fp16 precision.half_weights=true precision.initial_scale=4e6", 5e-3),
        pytest.param("optimizer.kind=lamb", 1e-5, marks=pytest.mark.slow),
    ],
)
def test_replays_follow_the_schedule_the_loss_scale_and_recomputation(run, monkeypatch, settings, tolerance):
    shared = (CALM_ADAM, "schedule.warmup=4", "validation.test_batches=0", *settings.split())
    expected, card = run("gpt", *shared), cuda_graphs.install(monkeypatch)
    assert_same_run(run("gpt", *shared, GRAPHS), expected, tolerance)
    assert card.reused >= {"backward", "update"} and len(set(expected.column("lr"))) == 4


def train_on_a_rank(settings, long_pass_flops):
    with pytest.MonkeyPatch.context() as monkeypatch:
        card = cuda_graphs.install(monkeypatch)
        monkeypatch.setattr(engine_module, "_LONG_PASS_FLOPS", long_pass_flops)
        train(settings)
    return card.reused


@pytest.mark.parametrize(("sharding", "long_pass_flops"), [("none", 0), ("optimizer", math.inf)])
def test_data_parallel_ranks_replay_their_own_graphs(configs, baseline, tmp_path, sharding, long_pass_flops):
    """The epoch's last batch has two rows, so each rank also gets a micro-batch that only fills up."""
    shared = (CALM_ADAM, "data.drop_last=false", "duration.steps=7")
    own = (GRAPHS, "batch.micro_size=2", f"parallel.sharding={sharding}", f"run_dir={tmp_path}")
    reused = on_ranks(train_on_a_rank, 2, [configs["pairs"], *shared, *own], long_pass_flops)
    assert all(kinds >= {"backward", "update"} for kinds in reused)
    assert_same_run(Run(tmp_path), baseline("pairs", *shared), 1e-5)


def test_no_pass_meets_an_autograd_graph_from_another_stream(run, card, monkeypatch, capsys):
    """Each pass leaves its loss in a reference cycle. The last one runs without a graph, as a long one does."""
    forward, left, stream = StagedModel._forward, [], ["usual"]

    @contextmanager
    def on_own_stream(_):
        stream.append("own")
        yield
        stream.pop()

    def leaving_garbage(model, *given):
        assert {name for name, loss in left if loss() is not None} <= {stream[-1]}
        cycle = [outputs := forward(model, *given)]
        cycle.append(cycle)
        left.append((stream[-1], weakref.ref(outputs["token_loss"])))
        return outputs

    monkeypatch.setattr(torch.cuda, "stream", on_own_stream)
    monkeypatch.setattr(StagedModel, "_forward", leaving_garbage)
    monkeypatch.setattr(Engine, "_replayed", lambda _, batch: batch.replayable - 1)
    gc.disable()
    try:
        run("gpt", GRAPHS, *NO_VALIDATION, "duration.steps=1")
    finally:
        gc.enable()
    assert [name for name, _ in groupby(name for name, _ in left)] == ["usual", "own", "usual"]
    assert card.replays and "Warning" not in capsys.readouterr().err


class Watcher(Callback):
    def on_step(self, run, row):
        """Not being passive, it makes each step's results be read at once."""


@pytest.fixture
def events(monkeypatch):
    """The order of the engine's calls, by their first letters. Step 2 gets a gradient that is not finite."""
    seen, backward = [], Engine.backward

    def spoil(engine, batch, step, *rest):
        seen.append("b")
        return backward(engine, batch, step, *((math.inf, False) if step == 1 else rest))

    monkeypatch.setattr(Engine, "backward", spoil)
    for name in ("update", "result"):
        method = getattr(Engine, name)
        monkeypatch.setattr(Engine, name, lambda *given, m=method: seen.append(m.__name__[0]) or m(*given))
    return seen


def test_results_that_are_read_late_change_nothing_that_is_logged_or_saved(configs, tmp_path, card, events):
    settings = [configs["gpt"], GRAPHS, "duration.steps=6", "schedule.warmup=5", "checkpoint.every=4"]
    train([*settings, f"run_dir={tmp_path}/late"])
    train([*settings, f"run_dir={tmp_path}/at_once"], callbacks=[Watcher()])
    # Step 4 saves and step 6 ends the run, so they are read at once.
    assert "".join(events) == "bu bru bru bru r bu bru r".replace(" ", "") + "bur" * 6
    late, at_once = Run(tmp_path / "late"), Run(tmp_path / "at_once")
    assert late.column("skipped") == [False, True, False, False, False, False]
    assert untimed(late.rows) == untimed(at_once.rows) and late.checkpoints == at_once.checkpoints
    assert_same_run(late, at_once)


def test_a_pause_that_is_learned_late_saves_the_step_that_asked_for_it(run, baseline, card):
    wishes = iter([False, True, False])
    with patch("megalith.train.engine.trainer.Trainer._is_out_of_time", lambda _: next(wishes)):
        assert run("gpt", GRAPHS, name="paused").steps_with("loss") == [1, 2]
    assert_same_run(run("gpt", GRAPHS, name="paused"), run("gpt", GRAPHS))


class Hooking(Callback):
    def __init__(self, first_step):
        super().__init__()
        self.first_step, self.rows = first_step, []

    def on_start(self, run):
        self.before_step(run)

    def before_step(self, run):
        if run.step == self.first_step:
            run.model.embedding.register_forward_hook(lambda _, __, output: self.rows.append(len(output)))
            self.first_step = None


@pytest.mark.parametrize("first_step", [0, 2])
def test_a_callback_that_takes_the_model_sees_every_later_pass(configs, tmp_path, card, first_step):
    callback = Hooking(first_step)
    train([configs["bert"], GRAPHS, *NO_VALIDATION, f"run_dir={tmp_path}"], callbacks=[callback])
    assert len(callback.rows) == 2 * (4 - first_step)
    assert (max(callback.rows) < 128) == (first_step == 0)  # From the start, it sees no filler either.


def sizes_that_replay(card, sizes):
    """Calls a function with so many rows in turn, and returns the sizes of the calls that were replays."""
    recorder, replayed = graphs.Graphs(torch.device("cpu")), []
    for number, size in enumerate(sizes):
        before, card.graph_bytes = card.replays, size
        assert recorder.run("sum", lambda x: x.sum(), x=torch.full((size,), number)) == size * number
        replayed += [size] * (card.replays - before)
    return replayed


def test_the_number_of_graphs_is_bounded(card, monkeypatch):
    monkeypatch.setattr(graphs, "MOST_GRAPHS", 2)
    assert sizes_that_replay(card, [3, 2, 1] * 2) == [3, 2]


@pytest.mark.parametrize(
    ("sizes", "replayed", "reserved"),
    [
        ([20, 15, 10, 20, 15, 10], [20, 15], 35),  # The pool is full after two.
        ([10, 25, 25, 10, 10], [25, 10], 35),  # The larger one starts a new pool.
        ([10, 10, 40, 40, 10], [10], 0),  # One is too large to leave room for a pass without a graph.
    ],
)
def test_the_memory_of_graphs_is_bounded(card, sizes, replayed, reserved):
    card.total = 100
    assert (sizes_that_replay(card, sizes), card.reserved) == (replayed, reserved)


def test_a_recording_that_fails_later_is_said_once_and_loses_no_work(card, caplog):
    recorder, total = graphs.Graphs(torch.device("cpu")), torch.zeros(())
    for size in (1, 1, 2, 2, 1):
        recorder.run(
            "add", lambda x: total.add_(x.sum() if len(x) == 1 else float(x.sum())), x=torch.ones(size)
        )
    assert (total, card.replays, caplog.text.count("could not be recorded")) == (7, 1, 1)
