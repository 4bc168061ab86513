"""Attention that skips the padding, and attention within each document of a row."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.nn.attention.flex_attention import create_block_mask

from megalith.models import prepare_batch
from megalith.models.families import t5
from megalith.models.ops import flex_attention as flex
from megalith.models.ops.varlen import Spans
from megalith.models.packing import Packing
from tests.models import kernels, tiny
from tests.models.tiny import assert_close, gradients, run
from tests.randomness import assert_independent_drops

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")

# Id 0 returns within the first row, and goes on into the next: each run is a document of its own.
DOCUMENTS = [[0, 0, 0, 7, 0, 0, 5, 5], [0, 0, 0, 8, 8, 9, 9, 9]]
POSITIONS = [[0, 1, 2, 0, 0, 1, 0, 1], [0, 1, 2, 0, 1, 0, 0, 0]]
SPANS = [(0, 0, 3), (0, 3, 4), (0, 4, 6), (1, 0, 3), (1, 3, 5)]


def documents_batch():
    return tiny.batch((6, 5)) | {"documents": torch.tensor(DOCUMENTS), "positions": torch.tensor(POSITIONS)}


def starts(lengths):
    return F.pad(torch.tensor(lengths).cumsum(0), (1, 0)).int()


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize(
    ("family", "choice", "kernel"),
    [
        ("gpt", None, "padded"),
        ("gpt", "gpu", "flash"),
        ("llama", "gpu", "flash"),
        ("llama", "loop", "loop"),
        ("llama", "flex", "flex"),
    ],
)
def test_a_row_of_documents_equals_the_documents_alone(family, choice, kernel, window, monkeypatch):
    model, batch = tiny.model(family, head_size=16, window=window), documents_batch()
    expected = 0
    for row, start, end in SPANS:
        alone = {key: batch[key][row, None, start:end] for key in ("tokens", "labels")}
        expected += run(model, alone | {"lengths": torch.tensor([end - start])})["token_loss"]
    used = kernels.use(choice, model, monkeypatch)
    loss = run(model, batch)["token_loss"]
    assert used == ["loop" if window and not choice else kernel] * 2
    assert_close(loss, expected)
    assert_close(gradients(model, loss), gradients(model, expected))


@pytest.mark.parametrize(
    ("family", "choice", "expected_kernels"),
    [
        ("bert", "loop", ["loop"] * 2),
        ("bert", "gpu", ["flash"] * 2),
        ("bert", "flex", ["flex"] * 2),
        ("t5", "gpu", ["flash"] * 6),
        ("google_t5", "loop", ["loop"] * 6),
        ("google_t5", "gpu", ["flex", "flex", "flex", "flash", "flex", "flash"]),
        ("google_t5", "flex", ["flex"] * 6),
    ],
)
def test_attention_without_padding_equals_the_padded_one(family, choice, expected_kernels, monkeypatch):
    model, batch = tiny.model(family, head_size=16), tiny.batch()
    expected = tiny.total(run(model, batch))
    used = kernels.use(choice, model, monkeypatch)
    loss = tiny.total(run(model, batch))
    assert used == expected_kernels
    assert_close(loss, expected)
    assert_close(gradients(model, loss), gradients(model, expected))


@pytest.mark.parametrize(
    ("lengths", "kernel"), [((200, 20, 30), "loop"), ((200, 199), "padded"), ((20, 2), "padded")]
)
def test_a_cpu_takes_sequences_one_by_one_where_that_saves_much(lengths, kernel):
    model = tiny.model("bert")
    used = kernels.use(None, model, None)
    run(model, tiny.batch(lengths))
    assert used == [kernel] * 2


def test_torch_accepts_the_call_of_its_variable_length_kernel():
    """The meta device checks the signature and shapes, forward and backward."""
    model = tiny.model("llama", head_size=8, attention_dropout=0.1)
    inputs = {name: x.to("meta") for name, x in prepare_batch(model.config, documents_batch()).inputs.items()}
    packing, documents = Packing(inputs["real"], inputs["slots"]), inputs["document_starts"]
    parts = [torch.empty(11, heads, 8, device="meta", requires_grad=True).bfloat16() for heads in (4, 2, 2)]
    spans = Spans("flash", packing, packing, documents, documents)
    mixed = model.blocks()[0].attention.span_product(*parts, spans, None, True)
    assert mixed.shape == (11, 4, 8)
    assert [part.shape for part in torch.autograd.grad(mixed.sum(), parts)] == [part.shape for part in parts]


LENGTHS = st.integers(1, 300) | st.sampled_from([1, 127, 128, 129, 256])


@given(st.lists(st.tuples(LENGTHS, LENGTHS), min_size=1, max_size=5), st.booleans())
def test_flex_visits_the_blocks_that_torch_would(pairs, causal):
    """Only the real kernel reads these tables, so nothing else on a CPU would notice a mistake."""
    queries, keys = ([pair[side] for pair in pairs] for side in (0, 0 if causal else 1))
    visible = torch.block_diag(
        *(torch.ones(size, dtype=torch.bool) for size in zip(queries, keys, strict=True))
    )
    visible = visible.tril() if causal else visible
    mask = create_block_mask(lambda _, head, q, k: visible[q, k], 1, 1, *visible.shape, device="cpu")
    expected = F.pad(mask.to_dense()[0, 0], (0, 1, 0, 1))
    plan = flex.FlexPlan.of(starts(queries), starts(keys), *visible.shape, causal)
    for reach, meets in ((plan.keys, expected), (plan.queries, expected.T)):
        visited = [row[:count].tolist() for row, count in zip(reach.indices[0, 0], reach.counts, strict=True)]
        assert visited == [row.nonzero().flatten().tolist() for row in meets]
        assert reach.indices.is_contiguous()


def test_flex_drops_probabilities_after_the_softmax(monkeypatch):
    kernels.allow_flex_on_cpu(monkeypatch)
    torch.manual_seed(0)
    lengths, rate, heads = [120, 1, 1, 1, 1, 1, 3], 0.4, 2
    plan = flex.FlexPlan.of(starts(lengths), starts(lengths), 128, 128, causal=False)
    leaves = [
        torch.randn(shape, requires_grad=True) for shape in [(128, heads, 128)] * 3 + [(1, heads, 120, 120)]
    ]
    query, key, value, bias = leaves

    def attend(value):
        torch.manual_seed(1)
        return flex.flex_product(query, key, value, plan, bias, 0.05, rate)

    biases = [torch.block_diag(*(own[:n, :n].exp() for n in lengths)).log() for own in bias[0]]
    probabilities = (torch.einsum("qhd,khd->hqk", query, key) * 0.05 + torch.stack(biases)).softmax(-1)
    # With the identity as its values, attention gives its probabilities away.
    revealed = attend(torch.eye(128)[:, None].repeat(1, heads, 1).requires_grad_()).detach().transpose(0, 1)
    assert_independent_drops((revealed / probabilities.detach())[:, :120, :120].flatten(0, 1).float(), rate)
    assert (revealed.sum(-1) == 0).any(), "no query lost all its keys"

    expected = torch.einsum("hqk,khd->qhd", probabilities * (revealed > 0) / (1 - rate), value)
    mixed, direction = attend(value), torch.randn(expected.shape)
    assert_close(mixed, expected)
    assert_close(*(torch.autograd.grad(output, leaves, direction) for output in (mixed, expected)))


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
