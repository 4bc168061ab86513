"""A rounded batch gives the sums and gradients of the exact one, and many batches share a size."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megalith.models import Filler, HeadConfig, prepare_batch, round_inputs, state_positions
from tests.models import tiny

LENGTHS = (11, 4, 7)
HEADS = {
    "classification": ({"labels": ("a", "b", "c")}, [2, 0, 1]),
    "regression": ({}, [0.5, -1.0, 2.0]),
    "spans": ({}, [[1, 9], [0, 0], [2, 3]]),
}


def sizes(inputs):
    return tuple((name, value.shape) for name, value in inputs.items())


def assert_rounding_changes_nothing(model, batch, **options):
    exact = prepare_batch(model.config, batch).inputs
    rounded = round_inputs(model.config, exact, **options)
    expected, actual = model(**exact), model(**rounded)
    tiny.assert_close(actual, expected)
    tiny.assert_close(*(tiny.gradients(model, tiny.total(sums)) for sums in (actual, expected)))
    for before, after in zip(state_positions(exact), state_positions(rounded), strict=True):
        assert after[: len(before)].tolist() == before.tolist()
    return rounded


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("lengths", [LENGTHS, (5,), (70, 0, 3, 66, 1, 2, 9, 9, 9)])
def test_every_family_gives_the_same_sums_and_gradients(family, lengths):
    rounded = assert_rounding_changes_nothing(tiny.model(family), tiny.batch(lengths))
    assert len(rounded["tokens"]) % 128 == 0 and len(rounded["real"]) > len(lengths)


@pytest.mark.parametrize(
    ("family", "kind"),
    [*(("bert", kind) for kind in (*HEADS, "tagging")), ("top_k", "classification"), ("llama", "regression")],
)
def test_every_head_gives_the_same_sums_and_gradients(family, kind):
    batch = tiny.batch(LENGTHS)
    options, labels = HEADS.get(kind) or ({"labels": ("a", "b")}, batch["labels"].clamp(max=1))
    model = tiny.model(family, head=HeadConfig(kind=kind, dropout=0, **options), tie_embeddings=True)
    assert_rounding_changes_nothing(model, batch | {"labels": torch.as_tensor(labels)})


@pytest.mark.parametrize("lengths", [LENGTHS, (11, 11)])
def test_documents_keep_their_masks_and_whole_rows_get_no_filler(lengths):
    batch = tiny.batch(lengths)
    columns = torch.arange(batch["tokens"].shape[1]).expand_as(batch["tokens"])
    batch |= {"documents": columns // 4, "positions": columns % 4}
    rounded = assert_rounding_changes_nothing(tiny.model("top_k"), batch, whole_length=11)
    assert len(rounded["tokens"]) == (128 if lengths == LENGTHS else 22)
    assert len(rounded["document_starts"]) - 1 == (32 if lengths == LENGTHS else 8)


def test_a_tasks_own_inputs_grow_as_declared():
    config = tiny.config("gpt")
    exact = prepare_batch(config, tiny.batch(LENGTHS)).inputs
    own = {"by_row": torch.ones(3, 2), "by_label": torch.ones(len(exact["labels"])), "pairs": torch.ones(5)}
    fillers = {"by_row": Filler("rows", 7), "by_label": Filler("labels"), "pairs": Filler("own", -1)}
    rounded = round_inputs(config, exact | own | {"other": torch.ones(5)}, fillers=fillers)
    assert rounded["by_row"].tolist() == [[1, 1]] * 3 + [[7, 7]] * (len(rounded["real"]) - 3)
    assert rounded["by_label"].tolist() == (rounded["labels"] >= 0).tolist()
    assert (rounded["pairs"].tolist(), len(rounded["other"])) == ([1] * 5 + [-1], 5)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=40),
    st.integers(1, 40),
    st.sampled_from(["bert", "t5"]),
)
def test_every_token_lies_in_one_sequence_that_the_model_has_positions_for(lengths, spare, family):
    limit = max(lengths) + spare
    config = tiny.config(family, max_positions=limit)
    rounded = round_inputs(config, prepare_batch(config, tiny.batch(lengths)).inputs)
    found = rounded["real"].sum(1)
    assert found[: len(lengths)].tolist() == lengths
    assert found.min() >= 1 and found.max() <= limit and found.sum() == len(rounded["tokens"])
    assert len(rounded["tokens"]) % 128 == 0
    assert len(rounded["tokens"]) <= max(1.125 * sum(lengths), sum(lengths) + 128) + len(found)
    other = "selected" if family == "bert" else "decoder_tokens"
    real = rounded["selected_real" if family == "bert" else "decoder_real"]
    assert len(real) == len(found) and real.any(1).all() and real.sum() == len(rounded[other])


@pytest.mark.parametrize(("family", "rows", "mean"), [("bert", 32, 2.7), ("gpt", 8, 5.0), ("t5", 16, 4.5)])
def test_a_hundred_batches_take_few_sizes(family, rows, mean):
    config, generator = tiny.config(family, max_positions=512), torch.Generator().manual_seed(0)
    drawn = (torch.randn(100, rows, generator=generator) * 0.4 + mean).exp().clamp(2, 512).long()
    exact = [prepare_batch(config, tiny.batch(lengths.tolist())).inputs for lengths in drawn]
    assert len({sizes(inputs) for inputs in exact}) > 90
    assert len({sizes(round_inputs(config, inputs)) for inputs in exact}) <= 25


@pytest.mark.parametrize("family", ["bert", "llama"])
@pytest.mark.parametrize("pooling", ["first", "last", "mean", "max"])
def test_every_pooling_gives_the_same_sums_and_gradients(family, pooling):
    model = tiny.model(family, head=HeadConfig(kind="regression", pooling=pooling), tie_embeddings=True)
    assert_rounding_changes_nothing(model, tiny.batch(LENGTHS) | {"labels": torch.tensor([0.5, -1.0, 2.0])})
