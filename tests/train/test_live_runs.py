"""A run can be read while it goes on, and deletes or replaces what is being read."""

import gc
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from megalith.models import ModelError, load_model
from megalith.parallel import join_world
from megalith.train import Predictor, evaluate, train
from megalith.train.checkpoint.pretrained import Pretrained, location
from tests.ranks import on_ranks

EVERY_STEP = ("gpt", "checkpoint.every=1", "checkpoint.keep=-1", "lora.rank=2")


@pytest.fixture
def live(copy_of, tmp_path):
    """A run folder that has only its first checkpoint. The later ones wait beside it."""
    folder = copy_of(*EVERY_STEP).folder
    for later in ("model", "checkpoints/step=2", "checkpoints/step=3", "checkpoints/step=4"):
        shutil.move(folder / later, tmp_path)
    return folder


def advance(folder, step):
    """Does to the folder what a run that keeps no old checkpoint does."""
    shutil.move(folder.parent / f"step={step}", folder / "checkpoints")
    shutil.rmtree(folder / f"checkpoints/step={step - 1}")


def weights_at(baseline, step):
    return dict(Pretrained(baseline(*EVERY_STEP).folder / f"checkpoints/step={step}").weights())


def test_what_was_opened_stays_readable(live, baseline, tmp_path):
    model = Pretrained(live)
    advance(live, 2)
    assert model.tokenizer().vocab_size == 70 and model.adapter().config.rank == 2
    weights, folder = model.weights(), model._files.folder
    del model
    gc.collect(0)
    torch.testing.assert_close(dict(weights), weights_at(baseline, 1))
    del weights
    assert not folder.exists()

    shutil.move(tmp_path / "model", live)
    model = Pretrained(live)
    (tmp_path / "next").write_bytes(b"")
    (tmp_path / "next").replace(live / "model/model.safetensors")
    torch.testing.assert_close(dict(model.weights()), weights_at(baseline, 4))


@pytest.mark.parametrize("moment", ["find_checkpoint", "Snapshot"])
def test_a_checkpoint_that_goes_while_it_is_opened_gives_way_to_the_next(live, baseline, moment):
    original, steps = getattr(location, moment), [2]

    def too_late(path):
        if not steps:
            return original(path)
        advance(live, steps.pop())
        return None if moment == "find_checkpoint" else original(path)

    with patch.object(location, moment, too_late):
        torch.testing.assert_close(dict(Pretrained(live).weights()), weights_at(baseline, 2))


def open_at_other_moments(folder):
    with join_world("cpu") as world:
        model = Pretrained(folder) if world.rank == 0 else None
        world.barrier()
        if world.rank == 1:
            advance(folder, 2)
            model = Pretrained(folder)
        model.config()
        model.agree(world.side_channel)
        return dict(model.weights())


def test_ranks_read_the_same_step(live, baseline):
    for weights in on_ranks(open_at_other_moments, 2, live):
        torch.testing.assert_close(weights, weights_at(baseline, 2))


def test_load_model_names_a_call_that_loads_a_run(baseline):
    run = baseline("gpt")
    for source in (run.folder, run.folder / "checkpoints/step=4"):
        with pytest.raises(ModelError, match=r"of a Megalith run.*megalith\.train\.Predictor\(.*\)\.model"):
            load_model(source)
        torch.testing.assert_close(Predictor(source).model.state_dict(), run.weights)


def lagging(function, *arguments):
    """Runs on a rank. The second one opens the run only when that has gone a step further than the first saw."""
    with patch.object(Pretrained, "agree", agree_after_a_step):
        return function(*arguments)


def agree_after_a_step(model, ranks, agree=Pretrained.agree):
    if ranks.gather(None) and ranks.rank == 1:
        advance(Path(model._source), 2)
        model.__init__(model._source)
    agree(model, ranks)


def launch_lagging(function, ranks, *arguments, **options):
    return on_ranks(lagging, ranks, function, *arguments, **options)


@pytest.mark.parametrize("command", ["test", "train"])
def test_a_commands_ranks_read_the_same_step(live, baseline, configs, corpus, tmp_path, command):
    def outcome(source, devices):
        if command == "test":
            return evaluate(source, corpus / "other", devices=devices)["loss"]
        settings = [f"init_from={source}", f"run_dir={tmp_path}/on{devices}", f"hardware.devices={devices}"]
        return train([configs["gpt"], *settings, "duration.steps=1", "validation.batches=0"])["loss"]

    with patch("megalith.train.preflight.hardware.launch", launch_lagging):
        assert outcome(live, 2) == pytest.approx(outcome(live / "checkpoints/step=2", 1), rel=1e-5)
