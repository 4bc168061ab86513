"""Attention that skips the padding, and attention within each document of a row."""

import pytest
import torch

from megalith.models import prepare_batch, use_references
from megalith.models.rounding import round_inputs
from tests.models import kernels, tiny
from tests.models.tiny import assert_close, gradients, run

# Id 0 returns within the first row, and goes on into the next: each run is a document of its own.
DOCUMENTS = [[0, 0, 0, 7, 0, 0, 5, 5], [0, 0, 0, 8, 8, 9, 9, 9]]
POSITIONS = [[0, 1, 2, 0, 0, 1, 0, 1], [0, 1, 2, 0, 1, 0, 0, 0]]
SPANS = [(0, 0, 3), (0, 3, 4), (0, 4, 6), (1, 0, 3), (1, 3, 5)]


def documents_batch():
    return tiny.batch((6, 5)) | {"documents": torch.tensor(DOCUMENTS), "positions": torch.tensor(POSITIONS)}


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize(
    ("family", "kernel"), [("gpt", "padded"), ("gpt", "flash"), ("llama", "flash"), ("llama", "loop")]
)
def test_a_row_of_documents_equals_the_documents_alone(family, kernel, window, monkeypatch):
    model, batch = tiny.model(family, head_size=16, window=window), documents_batch()
    expected = 0
    for row, start, end in SPANS:
        alone = {key: batch[key][row, None, start:end] for key in ("tokens", "labels")}
        expected += run(model, alone | {"lengths": torch.tensor([end - start])})["token_loss"]
    used = kernels.use(kernel, monkeypatch)
    loss = run(model, batch)["token_loss"]
    assert used == [kernel] * 2
    assert_close(loss, expected)
    assert_close(gradients(model, loss), gradients(model, expected))


@pytest.mark.parametrize(
    ("family", "choice", "expected_kernels"),
    [
        ("bert", "loop", ["loop"] * 2),
        ("bert", "flash", ["flash"] * 2),
        ("t5", "flash", ["flash"] * 6),
        ("google_t5", "loop", ["loop"] * 6),
        ("google_t5", "flash", ["padded", "padded", "padded", "flash", "padded", "flash"]),
        ("llama", "flash", ["flash"] * 2),
    ],
)
def test_attention_without_padding_equals_the_padded_one(family, choice, expected_kernels, monkeypatch):
    model, batch = tiny.model(family, head_size=16), tiny.batch()
    expected = tiny.total(run(model, batch))
    used = kernels.use(choice, monkeypatch)
    loss = tiny.total(run(model, batch))
    assert used == expected_kernels
    assert_close(loss, expected)
    assert_close(gradients(model, loss), gradients(model, expected))


@pytest.mark.parametrize(
    ("lengths", "kernel"), [((200, 20, 30), "loop"), ((200, 199), "padded"), ((20, 2), "padded")]
)
def test_a_cpu_takes_sequences_one_by_one_where_that_saves_much(lengths, kernel, monkeypatch):
    model = tiny.model("bert")
    used = kernels.use(None, monkeypatch)
    run(model, tiny.batch(lengths))
    assert used == [kernel] * 2


@pytest.mark.parametrize("is_rounded", [False, True])
@pytest.mark.parametrize("kernel", ["padded", "loop", "flash"])
def test_branches_that_share_a_prefix_equal_whole_sequences(kernel, is_rounded, monkeypatch):
    model, batch = tiny.model("llama", head_size=8, window=4), tiny.batch((8, 5))
    branches = torch.tensor([[0, 0, 0, 1, 1, 2, 2, 2], [0, 1, 2, 2, 3, 0, 0, 0]])
    positions = torch.tensor([[0, 1, 2, 3, 4, 3, 4, 5], [0, 1, 1, 2, 1, 0, 0, 0]])
    batch = {"tokens": batch["tokens"][:, :8], "lengths": batch["lengths"]}
    batch["labels"], expected = batch["tokens"].where(branches > 0, -1), 0
    for row, length in enumerate(batch["lengths"]):
        for branch in range(1, int(branches[row].max()) + 1):
            columns = [n for n in range(length) if branches[row, n] in (0, branch)]
            alone = {key: batch[key][row, None, columns] for key in ("tokens", "labels")}
            expected += run(model, alone | {"lengths": torch.tensor([len(columns)])})["token_loss"]
    inputs = prepare_batch(model.config, batch | {"branches": branches, "positions": positions}).inputs
    monkeypatch.setattr(kernels.cpu_attention, "_SCORES_PER_TURN", 10**9)
    used = kernels.use(kernel, monkeypatch)
    loss = model(**round_inputs(model.config, inputs) if is_rounded else inputs)["token_loss"]
    assert used == [kernel] * 2
    assert_close(loss, expected)
    assert_close(gradients(model, loss), gradients(model, expected))


@pytest.mark.parametrize("family", ["bert", "capacity", "google_t5"])
def test_the_references_replace_every_fast_operator_of_one_model(family, monkeypatch):
    model, batch = tiny.model(family), tiny.batch()
    expected = tiny.total(run(model, batch))
    wanted = gradients(model, expected)
    for name in (
        "attention._attend",
        "vocabulary_loss._sweep",
        "grouped_matmul._grouped_mm",
        "grouped_matmul._gathered_sums",
    ):
        monkeypatch.setattr(f"megalith.models.ops.{name}", None)
    with use_references(model):
        loss = tiny.total(run(model, batch))
        assert_close(loss, expected)
        assert_close(gradients(model, loss), wanted)
        with pytest.raises(TypeError):
            run(tiny.model(family), batch)
    with pytest.raises(TypeError):
        run(model, batch)
