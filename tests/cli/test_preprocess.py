import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers

from megalith.indexed_data import IndexedDataset
from tests.support import FIXTURES, hub, megalith

CORPUS = FIXTURES / "text/corpus.jsonl"
VOCAB = FIXTURES / "text/wordpiece_vocab.txt"
BERT = ("--tokenizer-type", "BertWordPieceLowerCase", "--vocab-file", VOCAB)


def files(prefix):
    return [Path(f"{prefix}.{suffix}").read_bytes() for suffix in ("bin", "idx")]


@pytest.mark.parametrize("workers", [1, 2])
def test_sentences_match_megatrons_bytes(tmp_path, workers):
    for number, line in enumerate(CORPUS.read_text().splitlines()):
        (tmp_path / f"{number:02}.jsonl").write_text(line)
    inputs = (f"--input={tmp_path}/0*.jsonl", *sorted(tmp_path.glob("[12]*.jsonl")))
    options = ("--split-sentences", "--workers", workers, "--dataset-impl", "mmap", "--progress-interval", 0)
    result = megalith("preprocess", *inputs, "--output-prefix", tmp_path / "p", *BERT, *options)
    assert f"Wrote {tmp_path}/p_text_sentence.bin and .idx: 24 documents" in result.stdout
    assert "(100%)" in result.stderr
    assert files(tmp_path / "p_text_sentence") == files(FIXTURES / "indexed/wordpiece_text_sentence")


@pytest.mark.parametrize(
    "options", [["GPT2BPETokenizer"], ["openai-community/gpt2", "--tokenizer-library", "huggingface"]]
)
def test_documents_match_megatrons_bytes(tmp_path, options):
    hub("openai-community/gpt2")
    prefix = tmp_path / "p"
    megalith(
        "preprocess",
        "--input",
        CORPUS,
        "--output-prefix",
        prefix,
        "--append-eod",
        "--tokenizer-type",
        *options,
    )
    assert files(f"{prefix}_text_document") == files(FIXTURES / "indexed/gpt2_text_document")


@pytest.fixture
def characters(tmp_path):
    """A tokenizer whose ids are ASCII codes, with one special token, <x>, and no EOD."""
    engine = tokenizers.Tokenizer(tokenizers.models.BPE({chr(i): i for i in range(128)}, []))
    engine.add_special_tokens(["<x>"])
    engine.save(str(tmp_path / "tokenizer.json"))
    return ("--tokenizer", tmp_path / "tokenizer.json", "--output-prefix", tmp_path / "p")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--input-format", "paragraphs"], ["A bzw. Sie.\nDa <x>."]),
        (["--allow-special"], ["A bzw. Sie.", "Da \x80."]),
        (["--split-sentences"], ["A bzw.", " Sie.", "Da <x>."]),
        (["--split-sentences", "--input-format", "files"], ["A bzw.", " Sie.", "\nDa <x>."]),
        (
            ["--split-sentences", "--input-format", "files", "--keep-newlines"],
            ["A bzw.", " Sie.\n", "Da <x>."],
        ),
        (["--split-sentences", "--lang", "german"], ["A bzw. Sie.", "Da <x>."]),
    ],
)
def test_options_shape_the_sequences(tmp_path, characters, options, expected):
    (tmp_path / "in.txt").write_text("A bzw. Sie.\nDa <x>.\n")
    megalith("preprocess", "--input", tmp_path / "in.txt", *characters, *options)
    dataset = IndexedDataset(next(tmp_path.glob("*.idx")).with_suffix(""))
    assert ["".join(map(chr, dataset[i])) for i in range(len(dataset))] == expected


@pytest.mark.parametrize(
    ("options", "expected"), [([], ["A.", "B.\n", "C."]), (["--split-sentences"], ["A.", " B.\n", "C."])]
)
def test_a_list_is_stored_as_it_is_unless_it_is_said_to_hold_sentences(
    tmp_path, characters, options, expected
):
    (tmp_path / "in.jsonl").write_text(json.dumps({"text": ["A.", "", "B.\n", "C."]}))
    megalith("preprocess", "--input", tmp_path / "in.jsonl", *characters, *options)
    dataset = IndexedDataset(next(tmp_path.glob("*.idx")).with_suffix(""))
    assert ["".join(map(chr, dataset[i])) for i in range(len(dataset))] == expected


def test_several_keys_follow_one_flag(tmp_path, characters):
    (tmp_path / "in").write_text(json.dumps({"a": "A", "b": "B"}))
    megalith("preprocess", "--json-keys", "a", "b", "--input", tmp_path / "in", *characters)
    assert [IndexedDataset(tmp_path / f"p_{key}_document")[0].tolist() for key in "ab"] == [[65], [66]]


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--log-interval", 100], 0, "--log-interval has no effect"),
        (["--keep-newlines"], 0, "no effect without --split-sentences"),
        (["--apply-ftfy"], 2, "--apply-ftfy is not supported"),
        (["--dataset-impl", "lazy"], 0, "mmap"),
        (["--json-key", "text", "--partit", "2"], 0, "--partitions has no effect"),
        (["--append-eod"], 2, "no end-of-document token"),
        (["--json-keys", "body"], 2, "corpus.jsonl, line 1: there is no key 'body'"),
    ],
)
def test_every_flag_is_answered(tmp_path, characters, options, status, message):
    result = megalith("preprocess", "--input", CORPUS, *characters, *options)
    assert (result.exit_code, bool(list(tmp_path.glob("*.idx")))) == (status, status == 0)
    assert message in result.stderr


def start(tmp_path, *options, **settings):
    command = [
        sys.executable,
        "-m",
        "megalith",
        "preprocess",
        "--output-prefix",
        tmp_path / "p",
        *BERT,
        *options,
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True, **settings)


def test_ctrl_c_ends_the_workers_and_leaves_nothing(tmp_path):
    def as_in_a_terminal():
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "preexec_fn": as_in_a_terminal}
    with start(tmp_path, "--input", "/dev/stdin", "--workers", "2", **pipes) as process:
        process.stdin.write(CORPUS.read_bytes() * 150)  # Returns once the workers have taken some of it.
        process.stdin.flush()
        os.killpg(process.pid, signal.SIGINT)
        _, errors = process.communicate(timeout=60)  # Workers share these pipes, so they have ended too.
    assert (process.returncode, errors.split()) == (1, [b"Aborted!"])
    assert not list(tmp_path.iterdir())


def test_a_terminal_gets_a_bar_and_torch_is_not_imported(tmp_path):
    ours, theirs = pty.openpty()
    environment = {**os.environ, "TERM": "xterm", "PYTHONPROFILEIMPORTTIME": "1"}
    with start(tmp_path, "--input", CORPUS, stderr=theirs, env=environment) as process:
        os.close(theirs)
        shown = b""
        with contextlib.suppress(OSError):  # How Linux ends a terminal's output.
            while data := os.read(ours, 65536):
                shown += data
    os.close(ours)
    assert process.returncode == 0
    assert "━".encode() in shown
    assert b" tokenizers\r" in shown
    assert b" torch\r" not in shown


def test_a_corpus_full_of_special_tokens_stops_until_the_user_says_what_they_are(tmp_path):
    def masks(marked, *flags):
        (tmp_path / "c.txt").write_text("the [MASK] the\n" * marked + "the the the the\n" * 1000)
        result = megalith(
            "preprocess", "--input", tmp_path / "c.txt", *BERT, "--output-prefix", tmp_path / "c", *flags
        )
        if result.exit_code:
            return result.stderr
        dataset = IndexedDataset(tmp_path / "c_text_document")
        return (dataset.read(0, dataset.num_tokens) == VOCAB.read_text().split().index("[MASK]")).sum()

    assert "[MASK] in 100 of 1,100 texts. Add --allow-special" in masks(100)
    assert [path.name for path in tmp_path.iterdir()] == ["c.txt"]
    assert (masks(100, "--allow-special"), masks(100, "--no-allow-special"), masks(12)) == (100, 0, 0)


def test_a_corpus_sends_no_control_codes_to_the_terminal(tmp_path):
    text = "the \x1b]0;title\x07 \x9b2J \x1b[31m"
    (tmp_path / "c.jsonl").write_text(json.dumps({"text": text}))
    corpus, bpe = ("--input", tmp_path / "c.jsonl"), ("--tokenizer", tmp_path / "bpe")
    megalith(
        "tokenizer",
        "train",
        *corpus,
        "--tokenizer-type",
        "GPT2BPETokenizer",
        "--vocab-size",
        260,
        "--output",
        bpe[1],
    )
    megalith("preprocess", *corpus, *bpe, "--output-prefix", tmp_path / "c")
    plain, as_json = (
        megalith("data", "inspect", tmp_path / "c_text_document", *bpe, *f).stdout for f in ([], ["--json"])
    )
    assert (plain + as_json).replace("\n", "").isprintable()
    assert "\\u001b]0;title" in plain and json.loads(as_json)["samples"] == [text]
    ids = megalith("tokenizer", "encode", *bpe, text).stdout
    assert megalith("tokenizer", "decode", *bpe, ids).stdout == f"{text}\n"  # A pipe gets the text itself.


def test_vocab_is_the_file_as_it_was_before_other_flags_began_so(tmp_path):
    vocabulary = ["--tokenizer-type", "BertWordPieceCase", "--vocab", CORPUS.with_name("wordpiece_vocab.txt")]
    assert (
        megalith("preprocess", "--input", CORPUS, "--output-prefix", tmp_path / "o", *vocabulary).exit_code
        == 0
    )
