"""Each optimizer against an independent one, on every layout, and across a resume."""

import copy
import math
from unittest.mock import patch

import pytest
import torch
from torch import nn

from megalith.parallel import SavedTensors, Shard, join_world
from megalith.train import TrainedParameter, load_settings
from megalith.train.interfaces.parts import Parts
from megalith.train.optim import OPTIMIZERS
from megalith.train.tools.plan.memory import fullest_rank
from megalith.train.tools.plan.search import own_placement, workload
from tests.ranks import on_ranks
from tests.train.runs import CALM_ADAM, assert_other_losses, assert_same_run, layout

SHAPES = {"wide": (6, 20), "tall": (24, 8), "stack": (3, 8, 12), "vector": (7,)}


def weights_and_gradients(names=SHAPES):
    generator = torch.Generator().manual_seed(0)
    first, *gradients = (
        {name: torch.randn(SHAPES[name], generator=generator) * size for name in names}
        for size in (0.3, 1, 0.1, 3, 1)
    )
    return first, gradients


@pytest.fixture
def ours(configs):
    """ours("kind=muon lr=0.1", weights, gradients) gives the weights after a step on each set of gradients."""

    def steps(settings, weights, gradients, **described):
        config = load_settings(
            [configs["gpt"], *(f"optimizer.{s}" for s in settings.split())]
        ).config.optimizer
        parameters = [
            TrainedParameter(
                name,
                "matrix" if weight.dim() > 1 else "bias",
                Shard(weight.clone(), (0,) * weight.dim(), tuple(weight.shape)),
                lambda part: part,
                **{"is_stack": name == "stack"} | described,
            )
            for name, weight in weights.items()
        ]
        optimizer = OPTIMIZERS[config.kind]()
        with join_world("cpu") as optimizer.world:
            optimizer.start(parameters, config, 0)
            for step in gradients:
                for skip, spoil in ((1.0, math.nan), (0.0, 8)):
                    for parameter in parameters:
                        parameter.gradient = step[parameter.name] * spoil
                    optimizer.set_rates(config.lr, {})
                    optimizer.step(config.lr, torch.tensor(8.0), torch.tensor(skip))
        return {parameter.name: parameter.weight for parameter in parameters}

    return steps


def theirs(make, weights, gradients):
    parameters = {name: nn.Parameter(weight.clone()) for name, weight in weights.items()}
    optimizer = make(list(parameters.values()))
    for step in copy.deepcopy(gradients):
        for name, parameter in parameters.items():
            parameter.grad = step[name]
        optimizer.step()
    return {name: parameter.detach() for name, parameter in parameters.items()}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ("", {"adjust_lr_fn": "match_rms_adamw"}),
        ("scale=shape nesterov=false momentum=0.5", {"nesterov": False, "momentum": 0.5}),
        ("scale=shape iterations=2", {"ns_steps": 2}),
        ("scale=spectral scale_factor=0.2", {"adjust_lr_fn": "match_rms_adamw"}),
    ],
)
def test_muon_is_torchs(ours, monkeypatch, settings, options):
    problem = weights_and_gradients(["wide", "tall"])

    def expected():
        return theirs(lambda p: torch.optim.Muon(p, lr=0.05, weight_decay=0.3, **options), *problem)

    settings = f"kind=muon lr=0.05 weight_decay=0.3 {settings}"
    rounded = ours(f"{settings} iteration_dtype=bf16", *problem)
    torch.testing.assert_close(rounded, expected(), rtol=0, atol=5e-3)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)  # Torch's own, in fp32.
    torch.testing.assert_close(ours(settings, *problem), expected(), rtol=0, atol=1e-5)
    assert not torch.allclose(rounded["wide"], expected()["wide"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(("scale", "size"), [("unit_rms", 0.3**0.5), ("spectral", 20**0.5)])
def test_megatrons_coefficients_come_near_the_singular_vectors(ours, scale, size):
    weights, (gradient, *_) = weights_and_gradients(["wide"])
    after = ours(f"kind=muon lr=1 weight_decay=0 coefficients=quintic scale={scale}", weights, [gradient])
    left, _, right = torch.linalg.svd(gradient["wide"], full_matrices=False)
    torch.testing.assert_close((weights["wide"] - after["wide"]) / size, left @ right, rtol=0, atol=0.03)


def test_muon_treats_each_expert_and_each_of_q_k_and_v_alone(ours):
    def apart(tensors):
        turns = tensors["tall"].view(2, 12, 8).split([6, 3, 3], dim=1)
        experts = {f"expert {number}": matrix for number, matrix in enumerate(tensors["stack"])}
        return experts | {name: rows.flatten(0, 1) for name, rows in zip("qkv", turns, strict=True)}

    weights, gradients = weights_and_gradients()
    together = ours("kind=muon", weights, gradients)
    together |= ours("kind=muon", {"tall": weights["tall"]}, gradients, fused_rows=(6, 3, 3))
    torch.testing.assert_close(apart(together), ours("kind=muon", apart(weights), [*map(apart, gradients)]))
    adamw = theirs(lambda p: torch.optim.AdamW(p, lr=0.01, weight_decay=0), weights, gradients)
    torch.testing.assert_close(together["vector"], adamw["vector"])


def test_decay_in_the_gradient_is_plain_adam(ours):
    problem = weights_and_gradients()
    expected = theirs(lambda parameters: torch.optim.Adam(parameters, lr=0.1, weight_decay=2), *problem)
    torch.testing.assert_close(
        ours("lr=0.1 weight_decay=2 decay_all=true decay_in_gradient=true", *problem), expected
    )


@pytest.mark.parametrize("lr", [0.05, 0.6])
def test_adafactor_is_torchs(ours, lr):
    problem = weights_and_gradients()
    expected = theirs(lambda parameters: torch.optim.Adafactor(parameters, lr=lr), *problem)
    torch.testing.assert_close(ours(f"kind=adafactor lr={lr}", *problem), expected)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ("scale_parameter=false beta1=0.5", {"scale_parameter": False, "beta1": 0.5}),
        ("update_clip=0.5 decay_rate=-0.3", {"clip_threshold": 0.5, "decay_rate": -0.3}),
        ("epsilon=0.1 min_parameter_scale=2", {"eps": (0.1, 2)}),
    ],
)
def test_adafactors_other_options_are_fairseqs(ours, settings, options):
    from transformers.optimization import Adafactor as FairseqAdafactor  # Ranks import this file too.

    problem = weights_and_gradients()
    expected = theirs(
        lambda p: FairseqAdafactor(p, lr=0.6, relative_step=False, weight_decay=0.1, **options), *problem
    )
    common = "kind=adafactor lr=0.6 relative_step=false weight_decay=0.1 decay_all=true"
    torch.testing.assert_close(ours(f"{common} {settings}", *problem), expected)


@pytest.mark.parametrize(
    ("settings", "resized"),
    [
        ("", ("wide", "tall", "stack")),
        ("trust=all bias_correction=false", tuple(SHAPES)),
        ("trust=decayed roles.matrix.weight_decay=0 roles.bias.weight_decay=0.2", ("vector",)),
    ],
)
def test_lamb_is_its_papers_algorithm(ours, settings, resized):
    weights, gradients = weights_and_gradients()
    weights["tall"].zero_()
    actual = ours(f"kind=lamb lr=0.1 weight_decay=0.2 {settings}", weights, gradients)
    for name, x in weights.items():
        x, m, v = x.double(), 0, 0
        decay = 0.2 * ((name == "vector") == ("decayed" in settings))
        for t, step in enumerate(gradients, 1):
            m, v = 0.9 * m + 0.1 * step[name], 0.999 * v + 0.001 * step[name] ** 2
            first, second = (1, 1) if "bias_correction" in settings else (1 - 0.9**t, 1 - 0.999**t)
            update = (m / first) / ((v / second).sqrt() + 1e-6) + decay * x
            x = x - 0.1 * update * (x.norm() / update.norm() if name in resized and x.any() else 1)
        torch.testing.assert_close(actual[name], x.float())


KINDS = {
    "muon": ("optimizer.kind=muon", CALM_ADAM),
    "lamb": ("optimizer.kind=lamb", CALM_ADAM, "optimizer.trust=all"),
    "adafactor": ("optimizer.kind=adafactor", "optimizer.epsilon=1e-6", "optimizer.beta1=0.5"),
}
# Grouped queries, experts, and a tied table whose rows the ranks do not divide.
HARD = ("model.num_kv_heads=2", "model.moe.top_k=2", "batch.micro_size=2", "validation.test_batches=0")


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        *((kind, "4 tensor=2 sharding=full") for kind in KINDS),
        ("muon", "4 expert=2"),
        *(slow(kind, "4 expert=2 pipeline=2 sharding=optimizer") for kind in KINDS),
        slow("muon", "4 context=2 tensor=2"),
    ],
)
def test_a_layout_matches_one_process(run, baseline, kind, text):
    settings = (*HARD, *KINDS[kind])
    assert_same_run(run("moe", *settings, *layout(text)), baseline("moe", *settings), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_moves_onto_and_off_a_pipeline(run, baseline, kind):
    settings = (*HARD, *KINDS[kind])
    for pause, text in ((1, "1"), (3, "2 pipeline=2"), (9, "1")):
        resumed = run("moe", *settings, *layout(text), f"duration.pause_every={pause}", name="run")
    assert_same_run(resumed, baseline("moe", *settings), 1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_is_exact(run, baseline, kind):
    settings = (*HARD, *KINDS[kind], "duration.pause_every=2")
    run("moe", *settings, name="run")
    assert_same_run(run("moe", *settings, name="run"), baseline("moe", *HARD, *KINDS[kind]))


@pytest.mark.parametrize("kind", ["gpt", "t5"])
def test_our_fused_projections_are_split(run, kind):
    apart, whole = (run(kind, "optimizer.kind=muon", f"optimizer.split_qkv={on}") for on in (True, False))
    assert_other_losses(apart, whole)


def _double_whole_matrices(most_copies):
    """Three ranks have a third each of some matrices, or none of their rows, and copies of others."""
    with join_world("cpu") as world, patch("megalith.train.interfaces.parts._MOST_COPIES", most_copies):
        wholes = {
            f"{kind} {n}": torch.arange(8.0).view(2, 4) + n for kind in ("cut", "copied") for n in range(3)
        }
        rows = {name: world.data.part(2) if "cut" in name else range(2) for name in wholes}
        parts = {name: wholes[name][own.start : own.stop].clone() for name, own in rows.items()}
        shards = {name: Shard(part, (rows[name].start, 0), (2, 4)) for name, part in parts.items()}
        seen = []

        def double(name, whole):
            seen.append(name)
            assert torch.equal(whole, wholes[name])
            return 2 * whole

        Parts(shards, (), world).deal_out(parts).apply(double, parts)
        assert all(
            torch.equal(parts[name], 2 * wholes[name][own.start : own.stop]) for name, own in rows.items()
        )
        return seen


def test_each_matrix_is_worked_on_by_one_rank():
    seen = on_ranks(_double_whole_matrices, 3, 8)
    assert [len(names) for names in seen] == [2, 2, 2]
    assert len({name for names in seen for name in names}) == 6


def test_many_replicas_form_teams():
    seen = [name for names in on_ranks(_double_whole_matrices, 3, 2) for name in names]
    assert (seen.count("copied 0"), seen.count("cut 0")) == (2, 1)


@pytest.mark.parametrize("kind", KINDS)
def test_plan_counts_the_state_that_a_checkpoint_holds(configs, baseline, kind):
    settings = (*HARD, *KINDS[kind])
    saved = SavedTensors(baseline("moe", *settings).folder / "checkpoints" / "step=4", "optimizer.")
    config = load_settings([configs["moe"], *settings]).config
    estimate = fullest_rank(own_placement(config, workload(config), 1, 1)).optimizer
    assert estimate == sum(tensor.nbytes for tensor in saved.values())
