"""New runs on what release c52f3ea made: ids of a tokenizer that it read otherwise, and sweeps with its defaults."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest

from megalith.indexed_data import IndexedDataset
from megalith.tokenize import load_tokenizer
from megalith.train import TrainError, check, load_settings, sweep, train
from tests.support import FIXTURES, megalith
from tests.train.runs import Run, before_step

FIRST_TEXT = "In  0 the tide rose."


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(FIXTURES / "released/c52f3ea-digits.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def succeed(command):
    result = megalith(*command.split())
    assert result.exit_code == 0, result.stderr


def refusal(command):
    result = megalith(*command.split())
    assert result.exit_code == 2, result.stderr
    return result.stderr


def first_ids(name):
    return IndexedDataset(f"{name}_text_document")[0][:-1].tolist()


def test_an_export_gives_the_ids_that_it_was_trained_on_or_the_run_is_refused():
    succeed("preprocess --input corpus.jsonl --tokenizer base --append-eod --output-prefix new --workers 1")
    records = [IndexedDataset(f"{name}_text_document").tokenizer_record for name in ("old", "new")]
    assert records[0].fingerprint == records[1].fingerprint
    assert first_ids("old") != first_ids("new") == first_ids("by_file")
    for name, folder in (("old", "old"), ("new", "new"), ("by_file", "by_file"), ("old", "paused")):
        train(["run.yaml", f"data.prefixes={name}_text_document", f"run_dir={folder}"])
        assert load_tokenizer(f"{folder}/model").encode(FIRST_TEXT) == first_ids(name), folder
    for name in ("old", "new"):  # The folder that is named is read as the model learnt it.
        succeed(f"convert {name} {name}-hf --to hf --tokenizer base")
        assert load_tokenizer(f"{name}-hf").encode(FIRST_TEXT) == first_ids(name)
        succeed(f"data verify {name}_text_document --tokenizer base")

    succeed("data merge new_text_document old_text_document --output-prefix merged")
    other_rules, other_ids = "splits some texts otherwise", "tokenizer does not give for their text"
    for settings, message in {
        "init_from=saved/optimizer.lr=0.1 data.prefixes=new_text_document": other_rules,
        "data.prefixes=[new_text_document,old_text_document]": other_rules,
        "data.prefixes=[old_text_document,new_text_document] run_dir=paused duration.steps=4": other_rules,
        "init_from=new-hf": other_ids,
        "data.prefixes=merged": other_ids,
    }.items():
        assert message in refusal(f"check run.yaml {settings}"), settings
    check(["run.yaml", "init_from=new-hf", "data.trust_tokenizer=true"])
    assert other_rules in refusal("data verify new_text_document --tokenizer old/model")
    succeed("preprocess --input corpus.jsonl --tokenizer old/model --output-prefix again --workers 1")
    assert other_rules in refusal(
        "data merge old_text_document new_text_document again_text_document --output-prefix x"
    )


@pytest.mark.parametrize(
    ("folder", "settings"),
    [
        ("saved", "run.yaml"),
        ("unsaved", "run.yaml checkpoint.enabled=false"),
        ("chats", "chat.yaml"),
        ("unsaved_chats", "chat.yaml checkpoint.enabled=false"),
    ],
)
def test_a_sweeps_new_member_is_trained_as_the_others_were(folder, settings):
    command = [*settings.split(), f"run_dir={folder}"]
    sweep([*command, "optimizer.lr=choice(0.001)"])
    with before_step(1, pytest.fail):
        result = sweep([*command, "optimizer.lr=0.1,0.001"])
    assert [outcome.status for outcome in result.outcomes.values()] == ["finished"] * 2
    old, new = (Run(Path(folder, f"optimizer.lr={lr}")) for lr in ("0.1", "0.001"))
    assert new.column("lr") == pytest.approx([lr / 100 for lr in old.column("lr")])
    config = load_settings(new.folder / "config.yaml").config
    if config.lora:
        assert (config.lora.embeddings, config.data.validation.max_new_tokens) == (False, 128)
    else:
        assert not config.batch.shared


def test_members_that_differ_already_are_not_ranked_together():
    sweep(["run.yaml", "run_dir=elsewhere", "optimizer.lr=choice(0.001)"])
    shutil.move("elsewhere/optimizer.lr=0.001", "saved")
    record = json.loads(Path("saved/sweep.json").read_text())
    with pytest.raises(TrainError, match=r"differ in schedule.kind, .* optimizer.lr=0.001 has cosine"):
        sweep(["run.yaml", "run_dir=saved", "optimizer.lr=0.1,0.001"])
    assert json.loads(Path("saved/sweep.json").read_text()) == record
