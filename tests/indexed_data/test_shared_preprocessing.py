"""Preprocessing on several ranks, without duplicates, and after a failure."""

import json
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from megalith.indexed_data import DataError, IndexedDataset, preprocess
from tests.support import FIXTURES, megalith


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr("megalith.indexed_data.reading.corpus._CHUNK_CHARACTERS", 100)
    monkeypatch.setattr("megalith.indexed_data.preprocessing.parts._SMALLEST_PART", 600)


@pytest.fixture
def texts(tmp_path):
    """The documents of files of very different sizes, many of them repeated."""
    rng, everything = random.Random(0), []
    for number, count in enumerate([3, 0, 200, 2, 30, 30, 0]):
        texts = [f"{rng.randrange(150)} a {'b' * rng.randrange(2)}" for _ in range(count)]
        (tmp_path / f"{number}.jsonl").write_text(
            "".join(json.dumps({"text": text}) + "\n" for text in texts)
        )
        everything += texts
    return everything


def run(folder, name, seen=None, **options):
    def encode(texts):
        if seen is not None:
            seen.extend(texts)
        return [list(text.encode()) for text in texts]

    return preprocess(folder / "*.jsonl", folder / name / "p", encode, vocab_size=256, **options)


def on_ranks(count, work):
    with ThreadPoolExecutor(count) as threads:
        return [
            future.exception() or future.result()
            for future in [threads.submit(work, n) for n in range(count)]
        ]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def decoded(prefix):
    return [bytes(ids.tolist()).decode() for ids in IndexedDataset(prefix)]


@pytest.mark.parametrize("dedup", [False, True])
def test_ranks_share_the_work_and_write_the_bytes_of_one_process(tmp_path, texts, dedup):
    (alone,) = run(tmp_path, "alone", dedup=dedup)
    assert decoded(alone.prefix) == (list(dict.fromkeys(texts)) if dedup else texts)
    seen = [[], [], []]
    results = on_ranks(3, lambda rank: run(tmp_path, "shared", seen[rank], dedup=dedup, rank=rank, ranks=3))
    assert [written[1:] for (written,) in results] == [alone[1:]] * 3
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")
    assert sum(map(len, seen)) == len(texts) < 5 * min(map(len, seen))


def test_a_failure_on_one_rank_ends_all_and_the_finished_parts_are_kept(tmp_path, texts):
    good = (tmp_path / "5.jsonl").read_text()
    (tmp_path / "5.jsonl").write_text(good + '{"title": 1}\n')
    errors = on_ranks(
        2, lambda rank: run(tmp_path, "out", rank=rank, ranks=2, resume_key="bytes", dedup=True)
    )
    assert all(isinstance(error, DataError) and "5.jsonl, line 31" in str(error) for error in errors)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["p.parts"]

    (tmp_path / "5.jsonl").write_text(good)
    (tmp_path / "out/p.parts/notes.txt").write_text("the user's")
    run(tmp_path, "out", seen := [], resume_key="bytes", dedup=True)
    assert seen == texts[-30:]
    assert decoded(tmp_path / "out/p_text_document") == list(dict.fromkeys(texts))
    assert [path.name for path in (tmp_path / "out/p.parts").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("options", [{"resume_key": "other"}, {}, {"resume_key": "bytes", "eod_id": 0}])
def test_the_parts_of_other_work_are_not_used(tmp_path, texts, options):
    (tmp_path / "9.jsonl").write_text('{"title": 1}\n')
    with pytest.raises(DataError):
        run(tmp_path, "out", resume_key="bytes")
    (tmp_path / "9.jsonl").unlink()
    run(tmp_path, "out", seen := [], **options)
    assert seen == texts


def test_ranks_that_disagree_or_never_come_are_named(tmp_path, texts, monkeypatch):
    errors = on_ranks(2, lambda rank: run(tmp_path, "out", rank=rank, ranks=2, eod_id=rank))
    assert all("different inputs or options" in str(error) for error in errors)
    monkeypatch.setattr("megalith.indexed_data.preprocessing.ranks._SILENT_SECONDS", 0.05)
    for rank in (0, 1):
        with pytest.raises(DataError, match=f"Rank {1 - rank} of 2 has not appeared"):
            run(tmp_path, "out", rank=rank, ranks=2)


def test_the_command_takes_its_rank_from_the_launcher(tmp_path, monkeypatch):
    corpus = FIXTURES / "text" / "corpus.jsonl"
    words = ["preprocess", "--input", corpus, corpus, "--dedup", "--tokenizer-type", "BertWordPieceCase"]
    words += ["--vocab-file", corpus.with_name("wordpiece_vocab.txt"), "--output-prefix"]
    launchers = [
        {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": str(n)} for n in (0, 1)
    ]

    def start(rank):
        command = [sys.executable, "-m", "megalith", *words, tmp_path / "shared" / "p"]
        return subprocess.run(command, env=os.environ | launchers[rank], capture_output=True, text=True)

    first, second = on_ranks(2, start)
    assert (first.returncode, second.returncode, second.stdout) == (0, 0, "")
    assert "(50.0%)" in first.stderr and "Wrote" in first.stdout
    for name, value in launchers[1].items():
        monkeypatch.setenv(name, value)
    megalith(*words, tmp_path / "alone" / "p", "--alone")
    assert contents(tmp_path / "shared") == contents(tmp_path / "alone")


def test_a_job_that_is_killed_while_it_joins_the_parts_leaves_no_draft_behind(tmp_path):
    corpus = FIXTURES / "text" / "corpus.jsonl"
    words = ["preprocess", "--input", corpus, "--tokenizer", corpus.with_name("wordpiece_vocab.txt")]
    words += ["--output-prefix", tmp_path / "p"]
    script = (
        "import os; from megalith.cli.main import main; from megalith.indexed_data import IndexedDatasetWriter;"
        "IndexedDatasetWriter.add_documents = lambda *_: os.kill(os.getpid(), 9); main()"
    )
    assert subprocess.run([sys.executable, "-c", script, *words]).returncode == -9
    assert megalith(*words).exit_code == 0
    assert {path.name.partition(".")[0] for path in tmp_path.iterdir()} == {"p_text_document"}
