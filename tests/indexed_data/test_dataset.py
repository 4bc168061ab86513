import os
import pickle
import shutil
import struct
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalith.indexed_data import DataError, IndexedDataset, IndexedDatasetWriter, merge_datasets
from tests.indexed_data.samples import SENTENCES, write
from tests.support import FIXTURES, golden

INDEXED = FIXTURES / "indexed"
EXPECTED = golden("indexed/expected.json")
documents_strategy = st.lists(st.lists(st.lists(st.integers(0, 65535), max_size=5), max_size=4), max_size=5)


def documents_of(dataset):
    return [[dataset[i].tolist() for i in range(*bounds)] for bounds in pairwise(dataset.document_index)]


def copy_of(name, folder):
    for suffix in (".bin", ".idx"):
        shutil.copyfile(INDEXED / f"{name}{suffix}", folder / f"data{suffix}")
    return folder / "data"


@pytest.mark.parametrize("mmap", [True, False])
@pytest.mark.parametrize("name", EXPECTED)
def test_reads_megatrons_files(name, mmap):
    dataset, expected = IndexedDataset(INDEXED / name, mmap=mmap), EXPECTED[name]
    assert [sequence.tolist() for sequence in dataset] == expected["sequences"]
    assert dataset[-1].tolist() == expected["sequences"][-1]
    assert dataset.lengths.tolist() == expected["sizes"]
    assert dataset.document_index.tolist() == expected["doc_idx"]
    assert dataset.num_documents == len(expected["doc_idx"]) - 1
    assert (dataset.format, dataset.dtype.name) == (expected["format"], expected["dtype"])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gpt2_text_document", {"vocab_size": 50257}),
        ("int32_text_sentence", {"vocab_size": 250000}),
        ("empty_entries", {"dtype": "uint16"}),
    ],
)
def test_writes_megatrons_bytes(name, options, tmp_path):
    expected = EXPECTED[name]
    documents = [expected["sequences"][first:stop] for first, stop in pairwise(expected["doc_idx"])]
    write(tmp_path / "single", documents, **options)
    with IndexedDatasetWriter(tmp_path / "bulk", **options) as writer:
        tokens = [token for sequence in expected["sequences"] for token in sequence]
        writer.add_documents(tokens, expected["sizes"], np.diff(expected["doc_idx"]))
    assert len(list(tmp_path.iterdir())) == 4
    for written in tmp_path.iterdir():
        assert written.read_bytes() == (INDEXED / f"{name}{written.suffix}").read_bytes()


@given(first=documents_strategy, second=documents_strategy)
def test_written_and_merged_documents_read_back(first, second, tmp_path_factory):
    folder = tmp_path_factory.mktemp("merge")
    assert documents_of(write(folder / "a", first, dtype="uint16")) == first
    write(folder / "b", second, dtype="int32")
    assert documents_of(merge_datasets([folder / "a", folder / "b"], folder / "both")) == first + second


def test_the_dtype_widens_at_65500():
    assert IndexedDatasetWriter("unused", vocab_size=65499).dtype == np.uint16
    assert IndexedDatasetWriter("unused", vocab_size=65500).dtype == np.int32


@pytest.mark.parametrize(
    ("options", "document", "message"),
    [
        ({"vocab_size": 10}, [[1], [2, 10]], "sequence 2 has the token id 10, outside 0 to 9"),
        ({"dtype": "uint16"}, [[65536]], "wider dtype"),
        ({}, [[-1]], "negative"),
        ({}, [[1.5]], "whole numbers"),
        ({}, [1, 2], "list of sequences"),
        ({"dtype": "float32"}, [[1]], "cannot be stored as float32"),
    ],
)
def test_a_failed_write_leaves_the_old_files(options, document, message, tmp_path):
    write(tmp_path / "data", [[[7]]])
    with pytest.raises(DataError, match=message):
        write(tmp_path / "data", [[[1]], document], **options)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.bin", "data.idx"]
    assert documents_of(IndexedDataset(tmp_path / "data")) == [[[7]]]


def test_a_folder_is_no_prefix(tmp_path):
    with pytest.raises(DataError, match="names no file"):
        merge_datasets([SENTENCES], f"{tmp_path}/")


def test_bulk_counts_must_agree(tmp_path):
    with pytest.raises(DataError, match="must agree"), IndexedDatasetWriter(tmp_path / "data") as writer:
        writer.add_documents([1, 2, 3], [2], [1])


def test_impl_must_suit_the_file():
    assert len(IndexedDataset(INDEXED / "lazy_text_sentence", impl="cached")) == 16
    with pytest.raises(DataError, match="Set it to lazy or infer"):
        IndexedDataset(INDEXED / "lazy_text_sentence", impl="mmap")
    with pytest.raises(DataError, match="Set it to mmap or infer"):
        IndexedDataset(SENTENCES, impl="lazy")
    with pytest.raises(DataError, match="no data_impl 'retmmap'"):
        IndexedDataset(SENTENCES, impl="retmmap")


def test_warmup_and_unmapped_access_read_the_file(monkeypatch):
    sizes, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda *args: sizes.append(len(pread(*args))) or pread(*args))
    mapped, unmapped, opening = (
        IndexedDataset(SENTENCES),
        IndexedDataset(SENTENCES, mmap=False),
        len(sizes) // 2,
    )
    sizes.clear()
    assert (mapped[0] == unmapped[0]).all()
    assert sizes == [26]
    IndexedDataset(SENTENCES, warmup=True)
    assert sizes[1 + opening :] == [Path(f"{SENTENCES}.bin").stat().st_size]


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
@pytest.mark.parametrize("name", ["int32_text_sentence", "lazy_text_sentence"])
def test_a_file_of_the_wrong_size_is_named(name, suffix, tmp_path):
    prefix = copy_of(name, tmp_path)
    whole = prefix.with_suffix(suffix).read_bytes()
    for content in (b"", whole[:20], whole[:-1], whole + b"\0"):
        prefix.with_suffix(suffix).write_bytes(content)
        with pytest.raises(DataError, match=f"data{suffix} "):
            IndexedDataset(prefix)


@pytest.mark.parametrize(
    ("offset", "patch", "message"),
    [
        (0, b"version https://git-lfs", "git lfs pull"),
        (9, b"\2", "format version 2"),
        (17, b"\6", "dtype code 6"),
        (18, struct.pack("<Q", 2**62), "truncated"),
        (34, b"\7", "disagree at sequence 1"),
        (34 + 12 * 23, b"\1", "do not cover"),
        (34 + 12 * 23 + 8, b"\x09", "document 1 ends before"),
    ],
)
def test_a_damaged_index_is_named(offset, patch, message, tmp_path):
    prefix = copy_of("int32_text_sentence", tmp_path)
    with prefix.with_suffix(".idx").open("r+b") as file:
        file.seek(offset)
        file.write(patch)
    with pytest.raises(DataError, match=message):
        IndexedDataset(prefix)


def test_near_misses_of_a_prefix_are_helped(tmp_path):
    assert len(IndexedDataset(f"{SENTENCES}.bin")) == len(IndexedDataset(f"{SENTENCES}.idx")) == 118
    for name in ("wordpiece", "wordpeice_text_sentence"):
        with pytest.raises(DataError, match=r"Did you mean \S*wordpiece_text_sentence"):
            IndexedDataset(INDEXED / name)
    copy_of("multimodal", tmp_path).with_suffix(".idx").unlink()
    with pytest.raises(DataError, match=r"data\.idx is missing"):
        IndexedDataset(tmp_path / "data")


def test_a_pickle_notices_that_the_data_was_replaced(tmp_path):
    pickled = pickle.dumps(write(tmp_path / "data", [[[1, 2]]]))
    assert pickle.loads(pickled)[0].tolist() == [1, 2]
    write(tmp_path / "data", [[[3]]])
    with pytest.raises(DataError, match="changed while it was in use"):
        pickle.loads(pickled)


def test_importing_loads_nothing_heavy():
    code = "import sys, megalith.indexed_data; print({'numba', 'h5py', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
