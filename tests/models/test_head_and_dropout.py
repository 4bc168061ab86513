"""The quick paths against the plain ones."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from megalith.models.ops import devices, logit_chunks
from megalith.models.ops import vocabulary_loss as head
from megalith.models.ops.dropout import Dropout
from megalith.models.ops.logits import Softmax
from megalith.models.ops.vocabulary_loss import linear_cross_entropy
from tests.models.tiny import assert_close


def problem(rows, columns, *, has_bias=True, spread=1.0):
    torch.manual_seed(rows + columns)
    leaves = [torch.randn(rows, 8) * spread, torch.randn(columns, 8), torch.randn(columns)]
    leaves = [leaf.requires_grad_() for leaf in leaves[: 2 + has_bias]]
    return leaves, (*leaves, None)[:3], torch.randint(-1, columns, (rows,))


@pytest.mark.parametrize("as_on_cpu", [True, False])
@given(
    st.integers(0, 20),
    st.integers(1, 40),
    st.booleans(),
    st.sampled_from([1, 30]),
    st.integers(1, 3),
)
def test_the_fused_loss_is_cross_entropy(as_on_cpu, rows, columns, has_bias, spread, threads):
    """A spread of 30 overflows unless the largest logit is found."""
    leaves, operands, labels = problem(rows, columns, has_bias=has_bias, spread=spread)
    expected = F.cross_entropy(F.linear(*operands), labels, ignore_index=-1, reduction="sum")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(head, "CPU_CHUNK_ROWS", 6)
        patch.setattr(devices, "is_free_to_read", lambda _: as_on_cpu)
        patch.setattr(logit_chunks, "CPU_TILE_COLUMNS", 8)
        patch.setattr(torch, "get_num_threads", lambda: threads)
        loss = linear_cross_entropy(*operands, labels)
        with torch.no_grad():
            assert linear_cross_entropy(*operands, labels) == loss
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss / 3, leaves), torch.autograd.grad(expected / 3, leaves), 1e-3)


def test_the_compiled_loss_is_cross_entropy_at_any_number_of_rows():
    torch.compiler.reset()
    graphs = torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    for rows in (20, 7, 33):
        leaves, operands, labels = problem(rows, 37, spread=5)
        expected = F.cross_entropy(F.linear(*operands), labels, ignore_index=-1, reduction="sum")
        loss = linear_cross_entropy(*operands, labels, Softmax(compile_backend="aot_eager"))
        assert_close(loss, expected)
        assert_close(torch.autograd.grad(loss, leaves), torch.autograd.grad(expected, leaves))
    assert graphs["unique_graphs"] == before + 2


def test_the_full_logits_never_exist():
    rows, columns = 4 * head.CPU_CHUNK_ROWS, 3000
    _, operands, labels = problem(rows, columns)
    with torch.profiler.profile(profile_memory=True) as profile:
        linear_cross_entropy(*operands, labels).backward()
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 4 * rows * columns / 10


def test_the_loss_scale_saves_small_fp16_gradients_and_reveals_overflow():
    hidden, weight, labels = torch.ones(1, 8), torch.zeros(2, 8, requires_grad=True), torch.tensor([0])

    def gradient(scale, bias):
        with torch.autocast("cpu", torch.float16):
            loss = linear_cross_entropy(hidden, weight, torch.tensor([0.0, bias]), labels)
        return torch.autograd.grad(loss * scale, weight)[0][1, 0].item() / scale

    assert gradient(1, bias=-20) == 0
    assert gradient(2.0**20, bias=-20) == pytest.approx(math.exp(-20), rel=0.01)
    assert not math.isfinite(gradient(2.0**32, bias=0))


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_independently_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    x = torch.ones(100_001, 4, requires_grad=True)
    y = Dropout(rate)(x)
    dropped = (y == 0).float()
    # The four columns come from the four quarters of each draw.
    assert_close(dropped.mean(0), torch.full((4,), rate), 0.005)
    assert_close(dropped.T.corrcoef(), torch.eye(4), 0.015)
    assert_close(y.unique(), torch.tensor([0, 1 / (1 - rate)]))
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert torch.equal(Dropout(rate).eval()(x), x)
