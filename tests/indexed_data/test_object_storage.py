"""Datasets and corpora in S3 give what their local copies give."""

import pickle
import shutil
import threading

import numpy as np
import pytest

from megalith.indexed_data import (
    DataError,
    GptSamples,
    IndexedDataset,
    IndexedDatasetWriter,
    ObjectCache,
    OutageError,
    TokenizerRecord,
    Url,
    find_datasets,
    inspect_dataset,
    read_documents,
)
from megalith.indexed_data.storage.object_cache import Block
from tests.object_store import SECRET, upload
from tests.support import FIXTURES, megalith


@pytest.fixture
def local(tmp_path, bucket, monkeypatch):
    """A dataset of five blocks, which is also in the bucket, as `web`."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    rng, record = np.random.default_rng(0), TokenizerRecord("abc", "BPE", 5000, "bpe", True)
    lengths = rng.integers(1, 600, 1000)
    with IndexedDatasetWriter(tmp_path / "web", vocab_size=5000, tokenizer_record=record) as writer:
        writer.add_documents(rng.integers(0, 5000, lengths.sum()), lengths, [1] * len(lengths))
    upload(tmp_path.glob("web.*"), bucket)
    return IndexedDataset(tmp_path / "web")


def samples_of(dataset):
    return GptSamples(dataset, range(len(dataset)), num_samples=None, seq_length=512, vocab_size=5000, seed=1)


def token_requests(s3):
    return sum(line.startswith("GET") and "web.bin" in line for line in s3.requests)


def test_samples_come_through_a_cache_that_keeps_its_size_and_distrusts_its_disk(local, bucket, s3, tmp_path):
    indices, blocks = np.arange(40), tmp_path / "cache" / "blocks-v1"
    expected = samples_of(local).batch(indices)["tokens"]
    remote = IndexedDataset(f"{bucket}/web.idx", object_cache=ObjectCache(tmp_path / "cache", 10**6))
    assert (remote.digest, remote.tokenizer_record) == (local.digest, local.tokenizer_record)
    samples = pickle.loads(pickle.dumps(samples_of(remote)))
    assert (samples.batch(indices)["tokens"] == expected).all()

    s3.requests.clear()
    assert (samples.batch(indices)["tokens"] == expected).all() and not token_requests(s3)
    blocks.write_bytes(blocks.read_bytes().replace(b"\x01", b"\x02"))
    assert (samples.batch(indices)["tokens"] == expected).all() and token_requests(s3)

    small = IndexedDataset(f"{bucket}/web", object_cache=ObjectCache(tmp_path / "cache", 300_000))
    assert (samples_of(small).batch(indices)["tokens"] == expected).all()
    assert blocks.stat().st_size <= 300_000


def test_prefetched_samples_are_fetched_once_and_an_outage_is_outlasted(local, bucket, s3, tmp_path):
    samples = samples_of(IndexedDataset(f"{bucket}/web", object_cache=ObjectCache(tmp_path / "cache")))
    (tmp_path / "cache" / "blocks-v1").write_bytes(b"")
    s3.requests.clear()
    samples.prefetch(np.arange(40))
    samples.prefetch(np.arange(40))
    samples.batch(np.arange(1))
    assert token_requests(s3) > 3  # One sample lies in three blocks at most.
    samples.batch(np.arange(40))
    assert token_requests(s3) == 5

    stream = Url(f"{bucket}/web.idx").open(64)
    s3.fails = lambda _: len(s3.requests) <= 8  # This outlasts the retries of botocore itself.
    s3.requests.clear()
    assert stream.read(7) == b"MMIDIDX"


def test_patterns_folders_and_tools_take_urls(local, bucket, s3, tmp_path):
    for ending in ("bin", "idx"):
        shutil.copy(tmp_path / f"web.{ending}", tmp_path / f"code.{ending}")
    upload(tmp_path.glob("code.*"), bucket)
    for folder in (bucket, str(tmp_path)):
        for name in (folder, f"{folder}/", f"{folder}/*", f"{folder}/*e*.bin", f"{folder}/*.idx"):
            assert find_datasets(name) == [f"{folder}/code", f"{folder}/web"]
        assert find_datasets(f"{folder}/web") == [f"{folder}/web"]
        with pytest.raises(DataError, match=f"Did you mean {folder}/web"):
            IndexedDataset(f"{folder}/we")
        with pytest.raises(DataError, match=r"No \.bin/\.idx dataset matches"):
            find_datasets(f"{folder}/wiki*")
    assert inspect_dataset(f"{bucket}/web", samples=2) == inspect_dataset(local.prefix, samples=2)

    corpus = FIXTURES / "text" / "corpus.jsonl"
    upload([corpus], f"{bucket}/text")
    assert [*read_documents(f"{bucket}/text/*.jsonl")] == [*read_documents(corpus)]
    vocabulary = [
        "--tokenizer-type",
        "BertWordPieceCase",
        "--vocab-file",
        corpus.with_name("wordpiece_vocab.txt"),
    ]
    for name, source in (("here", corpus), ("there", f"{bucket}/text/corpus.jsonl")):
        megalith("preprocess", "--input", source, "--output-prefix", tmp_path / name, *vocabulary)
    assert len({(tmp_path / f"{name}_text_document.bin").read_bytes() for name in ("here", "there")}) == 1


def test_a_replaced_object_is_not_read_from_the_cache(local, bucket, tmp_path):
    assert IndexedDataset(f"{bucket}/web")[0].tolist() == local[0].tolist()
    with IndexedDatasetWriter(tmp_path / "web", vocab_size=5000) as writer:
        writer.add_documents(local.read(0, local.num_tokens)[::-1], local.lengths, [1] * len(local))
    upload(tmp_path.glob("web.*"), bucket)
    assert IndexedDataset(f"{bucket}/web")[0].tolist() == IndexedDataset(tmp_path / "web")[0].tolist()


def test_no_message_shows_a_credential(s3, monkeypatch):
    for url in (f"s3://key:{SECRET}@bucket/web", f"https://127.0.0.1/web?X-Amz-Signature={SECRET}"):
        result = megalith("data", "inspect", url)
        assert (result.exit_code, SECRET in result.stderr) == (2, False)
        assert "set them in the environment" in result.stderr

    def refuse(*_, **__):
        raise PermissionError(f"the secret {SECRET} is wrong")

    monkeypatch.setattr("s3fs.S3FileSystem.invalidate_cache", refuse)
    with pytest.raises(DataError, match=r"refused \(the secret \*\*\* is wrong\)") as caught:
        IndexedDataset("s3://bucket/web")
    assert caught.value.__context__ is None


def test_requests_that_are_queued_behind_an_outage_do_not_each_wait_for_it(tmp_path, monkeypatch):
    def give_up(*_):
        requests.append(1)
        raise OutageError("it cannot be reached")

    requests, cache = [], ObjectCache(tmp_path)
    monkeypatch.setattr(Url, "read", give_up)
    blocks = [Block(Url("s3://bucket/web.bin"), bytes(16), number, 1) for number in range(500)]
    for some in (blocks[:1], blocks):
        with pytest.raises(OutageError, match="cannot be reached"):
            cache.get(some)
    assert len(requests) == 1


def test_a_corpus_is_not_called_damaged_when_its_store_fails(bucket, monkeypatch):
    def give_up(*_):
        raise OutageError("it cannot be reached")

    upload([FIXTURES / "text" / "corpus.jsonl"], bucket)
    monkeypatch.setattr(Url, "read", give_up)
    with pytest.raises(DataError, match=r"^it cannot be reached$"):
        next(read_documents(f"{bucket}/corpus.jsonl"))


def test_a_missing_bucket_and_a_silent_server_are_named(s3, monkeypatch):
    with pytest.raises(DataError, match="or its bucket does not exist"):
        IndexedDataset("s3://missing/web")
    monkeypatch.setattr("megalith.indexed_data.storage.urls._ANSWER_SECONDS", 0.1)
    has_ended = threading.Event()
    s3.fails = lambda _: not has_ended.wait()
    try:
        with pytest.raises(DataError, match=r"cannot be reached \(no answer\)"):
            find_datasets("s3://missing/folder/")
    finally:
        has_ended.set()
