"""What users stored with a release still opens, predicts and resumes as it did then."""

import json
import tarfile
from pathlib import Path

import pytest

from megalith.indexed_data import IndexedDataset, verify_dataset
from megalith.tokenize import load_tokenizer
from tests.support import FIXTURES, megalith
from tests.train.runs import Run

FAMILIES = ["bert", "gpt", "moe", "t5", "hdf5", "pairs"]


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The release's own results. Its files are in the current folder."""
    with tarfile.open(FIXTURES / "released" / "3083548.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


def succeed(*arguments):
    result = megalith(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_datasets_know_their_tokenizers(expected):
    for name, level in (("wordpiece", "sentence"), ("bpe", "document"), ("pieces", "sentence")):
        dataset, tokenizer = IndexedDataset(f"data/{name}_text_{level}"), load_tokenizer(name)
        assert dataset.tokenizer_record.fingerprint == tokenizer.fingerprint
        assert verify_dataset(dataset.prefix, vocab_size=tokenizer.vocab_size) == dataset.num_tokens


@pytest.mark.parametrize("name", FAMILIES)
def test_models_predict_and_paused_runs_resume(expected, name):
    then, caches = expected[name], sorted(Path("data/megalith-indices").iterdir())
    limit = [] if "[MASK]" in then["prompt"] else ["--max-new-tokens", 6]
    for place, prediction in then["predictions"].items():
        assert succeed("predict", f"{place}/{name}", "--text", then["prompt"], *limit) == prediction

    # Half go on from the config that the release wrote, and half from the user's own.
    if FAMILIES.index(name) % 2:
        succeed("train", f"runs/{name}/config.yaml", "duration.pause_every=null")
    else:
        succeed("train", f"{name}.yaml")
    run = Run(Path("runs", name))
    for column in ("loss", "val_loss", "test_loss"):
        assert run.column(column) == pytest.approx(then[column], rel=1e-5), column
    assert not list(run.folder.glob("run_*"))
    assert sorted(Path("data/megalith-indices").iterdir()) == caches
