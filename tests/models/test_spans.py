"""Attention within each document of a row, and attention that skips the padding."""

from itertools import pairwise

import pytest
import torch
from torch.nn import functional as F

from megalith.models import attention, gpt, prepare_batch, t5
from megalith.models.packing import Packing
from tests.models import tiny
from tests.models.tiny import assert_close, gradients, run

# Id 0 returns within the first row, and goes on into the next: each run is a document of its own.
DOCUMENTS = [[0, 0, 0, 7, 0, 0, 5, 5], [0, 0, 0, 8, 8, 9, 9, 9]]
POSITIONS = [[0, 1, 2, 0, 0, 1, 0, 1], [0, 1, 2, 0, 1, 0, 0, 0]]
SPANS = [(0, 0, 3), (0, 3, 4), (0, 4, 6), (1, 0, 3), (1, 3, 5)]


def documents_batch():
    return tiny.batch((6, 5)) | {"documents": torch.tensor(DOCUMENTS), "positions": torch.tensor(POSITIONS)}


def flash_on_cpu(query, key, value, starts, key_starts, longest, longest_key, rate, causal, debug, *, scale):
    """What torch's variable-length kernel is documented to compute."""
    assert starts.dtype == key_starts.dtype == torch.int32
    assert starts.diff().max() <= longest and key_starts.diff().max() <= longest_key
    outputs = [
        F.scaled_dot_product_attention(
            *(x.transpose(0, 1) for x in (query[slice(*queries)], key[slice(*keys)], value[slice(*keys)])),
            None,
            rate,
            causal,
            scale=scale,
            enable_gqa=True,
        )
        for queries, keys in zip(pairwise(starts.tolist()), pairwise(key_starts.tolist()), strict=True)
    ]
    return [torch.cat(outputs, dim=1).transpose(0, 1)]


@pytest.mark.parametrize("family", ["gpt", "llama"])
@pytest.mark.parametrize("variable_length", [False, True])
def test_a_row_of_documents_equals_the_documents_alone(family, variable_length, monkeypatch):
    if variable_length:
        monkeypatch.setattr(gpt, "has_flash_attention", lambda *_: True)
        monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_on_cpu)
    model, batch = tiny.model(family), documents_batch()
    expected = 0
    for row, start, end in SPANS:
        alone = {key: batch[key][row, None, start:end] for key in ("tokens", "labels")}
        expected += run(model, alone | {"lengths": torch.tensor([end - start])})["token_loss"]
    loss = run(model, batch)["token_loss"]
    assert_close(loss, expected)
    assert_close(gradients(model, loss), gradients(model, expected))


def test_torch_accepts_the_call_of_its_variable_length_kernel():
    """The meta device checks the signature and shapes, forward and backward."""
    model = tiny.model("llama", head_size=8, attention_dropout=0.1)
    inputs = {name: x.to("meta") for name, x in prepare_batch(model.config, documents_batch()).inputs.items()}
    context = attention.Context(Packing(inputs["real"], inputs["slots"]), starts=inputs["document_starts"])
    parts = [torch.empty(11, heads, 8, device="meta", requires_grad=True).bfloat16() for heads in (4, 2, 2)]
    mixed = model.blocks()[0].attention.span_product(*parts, context, None)
    assert mixed.shape == (11, 4, 8)
    assert [part.shape for part in torch.autograd.grad(mixed.sum(), parts)] == [part.shape for part in parts]


@pytest.mark.parametrize("family", ["bert", "t5"])
def test_an_encoder_without_padding_equals_the_padded_one(family, monkeypatch):
    model, batch, calls = tiny.model(family), tiny.batch(), []
    expected = tiny.total(run(model, batch))
    monkeypatch.setattr(attention, "has_flash_attention", lambda *_: True)
    monkeypatch.setattr(
        torch.ops.aten, "_flash_attention_forward", lambda *a, **k: calls.append(1) or flash_on_cpu(*a, **k)
    )
    loss = tiny.total(run(model, batch))
    assert len(calls) == model.config.num_layers
    assert_close(loss, expected)
    assert_close(gradients(model, loss), gradients(model, expected))


@pytest.mark.parametrize("family", ["t5", "google_t5"])
def test_the_rounder_lengths_that_a_gpu_gets_change_nothing(family, monkeypatch):
    model, batch, shapes = tiny.model(family), tiny.batch(), []
    expected = tiny.total(run(model, batch))
    monkeypatch.setitem(t5._LENGTH_MULTIPLES, "cpu", 16)
    product = model.blocks()[-1].cross_attention.dot_product
    product.register_forward_pre_hook(lambda _, parts: shapes.extend(part.shape[2] for part in parts[:3]))
    loss = tiny.total(run(model, batch))
    assert shapes == [16, 16, 16]
    assert_close(loss, expected)
    assert_close(gradients(model, loss), gradients(model, expected))
