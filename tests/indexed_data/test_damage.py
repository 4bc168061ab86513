"""A damaged or oversized file gives a clear error or its true content, and nothing else."""

import gzip
import shutil

import h5py
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalith.indexed_data import (
    DataError,
    Hdf5Samples,
    IndexedDataset,
    TokenizerRecord,
    read_documents,
    read_lines,
    verify_dataset,
    write_hdf5,
)
from megalith.indexed_data.hdf5.shard import SCHEMA
from tests.damage import damaged
from tests.indexed_data.samples import as_lists, everything
from tests.support import FIXTURES

SHARD = FIXTURES / "hdf5" / "training_1.hdf5"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    record = TokenizerRecord("abc", "WordPiece", 30522, "vocab.txt", False)
    write_hdf5(
        Hdf5Samples(SHARD, vocab_size=30522), folder / "ours", max_predictions=6, tokenizer_record=record
    )
    return folder


@pytest.mark.parametrize("name", ["int32_text_sentence", "lazy_text_sentence"])
@settings(max_examples=100)
@given(data=st.data())
def test_a_damaged_index_never_gives_other_sequences(folder, name, data):
    """The format has no checksum, so a document's boundary can move unnoticed. A sequence cannot change."""
    original = FIXTURES / "indexed" / name
    shutil.copyfile(original.with_suffix(".bin"), folder / "data.bin")
    (folder / "data.idx").unlink(missing_ok=True)
    (folder / "data.idx").write_bytes(data.draw(damaged(original.with_suffix(".idx").read_bytes())))
    try:
        dataset = IndexedDataset(folder / "data")
    except DataError as error:
        assert str(folder / "data.") in str(error)
    else:
        assert [ids.tolist() for ids in dataset] == [ids.tolist() for ids in IndexedDataset(original)]


@settings(max_examples=100)
@given(data=st.data())
def test_a_damaged_shard_of_ours_never_gives_other_rows(folder, data):
    (original,) = (folder / "ours").iterdir()
    (folder / "shard").write_bytes(data.draw(damaged(original.read_bytes())))
    try:
        rows = everything(Hdf5Samples(folder / "shard", vocab_size=30522))
    except DataError as error:
        assert str(folder / "shard") in str(error)
    else:
        assert as_lists(rows) == as_lists(everything(Hdf5Samples(SHARD, vocab_size=30522)))


@settings(max_examples=100)
@given(content=damaged(SHARD.read_bytes()))
def test_a_damaged_shard_without_checksums_never_gives_rows_that_a_model_cannot_take(folder, content):
    (folder / "shard").write_bytes(content)
    try:
        rows = everything(Hdf5Samples(folder / "shard", vocab_size=30522))
    except DataError as error:
        assert str(folder / "shard") in str(error)
    else:
        assert rows["tokens"].shape == (4, 48)
        assert 0 <= rows["tokens"].min() <= max(rows["tokens"].max(), rows["labels"].max()) < 30522


@pytest.mark.parametrize(
    ("rows", "chunks", "message"),
    [
        (10**12, True, "claims 1,000,000,000,000 rows"),
        (10**7, True, "never written"),
        (10**7, None, "never written"),
    ],
)
def test_a_shard_that_claims_rows_it_does_not_hold(tmp_path, rows, chunks, message):
    with h5py.File(tmp_path / "shard", "w") as file:
        for name, (axes, dtype) in SCHEMA.items():
            file.create_dataset(name, (rows, 128)[: len(axes)], dtype, chunks=chunks)
    with pytest.raises(DataError, match=message):
        Hdf5Samples(tmp_path / "shard", vocab_size=10)


def test_shards_remember_their_tokenizer(folder):
    assert verify_dataset(folder / "ours", tokenizer_fingerprint="abc") > 0
    with pytest.raises(DataError, match="another tokenizer: WordPiece with 30,522 tokens"):
        verify_dataset(folder / "ours", tokenizer_fingerprint="xyz")


@given(content=damaged(gzip.compress((FIXTURES / "text" / "corpus.jsonl").read_bytes(), mtime=0)))
def test_a_damaged_archive_never_gives_other_documents(folder, content):
    (folder / "corpus.jsonl.gz").write_bytes(content)
    try:
        documents = list(read_documents(folder / "corpus.jsonl.gz"))
    except DataError as error:
        assert "corpus.jsonl.gz" in str(error)
    else:
        assert not content or documents == list(read_documents(FIXTURES / "text" / "corpus.jsonl"))


@pytest.mark.parametrize(
    ("content", "input_format"),
    [
        ("a\n" + "b" * 101, "lines"),
        ("\n" + "b\n" * 60, "paragraphs"),
        ("a\n" + "b" * 101, None),
        (f'[{{"id": "{"a" * 60}",\n"text": "{"b" * 60}"}}]', "json"),
    ],
)
def test_the_limit_on_lines_and_documents(tmp_path, monkeypatch, content, input_format):
    for module in ("reading.corpus", "_common.text_files", "_common.json_files"):
        monkeypatch.setattr(f"megalith.indexed_data.{module}.LONGEST_LINE", 100)
    (path := tmp_path / "text").write_text(content)
    with pytest.raises(
        DataError, match="line 2: a line, a document or a JSON object may have 100 characters"
    ):
        list(read_documents(path, input_format=input_format) if input_format else read_lines(path))


@pytest.mark.parametrize("value", ["[" * 100_000, "1" * 5000 + "}"], ids=["nested", "digits"])
def test_json_that_python_will_not_parse(tmp_path, value):
    (tmp_path / "a.jsonl").write_text('{"text": "a", "b": ' + value)
    with pytest.raises(DataError, match="line 1: this JSON"):
        list(read_documents(tmp_path / "a.jsonl"))
