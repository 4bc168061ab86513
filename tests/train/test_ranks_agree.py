"""What must be equal on several ranks stays equal, whatever happens on one of them."""

import itertools
from collections import defaultdict
from datetime import timedelta
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from megalith.parallel import ParallelModel, SavedTensors
from megalith.train import train
from megalith.train.engine.engine import Engine
from tests.ranks import on_ranks
from tests.train.probes import probe, take_step
from tests.train.runs import DROPOUT, Run, layout


def weights_after_two_steps(job, world):
    engine = Engine(job, world)
    for step in range(2):
        take_step(engine, job, world, step)
    return {(name, shard.offsets): shard.tensor.tolist() for name, shard in engine.weights().items()}


@pytest.mark.parametrize(
    ("kind", "text"),
    [("bert", "4 tensor=2"), ("moe", "2 tensor=2"), ("pairs", "4 tensor=2 sequence=true pipeline=2")],
)
def test_with_dropout_the_copies_of_a_weight_stay_identical(configs, kind, text):
    copies = defaultdict(list)
    for weights in probe(weights_after_two_steps, configs[kind], text, *DROPOUT, "model.ffn_dropout=0.1"):
        for box, values in weights.items():
            copies[box].append(values)
    assert sum(len(values) > 1 for values in copies.values()) > 5
    assert [box for box, values in copies.items() if values.count(values[0]) < len(values)] == []


def overflow_on_the_last_rank(settings, attempts):
    steps, finish = itertools.count(1), ParallelModel.finish_backward

    def finish_with_overflow(self):
        if next(steps) in attempts and dist.get_rank() == dist.get_world_size() - 1:
            # No other rank has a copy of this part.
            next(g for name, g in self.gradients().items() if name.endswith("qkv.weight"))[0, 0] = torch.inf
        return finish(self)

    with patch.object(ParallelModel, "finish_backward", finish_with_overflow):
        return train(settings)["loss_scale"]


@pytest.mark.parametrize("text", ["4 tensor=2 pipeline=2", "2 sharding=optimizer"])
def test_an_fp16_overflow_on_one_rank_repeats_or_skips_the_step_on_all(configs, tmp_path, text):
    settings = [
        *(configs["gpt"], f"run_dir={tmp_path}", *layout(text), "duration.steps=3", "validation.batches=0"),
        "precision.min_scale=16",
        *("precision.dtype=fp16", "precision.half_weights=true", "precision.initial_scale=64"),
        *("precision.hysteresis=1", "checkpoint.every=1", "checkpoint.keep=-1"),
    ]
    # Step 1 succeeds at its second scale, and step 2 at neither of the two that are left.
    assert set(on_ranks(overflow_on_the_last_rank, int(text[0]), settings, (1, 3, 4))) == {16}
    assert Run(tmp_path).column("skipped") == [False, True, False]
    assert Run(tmp_path).column("loss_scale") == [32, 16, 16]
    first, second, third = (dict(SavedTensors(tmp_path / f"checkpoints/step={step}")) for step in (1, 2, 3))
    torch.testing.assert_close(second, first, rtol=0, atol=0)
    assert not any(torch.equal(third[name], second[name]) for name in third if name.endswith("qkv.weight"))


def timeouts(job, world):
    take_step(Engine(job, world), job, world)
    return [
        group._get_backend(world.device).options._timeout for group in dist.distributed_c10d._world.pg_map
    ]


def test_every_process_group_has_the_timeout(configs):
    for found in probe(timeouts, configs["moe"], "4 pipeline=2 expert=2 sharding=full"):
        assert len(found) >= 3  # Those of the world, the pipeline and the replicas.
        assert set(found) == {timedelta(seconds=321)}
