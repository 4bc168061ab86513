"""Experts against a plain loop over sequences, experts and tokens."""

import math

import pytest
import torch
from torch.nn import functional as F

from megalith.models import MoeConfig, build_model, use_references
from megalith.models.layers.experts import MixtureOfExperts, StackedLinear
from megalith.models.packing import Packing
from tests.models import tiny
from tests.models.tiny import assert_close

LENGTHS = [13, 1, 6]


def expert_output(mlp, expert, x):
    def linear(layer, x):
        return F.linear(x, layer.weight[expert], None if layer.bias is None else layer.bias[expert])

    inner = linear(mlp.up, x)
    return linear(mlp.down, F.silu(linear(mlp.gate, x)) * inner if mlp.gate else inner.relu())


def plain_loop(layer, moe, x):
    """The output, load and balancing loss of one sequence."""
    gates = F.linear(x, layer.router.weight).softmax(-1)
    length, experts = gates.shape
    choices = [sorted(range(experts), key=lambda e: -row[e])[: moe.top_k] for row in gates.tolist()]
    y, load, imbalance = [torch.zeros(x.shape[1])] * length, [], 0
    for expert in range(experts):
        if moe.router == "topk":
            queue = [token for token in range(length) if expert in choices[token]]
            imbalance += experts * gates[:, expert].mean() * len(queue) / (length * moe.top_k)
            room = moe.capacity_factor and math.ceil(length * moe.top_k * moe.capacity_factor / experts)
        else:
            queue, room = range(length), max(1, int(length * (moe.capacity_factor or 1) / experts))
        taken = sorted(queue, key=lambda token: (-gates[token, expert], token))[:room]
        load.append(len(taken))
        for token in taken:
            weight = gates[token, expert] / (gates[token, choices[token]].sum() if moe.top_k > 1 else 1)
            y[token] = y[token] + weight * expert_output(layer.experts, expert, x[token])
    y = torch.stack(y)
    if moe.residual_network:
        z, top = y, gates.max(-1, keepdim=True).values
        for block in layer.residual_network:
            z = z + block.down(F.relu(block.up(block.norm(z))))
        y = top * z + (1 - top) * y
    return y, load, imbalance


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"num_experts": 32},
        {"top_k": 2},
        {"capacity_factor": 0.7},
        {"top_k": 3, "capacity_factor": 0.6, "residual_network": True},
        {"router": "expert_choice"},
        {"router": "expert_choice", "capacity_factor": 2.5},
        {"router": "expert_choice", "capacity_factor": 9},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "mlp", [{"activation": "relu"}, {"activation": "silu", "gated": True, "bias": False}]
)
def test_output_and_gradients_match_a_plain_loop(settings, mlp):
    moe = MoeConfig(**{"num_experts": 4} | settings)
    layer = tiny.model("gpt", moe=moe, init_std=0.1, **mlp).blocks()[1].mlp
    torch.manual_seed(0)
    x, direction = torch.randn(2, sum(LENGTHS), 16)
    x.requires_grad_()
    y, stats = layer(x, Packing.from_lengths(torch.tensor(LENGTHS), 13))
    outputs, loads, imbalances = zip(
        *(plain_loop(layer, moe, part) for part in x.split(LENGTHS)), strict=True
    )

    assert_close(y, torch.cat(outputs))
    assert stats.load.tolist() == list(loads)
    loss, expected = (y * direction).sum(), (torch.cat(outputs) * direction).sum() + sum(imbalances)
    if moe.router == "topk":
        assert_close(stats.imbalance, torch.stack(imbalances))
        loss += stats.imbalance.sum()
    leaves = [x, *layer.parameters()]
    assert_close(torch.autograd.grad(loss, leaves), torch.autograd.grad(expected, leaves), 1e-3)


@pytest.mark.parametrize("settings", [{"capacity_factor": 1.0}, {"router": "expert_choice"}])
def test_of_equal_tokens_the_earliest_are_kept(settings):
    layer = tiny.model("gpt", moe=MoeConfig(num_experts=4, **settings)).blocks()[1].mlp
    torch.nn.init.zeros_(layer.router.weight)  # Equal rows of a matrix product can round differently.
    y, _ = layer(torch.ones(8, 16), Packing.of(torch.zeros(1, 8, dtype=torch.int64)))
    assert y.any(1).tolist() == [True] * 2 + [False] * 6


def test_the_model_reports_each_expert_layer():
    model = tiny.model("gpt", num_layers=7, moe=MoeConfig(num_experts=4, every=3, balance_weight=0.5))
    assert [n for n, block in enumerate(model.blocks(), 1) if isinstance(block.mlp, MixtureOfExperts)] == [
        3,
        6,
    ]
    for number in (2, 5):
        torch.nn.init.zeros_(model.blocks()[number].mlp.router.weight)
    sums = tiny.run(model, tiny.batch((11, 0, 7)))
    assert sums["expert_load"].sum(1).tolist() == [18, 18]
    # Even gates give 1 for each of two layers and two labelled sequences.
    assert_close(sums["balance_loss"], torch.tensor(0.5 * 2 * 2))


def test_the_residual_network_starts_as_the_identity():
    network = build_model(tiny.config("expert_choice")).blocks()[1].mlp.residual_network
    x = torch.randn(3, 16)
    assert len(network) == 6
    assert torch.equal(network(x), x)


def test_an_idle_expert_gets_no_gradient_from_a_kernel_that_leaves_it_unwritten(monkeypatch):
    monkeypatch.setattr("megalith.models.ops.devices.capability", lambda _: (10, 0))
    grouped_mm = torch.nn.functional.grouped_mm

    def like_blackwell(left, right, offs):
        assert left.numel(), "there is no work to launch"
        product = grouped_mm(left, right, offs=offs)
        if right.dim() == 2:
            product[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return product

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", like_blackwell)
    for owners in ([1, 1, 3], []):
        layer, owners = StackedLinear(4, 8, 8, bias=False), torch.tensor(owners, dtype=torch.int64)
        torch.nn.init.ones_(layer.weight)
        layer(torch.ones(len(owners), 8), owners).sum().backward()
        assert torch.equal(
            layer.weight.grad, owners.bincount(minlength=4)[:, None, None].expand(4, 8, 8).float()
        )


@pytest.mark.parametrize("backend", [None, pytest.param("inductor", marks=pytest.mark.slow)])
def test_experts_add_their_gradients_to_a_main_grad_as_the_reference_gives_them(backend):
    model = tiny.model("capacity", bias=False)
    layer, packing = model.blocks()[0].mlp, Packing.from_lengths(torch.tensor([7, 3]), 7)
    x, weights = torch.randn(10, 16, requires_grad=True), list(layer.experts.parameters())
    with use_references(model):
        expected = torch.autograd.grad(layer(x, packing)[0].square().sum(), [x, *weights])
    for weight in weights:
        weight.main_grad = torch.ones_like(weight)
    forward = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    forward(x, packing)[0].square().sum().backward()
    assert_close([x.grad, *(weight.main_grad - 1 for weight in weights)], list(expected))
    assert all(weight.grad is None or not weight.grad.any() for weight in weights)
