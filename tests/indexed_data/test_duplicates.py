"""Repeats, leaks and n-grams, against Python's sets."""

from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalith.indexed_data import (
    Documents,
    IndexedDataset,
    IndexedDatasetWriter,
    TokenizerRecord,
    count_ngrams_found,
    find_leaks,
    inspect_dataset,
)
from megalith.indexed_data.duplicates.repeats import Repeats

RECORD = TokenizerRecord("abc", "BPE", 100, "bpe", True)
DOCUMENTS = st.lists(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=3), min_size=1, max_size=2), min_size=2
)


def write(prefix, documents, **options):
    with IndexedDatasetWriter(prefix, **options) as writer:
        for document in documents:
            writer.add_document(document)
    return IndexedDataset(prefix)


def flat(document):
    return tuple(token for sentence in document for token in sentence)


@given(st.lists(st.lists(st.tuples(st.sampled_from([0, 5, 2**40, 2**63, 2**64 - 1]), st.integers(0, 3)))))
def test_repeats_are_found_across_buckets(batches):
    hashes = [pair for batch in batches for pair in batch]
    with patch("megalith.indexed_data.duplicates.repeats._HASHES_AT_ONCE", 4):
        repeats = Repeats((np.array(batch, np.uint64).reshape(-1, 2) for batch in batches), len(hashes))
    expected = [pair in hashes[:number] for number, pair in enumerate(hashes)]
    assert (repeats.among(0, len(hashes)).tolist(), repeats.total) == (expected, sum(expected))
    assert repeats.among(len(hashes) // 3, len(hashes)).tolist() == expected[len(hashes) // 3 :]


@given(training=DOCUMENTS, held_out=DOCUMENTS)
def test_leaks_and_duplicates_with_stored_hashes_and_without(tmp_path_factory, training, held_out):
    folder = tmp_path_factory.mktemp("leaks")
    corpus = write(folder / "a", training, dtype=np.uint16, tokenizer_record=RECORD)
    scored = write(folder / "b", held_out, dtype=np.int64)
    with patch.object(corpus, "read", side_effect=AssertionError("the hashes were stored")):
        (leaks,) = find_leaks(
            [Documents(scored, range(1, len(held_out)))], [Documents(corpus, range(1, len(training)))]
        )
    assert leaks.tolist() == [flat(document) in map(flat, training[1:]) for document in held_out[1:]]
    for dataset, documents in ((corpus, training), (scored, held_out)):
        duplicates = len(documents) - len(set(map(flat, documents)))
        assert inspect_dataset(dataset.prefix)["duplicate_share"] == pytest.approx(
            duplicates / len(documents)
        )
    view = scored.select(1 + np.flatnonzero(~leaks))
    kept = [document for document, is_leaked in zip(held_out[1:], leaks, strict=True) if not is_leaked]
    assert [view[n].tolist() for n in range(len(view))] == [
        sentence for document in kept for sentence in document
    ]
    assert (view.num_documents, view.num_tokens) == (len(kept), sum(len(flat(document)) for document in kept))


def test_the_hashes_of_a_dataset_that_another_tool_replaced_are_not_used(tmp_path):
    write(tmp_path / "a", [[[1]], [[1]]], tokenizer_record=RECORD)
    write(tmp_path / "b", [[[1]], [[2]]])
    (tmp_path / "a.hashes").rename(tmp_path / "b.hashes")
    assert inspect_dataset(tmp_path / "b")["duplicate_documents"] == 0


def test_ngrams_are_found_across_the_windows_of_a_corpus(tmp_path, monkeypatch):
    monkeypatch.setattr("megalith.indexed_data.duplicates.ngrams._TOKENS_AT_ONCE", 17_000)
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, 9, 50_000).tolist()
    corpus = write(tmp_path / "a", [[tokens[:40_000]], [tokens[40_000:]]])
    texts = [
        tokens[16_370:16_400],
        tokens[16_990:17_010],
        tokens[39_990:40_020],
        [1, 2],
        rng.integers(0, 9, 300).tolist(),
    ]
    seen = {tuple(tokens[start : start + 6]) for start in range(40_000 - 5)}
    expected = [sum(tuple(ids[start : start + 6]) in seen for start in range(len(ids) - 5)) for ids in texts]
    assert count_ngrams_found(texts, [Documents(corpus, range(1))], 6).tolist() == expected
