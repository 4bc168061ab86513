"""Schedules, loss scaling and ramp-up against upstream's values."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalith.train.checkpoint.progress import initial_loss_scale
from megalith.train.config.fields import nest
from megalith.train.config.optimization import BatchConfig, PrecisionConfig, ScheduleConfig
from megalith.train.dialects.megatron.programs import PROGRAMS
from megalith.train.dialects.nemo.pretraining import GPT
from megalith.train.engine.loss_scale import update_loss_scale
from megalith.train.optim.schedule import learning_rate
from megalith.train.preflight.timeline import BatchSizes
from tests.support import golden


def schedule_of(dialect, given):
    return ScheduleConfig(**nest(dialect.translate(given).values)["schedule"])


@pytest.mark.parametrize("case", golden("lr.json"), ids=lambda case: case["name"])
def test_learning_rates_match_upstream(case):
    if "max_steps" in case:
        keys = ("warmup_steps", "warmup_ratio", "constant_steps", "min_lr")
        given = {f"model.optim.sched.{key}": case.get(key) for key in keys}
        given |= {"model.reset_lr": "resumed_at" in case, "model.reset_lr_steps": case.get("reset_lr_steps")}
        config = schedule_of(GPT, {**given, "model.optim.sched.name": case["scheduler"]})
    else:
        given = {
            "--" + key.replace("_", "-"): case[key] for key in ("min_lr", "lr_warmup_iters", "lr_decay_iters")
        }
        config = schedule_of(
            PROGRAMS["gpt"], {**given, "--lr-decay-style": case["scheduler"], "--train-iters": 10**7}
        )
    for updates, expected in case["values"]:
        rate = learning_rate(
            config, case["lr"], case.get("max_steps", 10**7), updates, case.get("resumed_at", 0)
        )
        assert rate == pytest.approx(expected, rel=1e-9), updates


@pytest.mark.parametrize(
    ("shape", "halfway"),
    [("linear", 0.5), ("cosine", 0.5), ("exponential", math.sqrt(2) - 1), ("minus_sqrt", 1 - math.sqrt(0.5))],
)
def test_wsd_holds_the_peak_and_then_decays(shape, halfway):
    config = ScheduleConfig(kind="wsd", warmup=10, wsd_length=20, wsd_shape=shape, min_lr=1)
    rates = [learning_rate(config, 3, 100, step) for step in (11, 80, 90, 100, 101)]
    assert rates == pytest.approx([3, 3, 1 + 2 * halfway, 1, 1])


def test_inverse_square_root_halves_at_four_times_the_warmup():
    config = ScheduleConfig(kind="inverse_square_root", warmup=25, warmup_from_zero=True)
    assert learning_rate(config, 1, 1000, 100) == 0.5


@pytest.mark.parametrize("case", golden("loss_scale.json"))
def test_loss_scale_follows_megatron(case):
    config = PrecisionConfig(
        dtype="fp16", **{k: case[k] for k in ("initial_scale", "growth_interval", "hysteresis")}
    )
    state, scales = initial_loss_scale(config, None), []
    for overflowed in case["overflow"]:
        update_loss_scale(state, config, overflowed)
        scales.append(math.log2(state.scale))
    assert scales == case["log2_scale_after_megatron_2_6"]


@pytest.mark.parametrize(
    ("settings", "expected"), [({"min_scale": 4}, 4), ({"fixed_scale": 32}, 32), ({}, 1)]
)
def test_loss_scale_has_a_floor_and_can_be_fixed(settings, expected):
    config = PrecisionConfig(dtype="fp16", **settings)
    state = initial_loss_scale(config, None)
    for _ in range(40):
        update_loss_scale(state, config, True)
    assert state.scale == expected


@pytest.mark.parametrize("case", golden("rampup.json"))
def test_ramp_up_follows_megatron(case):
    config = BatchConfig(
        micro_size=case["micro_batch_size"],
        global_size=case["global_batch_size"],
        ramp=case["rampup_batch_size"],
    )
    sizes = BatchSizes.of(config, case["data_parallel_size"])
    for step, (consumed, size, _) in enumerate(case["consumed_batch_microbatches"], 1):
        assert sizes.at(consumed) == size
        assert sizes.walk(0, 0, step, None) == (step, consumed + size)


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 200), st.integers(1, 500))
def test_a_run_by_samples_takes_every_whole_batch_that_fits(start, increments, ramp_samples, budget):
    sizes = BatchSizes(start + 2 * increments, (start, 2, ramp_samples))
    steps = consumed = 0
    while consumed + sizes.at(consumed) <= budget:
        steps, consumed = steps + 1, consumed + sizes.at(consumed)
    assert sizes.walk(0, 0, None, budget) == (steps, consumed)
