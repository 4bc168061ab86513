"""Rates and decay by role, branched decays, and changes of the optimizer on a resume."""

import pytest
import torch

from megalith.train import TrainError, load_settings
from megalith.train.config.optimization import ScheduleConfig
from megalith.train.optim.schedule import learning_rate, role_schedules
from tests.train.runs import assert_other_losses

ROLES = {
    "matrix": "decoder.blocks.0.mlp.up.weight",
    "embedding": "embedding.weight",
    "head": "token_head.weight",
    "norm": "decoder.norm.weight",
    "bias": "decoder.blocks.0.mlp.up.bias",
}
UNTIED = "model.tie_embeddings=false"


@pytest.mark.parametrize(
    ("role", "kind"), [*zip(ROLES, ("muon", "muon", "lamb", "adafactor", "adamw"), strict=True)]
)
def test_a_roles_rate_moves_only_that_role(run, baseline, role, kind):
    result = run("gpt", UNTIED, f"optimizer.kind={kind}", "optimizer.lr=0", f"optimizer.roles.{role}.lr=0.1")
    before, after = baseline("gpt", UNTIED, "optimizer.lr=0").weights, result.weights
    assert [own for own, name in ROLES.items() if not torch.equal(before[name], after[name])] == [role]


def test_every_role_at_one_rate_is_that_rate(run):
    each = [
        f"optimizer.roles.{role}.{own}"
        for role in ROLES
        for own in ("lr=0.03", "min_lr=0.02", "weight_decay=1")
    ]
    common = (UNTIED, "schedule.kind=cosine", "schedule.warmup=1")
    whole = (
        "optimizer.lr=0.03",
        "schedule.min_lr=0.02",
        "optimizer.weight_decay=1",
        "optimizer.decay_all=true",
    )
    torch.testing.assert_close(
        run("gpt", *common, *each).weights, run("gpt", *common, *whole).weights, rtol=0, atol=0
    )


def test_a_roles_floor_keeps_its_proportion(configs):
    config = load_settings([configs["gpt"], "schedule.min_lr=0.001", "optimizer.roles.head.lr=0.5"]).config
    ((schedule, peak),) = role_schedules(config.schedule, config.optimizer).values()
    assert (peak, schedule.min_lr) == pytest.approx((0.5, 0.05))


@pytest.mark.parametrize("kind", ["lamb", "adafactor"])
def test_centred_norms_stay_nearer_to_one(run, kind):
    decay = (f"optimizer.kind={kind}", "optimizer.roles.norm.weight_decay=20")
    plain, centred = (
        run("gpt", *decay, f"optimizer.centred_norms={on}").weights[ROLES["norm"]] for on in (0, 1)
    )
    assert plain.max() < 0.6 and centred.min() > 0.9


def test_a_share_of_the_schedule_decays():
    def rates(**decay):
        return [
            learning_rate(ScheduleConfig(kind="wsd", warmup=10, **decay), 1, 100, step) for step in range(100)
        ]

    assert rates(wsd_fraction=0.3) == rates(wsd_length=30)
    assert rates(wsd_fraction=1) == rates(wsd_length=90)


def test_a_decay_branches_from_a_checkpoint(run, caplog):
    decay = ("schedule.kind=wsd", "schedule.wsd_length=3", "schedule.wsd_shape=linear")
    trunk = run("pairs", *decay, "duration.steps=9", "checkpoint.every=3", "validation.batches=0")
    start = f"checkpoint.resume_from={trunk.folder}/checkpoints/step=3"
    branch = run("pairs", *decay, "duration.steps=6", "validation.batches=0", start)
    unbroken = run("pairs", *decay, "duration.steps=6", "validation.batches=0")
    assert branch.column("lr") == pytest.approx([0.01, 0.01 * 2 / 3, 0.01 / 3])
    torch.testing.assert_close(branch.weights, unbroken.weights, rtol=0, atol=0)
    assert "jumps" not in caplog.text
    run("pairs", *decay, "duration.steps=4", "validation.batches=0", start)
    assert "the rate jumps from 0.01 to 0.00667" in caplog.text


def test_another_optimizer_is_refused_unless_it_starts_anew(run, refusal, baseline):
    run("gpt", "duration.pause_every=2", name="run")
    assert "optimizer.kind was adamw and is muon" in refusal("gpt", "optimizer.kind=muon")
    switched = run("gpt", "optimizer.kind=muon", "checkpoint.load_optimizer=false", name="run")
    assert switched.column("loss")[:3] == baseline("gpt").column("loss")[:3]
    assert_other_losses(switched, baseline("gpt"))


def test_null_removes_another_kinds_option(configs):
    assert load_settings([configs["gpt"], "optimizer.momentum=null"]).config.optimizer.kind == "adamw"
    with pytest.raises(TrainError, match="means nothing"):
        load_settings([configs["gpt"], "optimizer.momentum=0.5"])


def test_changed_options_are_noticed(run, refusal, caplog):
    run("gpt", "optimizer.kind=adafactor", "duration.pause_every=2", name="run")
    assert "no running mean was saved" in refusal("gpt", "optimizer.kind=adafactor", "optimizer.beta1=0.9")
    run("gpt", "optimizer.kind=adafactor", "optimizer.roles.norm.lr=0.1", name="run")
    assert "optimizer.roles.norm.lr was None and is 0.1" in caplog.text


def test_the_training_mask_rate_leaves_validation_alone(run, baseline):
    still = ("optimizer.lr=0", "data.validation_mask_probability=0.15")
    usual, more = baseline("bert", *still), run("bert", *still, "data.mask_probability=0.4")
    assert_other_losses(usual, more)
    assert more.column("val_loss") == usual.column("val_loss")
