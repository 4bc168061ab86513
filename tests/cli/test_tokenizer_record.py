import json
import shutil
from pathlib import Path

import pytest

from megalith.indexed_data import IndexedDataset
from megalith.tokenize import load_tokenizer
from tests.indexed_data.samples import SENTENCES, VOCAB_FILE, write
from tests.support import FIXTURES, megalith

CASED = ("--tokenizer-type", "BertWordPieceCase", "--vocab-file", VOCAB_FILE)
UNCASED = ("--tokenizer", VOCAB_FILE)


@pytest.fixture
def make(tmp_path):
    def make(name, *options):
        corpus = FIXTURES / "text/corpus.jsonl"
        megalith(
            "preprocess", "--input", corpus, "--output-prefix", tmp_path / name, "--split-sentences", *options
        )
        return tmp_path / f"{name}_text_sentence"

    return make


def test_the_record_is_shown_and_survives_copying(make, tmp_path):
    prefix = make("old/a", *UNCASED, "--append-eod")
    copy = shutil.copytree(prefix.parent, tmp_path / "new", copy_function=shutil.copyfile) / prefix.name
    facts = json.loads(megalith("data", "inspect", copy, "--json").stdout)
    assert facts["tokenizer"] == f"WordPiece with 70 tokens, from {VOCAB_FILE}"
    assert (facts["tokenizer_fingerprint"], facts["append_eod"]) == (
        load_tokenizer(VOCAB_FILE).fingerprint,
        True,
    )


def test_another_tokenizer_of_the_same_size_is_refused(make, tmp_path):
    cased, uncased = make("cased", *CASED), make("uncased", *UNCASED)
    assert megalith("data", "verify", uncased, *UNCASED).exit_code == 0
    for arguments in (
        ("verify", cased, *UNCASED),
        ("to-hdf5", cased, "--output", tmp_path / "out", *UNCASED),
        ("merge", SENTENCES, uncased, cased, "--output-prefix", tmp_path / "out"),
    ):
        result = megalith("data", *arguments)
        assert (result.exit_code, "from BertWordPieceCase" in result.stderr) == (2, True)
    assert not list(tmp_path.glob("out*"))


def test_merging_keeps_what_is_true_of_every_part(make, tmp_path):
    def merged(*prefixes):
        megalith("data", "merge", *prefixes, "--output-prefix", tmp_path / "out")
        return IndexedDataset(tmp_path / "out").tokenizer_record

    plain, ended = make("plain", *UNCASED), make("ended", *UNCASED, "--append-eod")
    assert merged(plain, plain) == IndexedDataset(plain).tokenizer_record
    assert merged(plain, ended).append_eod is None
    assert merged(SENTENCES, plain).fingerprint == IndexedDataset(plain).tokenizer_record.fingerprint
    other = megalith(
        "data", "merge", plain, FIXTURES / "indexed/gpt2_text_document", "--output-prefix", tmp_path / "x"
    )
    assert (other.exit_code, "vocabulary has only 70 tokens" in other.stderr) == (2, True)


def test_a_stale_or_damaged_record_is_ignored_and_a_newer_one_refused(make):
    prefix = make("a", *CASED)
    tokens, record = Path(f"{prefix}.bin"), Path(f"{prefix}.megalith.json")
    tokens.write_bytes(b"\7\0" + tokens.read_bytes()[2:])
    for content, status, message in (
        (record.read_text(), 0, "before the dataset last changed"),
        ('{"version": 1, "tok', 0, "damaged"),
        ('{"version": 2}', 2, "newer Megalith"),
    ):
        record.write_text(content)
        result = megalith("data", "verify", prefix, *UNCASED)
        assert (result.exit_code, message in result.stderr) == (status, True)
    write(prefix, [[[1]]])
    assert not record.exists()
