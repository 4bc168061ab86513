"""A validation dataset whose documents are mostly in the training data."""

from unittest.mock import patch

import numpy as np
import pytest

from megalith.indexed_data import IndexedDataset, IndexedDatasetWriter, merge_datasets
from megalith.train import TrainError, check
from megalith.train.tasks.pretraining.containment import contained_share


def write(prefix, documents):
    with IndexedDatasetWriter(prefix, dtype=np.uint16) as writer:
        writer.add_documents(np.concatenate(documents), list(map(len, documents)), [1] * len(documents))
    return IndexedDataset(prefix)


def made_up(count, seed, lengths=(34, 90)):
    """They begin alike, as pages of one site do."""
    rng = np.random.default_rng(seed)
    return [
        np.r_[np.zeros(32, int), rng.integers(5, 60, size - 30)] for size in rng.integers(*lengths, count)
    ]


@pytest.mark.parametrize("lengths", [(34, 90), (40, 41)])
@pytest.mark.parametrize(("copies", "expected"), [(100, 1), (70, 0.7), (45, None), (0, None)])
def test_copies_are_counted_in_any_order_and_dataset(tmp_path, lengths, copies, expected):
    training = made_up(300, 0, lengths)
    parts = [write(tmp_path / f"part{n}", training[n::2]) for n in (0, 1)]
    scored = write(tmp_path / "scored", training[::-3][:copies] + made_up(100 - copies, 1, lengths))
    share = contained_share(scored, {part: part.num_tokens for part in parts})
    assert share == (expected and pytest.approx(expected, abs=0.03))


def test_little_of_a_large_corpus_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("megalith.train.tasks.pretraining.containment._MOST_READS", 50)
    monkeypatch.setattr("megalith.train.tasks.pretraining.containment._DOCUMENTS_AT_ONCE", 999)
    documents = made_up(8000, 0)  # Each length is too common to look up alone.
    corpus = write(tmp_path / "corpus", documents)
    for own, expected in ((documents[5000:5200], 1), (made_up(200, 1), None)):
        with patch.object(corpus, "read", wraps=corpus.read) as read:
            assert contained_share(write(tmp_path / "scored", own), {corpus: corpus.num_tokens}) == expected
        assert read.call_count <= 200


def test_a_merged_dataset_needs_consent_and_a_begun_run_goes_on(run, configs, corpus, tmp_path):
    merge_datasets([corpus / "other", corpus / "documents"], tmp_path / "merged")
    own = [f"data.prefixes={tmp_path}/merged", f"data.validation_prefixes={corpus}/documents", "data.split=1"]
    with pytest.raises(TrainError, match=r"documents in data.validation_prefixes is contained in .*\(100%"):
        check([configs["gpt"], *own])
    check(
        [configs["gpt"], *own, "data.split=1,0,2"]
    )  # Those documents are the test's then, and not trained on.
    run("gpt", *own, "data.allow_overlap=true", "duration.pause_every=3", name="run")
    assert run("gpt", *own, name="run").steps_with("loss") == [1, 2, 3, 4]
