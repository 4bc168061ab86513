import json
import multiprocessing
import os
import signal

import pytest

from megalith.indexed_data import DataError, IndexedDataset, preprocess


def word_lengths(texts):
    if "fatal" in texts:
        os.kill(os.getpid(), signal.SIGKILL)
    return [[len(word) for word in text.split()] for text in texts]


def run(tmp_path, *files, **options):
    """Preprocesses one file for each list of records. A file is at least one unit of work."""
    for number, records in enumerate(files):
        (tmp_path / f"{number:02}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return preprocess(tmp_path / "*.jsonl", tmp_path / "out" / "p", word_lengths, vocab_size=100, **options)


def sequences(prefix):
    dataset = IndexedDataset(prefix)
    return [dataset[i].tolist() for i in range(len(dataset))]


def test_each_key_gets_a_dataset_without_its_empty_documents(tmp_path, caplog):
    records = [{"text": "a bb", "title": " "}, {"text": "ccc", "title": "dddd"}]
    text, title = run(tmp_path, records, json_keys=["text", "title"], eod_id=0)
    assert text == (tmp_path / "out/p_text_document", 2, 2, 5)
    assert (sequences(text.prefix), sequences(title.prefix)) == ([[1, 2, 0], [3, 0]], [[4, 0]])
    assert "1 document(s) whose 'title'" in caplog.text


def test_eod_ends_the_last_sentence_that_has_tokens(tmp_path):
    records = [{"text": "a bb. .ccc."}, {"text": "."}, {"text": "dddd"}]
    [written] = run(tmp_path, records, split_sentences=lambda text: text.split("."), eod_id=9)
    assert written == (tmp_path / "out/p_text_sentence", 2, 3, 6)
    assert sequences(written.prefix) == [[1, 2], [3, 9], [4, 9]]


def test_workers_keep_the_order(tmp_path):
    # The first file is slow to encode, so later ones finish before it.
    texts = ["a " * 400_000, *("b" * length for length in range(1, 30))]
    [written] = run(tmp_path, *([{"text": text}] for text in texts), workers=2)
    assert sequences(written.prefix) == word_lengths(texts)


def test_a_large_file_is_encoded_a_part_at_a_time(tmp_path):
    (tmp_path / "large.txt").write_text(("x" * 50 + "\n") * 20_000)
    batches = []

    def encode(texts):
        batches.append(len(texts))
        return word_lengths(texts)

    preprocess(tmp_path / "large.txt", tmp_path / "p", encode, vocab_size=100)
    assert sum(batches) == 20_000
    assert max(batches) < 10_000


@pytest.mark.parametrize(
    ("record", "message"),
    [({"text": "fatal"}, "worker process died"), ({}, r"01\.jsonl, line 1: there is no key")],
)
def test_a_failure_in_a_worker_leaves_nothing(tmp_path, record, message):
    with pytest.raises(DataError, match=message):
        run(tmp_path, [{"text": "a"}], [record], [{"text": "b"}], workers=2)
    assert not list((tmp_path / "out").iterdir())
    assert not multiprocessing.active_children()


def test_an_input_with_no_text_is_an_error(tmp_path):
    with pytest.raises(DataError, match="nothing was written"):
        run(tmp_path, [{"text": ""}], [])
    assert not list((tmp_path / "out").iterdir())
