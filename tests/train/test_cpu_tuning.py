"""What a process of Megalith's own does for speed leaves the results alone."""

import copy
import os
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from megalith.models.ops import onednn
from megalith.models.ops.logit_chunks import CPU_TILE_COLUMNS
from megalith.train import train
from megalith.train.config.lora import LoraConfig
from megalith.train.model.transforms.lora import AdaptedLinear
from tests.models import tiny
from tests.train.runs import CALM_ADAM, Run, assert_same_run

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch has no oneDNN")


@contextmanager
def onednn_calls(smallest=1):
    with (
        patch.object(onednn, "SMALLEST_PRODUCT", smallest),
        patch.object(onednn, "onednn_linear", wraps=onednn.onednn_linear) as product,
    ):
        yield product


def derivatives(layer, x):
    """The output, the gradients of a loss, and those of a penalty on them. The sum's gradient has no strides."""
    x = x.to(layer.weight.dtype).requires_grad_()
    trained = [x, *(parameter for parameter in layer.parameters() if parameter.requires_grad)]
    first = torch.autograd.grad(layer(x).sin().sum() + layer(x).sum(), trained, create_graph=True)
    second = torch.autograd.grad(sum(gradient.square().sum() for gradient in first), trained)
    return [tensor.detach().double() for tensor in (layer(x), *first, *second)]


@given(st.tuples(*[st.integers(1, 40)] * 3), st.booleans(), st.booleans(), st.booleans())
def test_a_layer_on_onednn_has_the_plain_layers_derivatives(sizes, has_bias, is_frozen, is_strided):
    rows, inputs, outputs = sizes
    torch.manual_seed(0)
    layer = nn.Linear(inputs, outputs, has_bias).requires_grad_(not is_frozen)
    x = torch.randn(rows, 2 * inputs)[:, ::2] if is_strided else torch.randn(rows, inputs)
    expected = derivatives(copy.deepcopy(layer).double(), x)
    layer = onednn.OneDnnLinear(layer)
    with onednn_calls() as product:
        for actual, wanted in zip(derivatives(layer, x), expected, strict=True):
            torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-5 * max(1, wanted.abs().max()))
    assert product.called


def test_a_layer_with_few_shapes_pads_its_rows_and_has_the_same_derivatives():
    layer, x = nn.Linear(5, 7), torch.randn(67, 5)
    expected = derivatives(copy.deepcopy(layer).double(), x)
    with onednn_calls() as product:
        torch.testing.assert_close(
            derivatives(onednn.OneDnnLinear(layer, True), x), expected, rtol=1e-4, atol=1e-3
        )
    assert {size for call in product.call_args_list for size in call.args[0].shape} == {5, 7, 68}


@pytest.mark.parametrize("rows", [3, 67])
def test_loras_frozen_products_take_onednn_both_ways(monkeypatch, rows):
    layer, x = (
        AdaptedLinear(nn.Linear(5, 7).requires_grad_(False), LoraConfig(rank=2), 0),
        torch.randn(rows, 5),
    )
    nn.init.normal_(layer.lora_b)

    def results():
        trained = [x.clone().requires_grad_(), layer.lora_a, layer.lora_b]
        y = layer(trained[0]).mul_(2)
        return [y, *torch.autograd.grad(y.sin().sum(), trained)]

    expected = results()
    monkeypatch.setattr(onednn, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(onednn, "SMALLEST_DECODING_WEIGHT", 1)
    onednn.use_fast_cpu_linear(layer)
    with onednn_calls() as product:
        torch.testing.assert_close(results(), expected, rtol=1e-4, atol=1e-3)
    assert product.call_count == 2


def test_what_onednn_cannot_do_or_would_slow_is_left_to_torch():
    layer, x = onednn.OneDnnLinear(nn.Linear(4, 4)), torch.randn(8, 4)
    with onednn_calls(smallest=8 * 4 * 4) as product:
        layer(x[1:]), layer(x.expand(8, 8, 4)), torch.vmap(layer)(x.expand(2, 8, 4))
        copy.deepcopy(layer).double()(x.double())
        with torch.autocast("cpu"):
            assert layer(x).dtype == torch.bfloat16
        assert not product.called
        layer(x)
        assert product.called


def test_decoding_takes_onednn_for_few_rows_in_the_blocks_and_the_head(monkeypatch):
    model, tokens = tiny.model("gpt"), torch.tensor([[3, 4, 5]])
    expected = model.logits(tokens)
    monkeypatch.setattr(onednn, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(onednn, "SMALLEST_DECODING_WEIGHT", 1)
    onednn.use_fast_cpu_linear(model)
    with torch.no_grad(), onednn_calls(smallest=2**26) as product:
        torch.testing.assert_close(model.logits(tokens), expected)
    assert product.call_count == 4 * len(model.blocks()) + 1


@pytest.mark.parametrize(
    ("name", "is_recent", "expected"),
    [("AMD EPYC 9655", True, True), ("AMD EPYC 9654", False, False), ("Intel Core i7-1165G7", True, False)],
)
def test_onednn_is_chosen_only_where_mkl_holds_back(name, is_recent, expected):
    cpu = {"cpu_name": name, "avx512_vp2intersect": is_recent}
    with (
        patch("torch.cpu.get_capabilities", lambda: cpu),
        patch("torch.backends.mkl.is_available", lambda: True),
    ):
        assert onednn.onednn_is_faster() == expected


def test_a_run_on_onednn_is_the_plain_run(configs, baseline, tmp_path, monkeypatch):
    expected, settings = baseline("bert", CALM_ADAM), (CALM_ADAM, "memory.recompute=full")
    monkeypatch.setattr("megalith.models.ops.onednn.onednn_is_faster", lambda: True)
    monkeypatch.setattr(
        "megalith.models.ops.vocabulary_loss.CPU_CHUNK_ROWS", 4
    )  # So that later chunks add to the first.
    with onednn_calls() as product:
        train([configs["bert"], f"run_dir={tmp_path}", *settings], owns_process=True)
    run = Run(tmp_path)
    layer, vocabulary = (run.weights[f"{name}.weight"] for name in ("encoder.blocks.0.mlp.up", "embedding"))
    weights = {call.args[1].shape for call in product.call_args_list}
    assert {layer.shape, vocabulary[: CPU_TILE_COLUMNS * torch.get_num_threads()].shape} <= weights
    assert_same_run(run, expected, 1e-5)


MANY_SHAPES = """
import torch
from megalith.train.engine.cpu_tuning import tune_cpu
from megalith.models.ops.torch_internals import onednn_linear

tune_cpu(torch.nn.Identity())
for rows in [*range(2, 202), 201, 2]:
    onednn_linear(torch.ones(rows, 8), torch.ones(8, 8), None)
"""


def test_old_shapes_kernels_are_dropped_and_recent_ones_kept():
    inherited = {name: value for name, value in os.environ.items() if not name.endswith("CACHE_CAPACITY")}
    environment = inherited | {"ONEDNN_VERBOSE": "profile_create"}
    log = subprocess.check_output([sys.executable, "-c", MANY_SHAPES], env=environment, text=True)
    assert log.count("create:cache_miss") == 200 + 1
