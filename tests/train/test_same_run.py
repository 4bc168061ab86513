"""However a run is dealt out or interrupted, and whichever path it takes, it is the same run."""

import itertools
from unittest.mock import patch

import numpy as np
import pytest
import torch

from megalith.models import build_model, prepare_batch
from megalith.parallel import ParallelModel
from megalith.train import load_settings
from megalith.train.preflight.job import prepare_job
from tests.train.runs import CALM_ADAM, DROPOUT, assert_same_run, scores_of

KINDS = ("bert", "hdf5", "gpt", "moe", "t5", "pairs")


@pytest.mark.parametrize("kind", KINDS)
def test_micro_batch_size_and_rank_count_change_nothing(run, baseline, kind):
    expected = baseline(kind, CALM_ADAM)
    actual = run(kind, CALM_ADAM, "batch.micro_size=1", "hardware.devices=2")
    assert_same_run(actual, expected, 1e-5, scores_of(kind))


@pytest.mark.parametrize(
    ("kind", "extra"),
    [
        *((kind, ()) for kind in KINDS),
        ("bert", ("hardware.devices=2", "precision.dtype=bf16", "precision.half_weights=true")),
        ("bert", ("precision.dtype=fp16", "precision.initial_scale=1e7", "precision.growth_interval=2")),
        ("gpt", ("batch.ramp=[4,4,12]", "data.order=cyclic", "data.workers=1")),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(run, kind, extra):
    settings = (*DROPOUT, "duration.steps=7", "schedule.kind=cosine", "schedule.warmup=2", *extra)
    assert run(kind, *settings, "duration.pause_every=5", name="broken").column("step")[-1] == 5
    assert_same_run(run(kind, *settings, name="broken"), run(kind, *settings), scores=scores_of(kind))


def test_a_checkpoint_resumes_on_another_number_of_ranks(run, baseline):
    run("bert", CALM_ADAM, "hardware.devices=2", "duration.pause_every=2", name="moved")
    assert_same_run(run("bert", CALM_ADAM, name="moved"), baseline("bert", CALM_ADAM), 1e-5)


@pytest.mark.parametrize("decay_all", [False, True])
def test_the_loop_equals_a_textbook_one(run, configs, decay_all):
    settings = (
        "optimizer.weight_decay=0.5",
        "optimizer.clip=0.3",
        f"optimizer.decay_all={decay_all}",
        CALM_ADAM,
    )
    job = prepare_job(load_settings([configs["bert"], *settings]).config)
    model = build_model(job.config.model, seed=job.config.seed)
    matrices, vectors = (
        [p for p in model.parameters() if (p.ndim > 1) == is_matrix] for is_matrix in (True, False)
    )
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.5 * decay_all}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, weight_decay=0.5, eps=1e-3)
    losses, norms = [], []
    for step in range(4):
        inputs, counts = prepare_batch(model.config, job.samples.batch(np.arange(8 * step, 8 * step + 8)))
        loss = sum(value / counts[name] for name, value in model(**inputs).items())
        optimizer.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3).item())
        optimizer.step()
    ours = run("bert", *settings)
    assert min(norms) > 0.3
    assert ours.column("loss") == pytest.approx(losses, abs=1e-5)
    assert ours.column("grad_norm") == pytest.approx(norms, abs=1e-5)
    torch.testing.assert_close(ours.weights, model.state_dict(), rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_half_precision_is_close_to_fp32_but_not_equal(run, baseline, dtype):
    exact = baseline("bert", CALM_ADAM).column("grad_norm")
    settings = (CALM_ADAM, f"precision.dtype={dtype}", "precision.initial_scale=256")
    autocast, half = (
        run("bert", *settings, f"precision.half_weights={o2}").column("grad_norm") for o2 in (0, 1)
    )
    assert exact != autocast != half
    assert autocast == pytest.approx(exact, rel=0.05)
    assert half == pytest.approx(exact, rel=0.05)


def test_a_batch_that_overflows_runs_again_and_none_is_lost(run):
    fp16 = (CALM_ADAM, *DROPOUT, "precision.dtype=fp16", "schedule.warmup=100")
    expected = run("gpt", *fp16, "precision.fixed_scale=1024")
    overflowing = run("gpt", *fp16, f"precision.initial_scale={2**32}")
    assert overflowing.column("skipped") == [False] * 4
    assert 1024 < max(overflowing.column("loss_scale")) < 2**24
    assert_same_run(overflowing, expected, 1e-3)


def test_a_skipped_step_uses_its_samples_and_holds_the_schedule(run):
    finish, steps = ParallelModel.finish_backward, itertools.count(1)
    with patch.object(ParallelModel, "finish_backward", lambda self: finish(self) / (next(steps) != 2)):
        rows = run("bert", "schedule.warmup=100").rows
    assert [row["skipped"] for row in rows[:3]] == [False, True, False]
    assert (rows[1]["grad_norm"], rows[1]["lr"], rows[2]["consumed_samples"]) == (None, rows[2]["lr"], 24)


@pytest.mark.parametrize("kind", ["gpt", "bert"])
def test_a_longer_run_keeps_its_first_samples_and_does_not_replay_them(run, configs, kind):
    def samples(*overrides):
        job = prepare_job(load_settings([configs[kind], f"run_dir={first.folder}", *overrides]).config)
        indices, _ = job.order.take(0, job.timeline.total_samples)
        return job.samples.batch(indices)["tokens"].tolist()

    first = run(kind)
    short, longer = samples(), samples("duration.steps=400")
    assert longer[:32] == short
    assert longer[32:64] != short
    assert samples("duration.steps=400", "checkpoint.resume=never")[:32] != short
