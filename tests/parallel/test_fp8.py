"""FP8 products against their formula, and on every way to split a layer."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from megalith.parallel import Column, Fp8Layers, ParallelModel, Row, join_world, wide_layers
from megalith.parallel.data_parallel import flat
from megalith.parallel.layers import linear
from megalith.parallel.layers.fp8 import quantize_rows
from tests.parallel.test_model import part
from tests.ranks import on_ranks


def rounded(matrix):
    """Rounds each row to e4m3's four significant bits, under the smallest power of two that keeps it within 448."""
    matrix = matrix.detach().double()
    scale = 2 ** (matrix.abs().amax(1, keepdim=True).clamp(min=1e-30) / 448).log2().ceil()
    spacing = 2 ** ((matrix / scale).abs().log2().floor().clamp(min=-6) - 3)
    return (matrix / scale / spacing).round() * spacing * scale


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(-50, 50), st.integers(0, 99))
def test_each_row_is_rounded_alone_to_four_bits(width, exponent, seed):
    rows = torch.randn(4, width, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    rows = (rows * torch.tensor([[0], [1], [1e3], [1e6]])).bfloat16()
    values, scales = quantize_rows(rows)
    assert torch.equal((values.double() * scales)[:, :width], rounded(rows))
    assert values.shape[1] % 16 == 0 and not values.float()[:, width:].any()


@pytest.mark.parametrize("spoilt", [torch.inf, torch.nan])
def test_an_overflow_is_not_rounded_away(spoilt):
    values, scales = quantize_rows(torch.tensor([[1, spoilt], [1, 2]], dtype=torch.bfloat16))
    assert (values.float() * scales).isfinite().all(1).tolist() == [False, True]


def test_the_weights_gradient_alone_is_not_from_fp8_operands():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(24, 40, bias=False)).bfloat16()
    layers, weight = Fp8Layers(model, [model]), model[0].weight
    x, grad_output = torch.randn(7, 24).bfloat16().requires_grad_(), torch.randn(7, 40).bfloat16()
    (y := model(x)).backward(grad_output)
    expected = [rounded(x) @ rounded(weight).T, rounded(grad_output) @ rounded(weight.T).T, grad_output.T @ x]
    torch.testing.assert_close(
        [y, x.grad, weight.grad], [e.bfloat16() for e in expected], rtol=2**-7, atol=1e-6
    )
    with layers.switched_off():
        assert torch.equal(model(x), x @ weight.T) and not torch.equal(y, x @ weight.T)
    assert torch.equal(model(x), y)


@pytest.mark.parametrize(("width", "expected"), [(64, ["0.0", "0.1"]), (4096, ["0.0", "0.1", "0.2"])])
def test_narrow_layers_and_those_outside_the_blocks_are_left(width, expected):
    with torch.device("meta"):
        block = nn.Sequential(*(nn.Linear(width, out) for out in (4 * width, width, width // 4, width // 8)))
        assert wide_layers(nn.Sequential(block, nn.Linear(width, width)), [block]) == expected


def test_a_layer_compiles_without_gradients():
    model, x = nn.Sequential(nn.Linear(16, 16)).bfloat16(), torch.randn(3, 16).bfloat16()
    Fp8Layers(model, [model])
    with torch.no_grad():
        assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))


def two_steps(world, plan=None, **options):
    """Returns the model after two steps of two micro-batches, with an update that is the same on every layout."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Sequential(nn.Linear(16, 40), nn.ReLU(), nn.Linear(40, 16, bias=False)))
    Fp8Layers(model, [model[0]])
    parallel = ParallelModel(
        model, world, plan=plan, blocks=[model[0]], weight_dtype=torch.bfloat16, **options
    )
    for step, batches in enumerate(torch.randn(2, 2, 6, 16).bfloat16()):
        for shard in parallel.shards().values() if step else ():
            shard.tensor.mul_(-3)
        parallel.zero_gradients()
        for number, x in enumerate(batches):
            own = x[world.data.rank :: world.data.size]
            loss = (model(own.requires_grad_()) * own.detach()).sum()
            parallel.before_backward(number == 1)
            loss.backward()
        parallel.finish_backward()
    return parallel


def test_weights_are_cast_once_a_step():
    with join_world() as world, patch.object(linear, "quantize_weight", side_effect=AssertionError):
        with patch.object(flat, "quantize_weight", wraps=flat.quantize_weight) as cast:
            two_steps(world)
        assert cast.call_count == 2 * (1 + 2)  # Two layers, when their buffers are made and in each step.


def compare_layouts(expected):
    plan = {"0.0": Column(), "0.2": Row()}
    for tensor, options in ((2, {"plan": plan}), (1, {"sharding": "optimizer"}), (1, {"sharding": "full"})):
        with join_world(tensor=tensor) as world:
            parallel = two_steps(world, **options)
            for name, shard in parallel.shards().items():
                whole = torch.tensor(expected[name])
                bound = (
                    2**-6 * whole.abs().max().item()
                )  # That is bf16's rounding. FP8's is several times as large.
                torch.testing.assert_close(parallel.gradients()[name], part(whole, shard), rtol=0, atol=bound)


def test_split_and_sharded_layers_round_to_the_same_values():
    with join_world() as world:
        expected = {name: gradient.tolist() for name, gradient in two_steps(world).gradients().items()}
    on_ranks(compare_layouts, 2, expected)
