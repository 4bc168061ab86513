"""What release c52f3ea made from a folder whose class overrode its tokenizer.json keeps that release's ids."""

import json
import tarfile
from pathlib import Path

import pytest

from megalith.indexed_data import IndexedDataset
from megalith.tokenize import load_tokenizer
from tests.support import FIXTURES, megalith
from tests.train.runs import Run


def test_its_dataset_opens_and_its_run_resumes(tmp_path, monkeypatch):
    with tarfile.open(FIXTURES / "released/c52f3ea-folders.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    expected = json.loads(Path("expected.json").read_text())
    recorded, tokenizer = IndexedDataset("data/cased_text_sentence").tokenizer_record, load_tokenizer("cased")
    assert tokenizer.encode("The") != tokenizer.encode("the")
    assert tokenizer.as_recorded(recorded.fingerprint).encode("The") == tokenizer.encode("the")

    predicted = megalith("predict", "runs/cased", "--tokenizer", "cased", "--text", expected["prompt"])
    assert predicted.stdout == expected["predictions"]["runs"]
    for folder in ("runs/cased", "runs/new"):  # One resumes, and one starts on the stored data.
        result = megalith("train", "cased.yaml", f"run_dir={folder}")
        assert result.exit_code == 0, result.stderr
        assert Run(Path(folder)).column("loss") == pytest.approx(expected["loss"], rel=1e-5)
