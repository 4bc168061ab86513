import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from megalith.indexed_data import DataError, GptSamples, IndexedDataset, IndexedDatasetWriter
from tests.indexed_data.samples import DOCUMENTS, everything, write
from tests.support import golden

FLAGS = ["eod_mask_loss", "reset_position_ids", "reset_attention_mask"]


@pytest.mark.parametrize("case", golden("gpt_samples.json")["cases"], ids=lambda case: case["name"])
def test_indices_and_samples_are_megatrons(case, tmp_path):
    names = ["num_samples", "seq_length", "seed", "drop_last", "shuffle_documents", *FLAGS]
    options = {"vocab_size": 50257, "eod_id": 50256} | {name: case[name] for name in names}
    samples = GptSamples(IndexedDataset(DOCUMENTS), range(*case["documents"]), cache_dir=tmp_path, **options)
    assert len(samples) == case["length"]
    assert [index.tolist() for index in samples.indices] == [
        case[f"{n}_idx"] for n in ("doc", "sample", "shuffle")
    ]

    batch = samples.batch(np.array([sample["index"] for sample in case["samples"]]))
    assert ("positions" in batch, "documents" in batch) == (case[FLAGS[1]], case[FLAGS[2]])
    for row, expected in enumerate(case["samples"]):
        assert batch["tokens"][row].tolist() == expected["tokens"]
        assert (batch["labels"][row] == np.where(expected["loss_mask"], expected["labels"], -1)).all()
        if case["reset_position_ids"]:
            assert batch["positions"][row].tolist() == expected["position_ids"]
        if case["reset_attention_mask"]:
            documents = batch["documents"][row].tolist()
            assert [documents.index(document) for document in documents] == expected["first_visible_key"]


@given(
    lengths=st.lists(st.integers(0, 9), min_size=1, max_size=8),
    seq_length=st.integers(1, 7),
    num_samples=st.none() | st.integers(1, 20),
    drop_last=st.booleans(),
)
def test_samples_are_windows_on_the_stream(lengths, seq_length, num_samples, drop_last, tmp_path_factory):
    assume(sum(lengths) > seq_length)
    folder = tmp_path_factory.mktemp("gpt")
    documents = [[10 * number + place for place in range(size)] for number, size in enumerate(lengths)]
    dataset = write(folder / "data", [[document] for document in documents])
    options = {"num_samples": num_samples, "seq_length": seq_length, "drop_last": drop_last}
    samples = GptSamples(dataset, range(len(dataset)), vocab_size=100, seed=3, **options)
    order, _, shuffle = samples.indices
    stream = [token for number in order for token in documents[number]]
    assert len(samples) >= num_samples if num_samples else len(stream) == sum(lengths)

    batch = everything(samples)
    for row, sample in enumerate(shuffle):
        window = stream[sample * seq_length :][: seq_length + 1]
        assert batch["tokens"][row, : batch["lengths"][row]].tolist() == window[:seq_length]
        assert batch["labels"][row].tolist() == window[1:] + [-1] * (seq_length + 1 - len(window))
    unpredicted = len(stream) - 1 - (batch["labels"] >= 0).sum()
    assert unpredicted == ((len(stream) - 1) % seq_length if drop_last else 0)


def test_large_indices_follow_numpys_shuffle(tmp_path):
    count, lengths = 300_000, np.random.default_rng(0).integers(1, 4, 300_000)
    with IndexedDatasetWriter(tmp_path / "data") as writer:
        writer.add_documents(np.zeros(lengths.sum(), int), lengths, np.ones(count))
    options = {"num_samples": None, "seq_length": 5, "vocab_size": 1, "seed": 7}
    order, starts, shuffle = GptSamples(IndexedDataset(tmp_path / "data"), range(count), **options).indices
    generator = np.random.RandomState(7)
    assert (order == generator.permutation(count)).all()
    assert (shuffle == generator.permutation(len(shuffle))).all()
    preceding = np.cumsum(lengths[order]) - lengths[order]
    assert (preceding[starts[:, 0]] + starts[:, 1] == 5 * np.arange(len(starts))).all()


@pytest.mark.parametrize("flag", FLAGS)
def test_each_end_of_document_option_acts_alone(flag, tmp_path):
    dataset = write(tmp_path / "data", [[[0, 5, 0, 0, 6, 0, 7]]])
    options = {"num_samples": None, "seq_length": 6, "vocab_size": 8, "seed": 0, flag: True}
    with pytest.raises(DataError, match="no end-of-document token"):
        GptSamples(dataset, range(1), **options)
    batch = everything(GptSamples(dataset, range(1), eod_id=0, **options))
    plain = {"tokens": [0, 5, 0, 0, 6, 0], "labels": [5, 0, 0, 6, 0, 7], "lengths": 6}
    change = {
        "eod_mask_loss": {"labels": [-1, 0, -1, -1, 0, -1]},
        "reset_position_ids": {"positions": [0, 0, 1, 0, 0, 1]},
        "reset_attention_mask": {"documents": [0, 1, 1, 2, 3, 3]},
    }
    assert {name: rows[0].tolist() for name, rows in batch.items()} == plain | change[flag]


@pytest.mark.parametrize(
    ("sequences", "message"),
    [(range(0), "none of the dataset's 2"), (range(1), "a sample needs 5"), (range(2), "token id 8")],
)
def test_unusable_splits_are_refused(sequences, message, tmp_path):
    dataset = write(tmp_path / "data", [[[1, 2, 3, 4]], [[8]]])
    with pytest.raises(DataError, match=message):
        GptSamples(dataset, sequences, num_samples=None, seq_length=4, vocab_size=8, seed=0)


def test_an_id_that_the_first_check_misses_is_caught_in_its_batch(tmp_path):
    tokens = np.ones(5_000_000, np.uint8)
    tokens[70_000] = 9
    dataset = write(tmp_path / "data", [[tokens]], dtype="uint8")
    samples = GptSamples(dataset, range(1), num_samples=None, seq_length=1024, vocab_size=9, seed=0)
    with pytest.raises(DataError, match="sequence 0, position 70000 has the token id 9"):
        samples.batch(np.flatnonzero(samples.indices[2] == 70_000 // 1024))
