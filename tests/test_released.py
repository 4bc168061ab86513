"""What users stored with a release still opens, predicts and resumes as it did then."""

import json
import tarfile
from pathlib import Path

import pytest
import torch

from megalith.indexed_data import IndexedDataset, verify_dataset
from megalith.tokenize import load_tokenizer
from megalith.train import load_settings
from megalith.train.checkpoint.checkpoints import list_checkpoints
from megalith.train.checkpoint.pretrained import Pretrained
from tests.support import FIXTURES, megalith
from tests.train.runs import Run

FAMILIES = ["bert", "gpt", "moe", "t5", "hdf5", "pairs"]


@pytest.fixture
def expected(tmp_path, monkeypatch, request):
    """The release's own results. Its files are in the current folder."""
    with tarfile.open(FIXTURES / "released" / f"{getattr(request, 'param', '3083548')}.tar.xz") as archive:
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
    assert not [*run.folder.glob("run_*"), *run.folder.glob("config.resolved.yaml")]
    # No sample index is built again. That release did not look for leaks.
    assert sorted(set(Path("data/megalith-indices").iterdir()) - set(Path().glob("data/*/leaks-*"))) == caches


@pytest.mark.parametrize("expected", ["3083548-folders"], indirect=True)
@pytest.mark.parametrize("name", ["added", "accented"])
def test_what_was_made_from_a_folder_that_is_read_otherwise_now(expected, name):
    data = f"data/{name}_text_sentence"
    assert IndexedDataset(data).tokenizer_record.fingerprint != load_tokenizer(name).fingerprint
    succeed("data", "verify", data, "--tokenizer", name)
    succeed("data", "to-hdf5", data, "--tokenizer", name, "--output", "new", "--seq-length", 24)
    prediction = succeed("predict", f"runs/{name}", "--tokenizer", name, "--text", expected[name]["prompt"])
    assert prediction == expected[name]["predictions"]["runs"]
    for folder in (f"runs/{name}", "runs/new"):  # One resumes, and one starts on the stored data.
        succeed("train", f"{name}.yaml", f"run_dir={folder}")
        assert Run(Path(folder)).column("loss") == pytest.approx(expected[name]["loss"], rel=1e-5)
    model = ["model.family=bert", "model.num_layers=1", "model.hidden_size=8", "model.num_heads=2"]
    rest = ["data.path=shards", "batch.micro_size=2", "duration.steps=1", "optimizer.lr=0.1"]
    succeed("check", *model, *rest, f"tokenizer.source={name}")


def test_a_run_folder_stands_for_the_weights_that_it_should(expected):
    places = {"finished": "model", "best": "model", "unsaved": "model", "extended": "checkpoints/step=4"}
    for name, place in places.items():
        assert Pretrained(f"runs/{name}").location == f"runs/{name}/{place}"
    weights = Run(Path("runs/finished")).weights
    succeed("train", "gpt.yaml", "run_dir=runs/finished")
    torch.testing.assert_close(Run(Path("runs/finished")).weights, weights)
    assert (
        "has reached step 4"
        in megalith("train", "gpt.yaml", "run_dir=runs/unsaved", "duration.steps=2").stderr
    )
    assert not [*Path("runs").glob("*/run_*"), *Path("runs").glob("*/config.resolved.yaml")]


def test_the_defaults_in_a_stored_config_are_no_choices(expected):
    config = load_settings("runs/pairs/config.yaml").config
    assert (config.checkpoint.mode, config.data.validation.cut, config.data.validation.max_source_length) == (
        "auto",
        None,
        24,
    )
    assert load_settings(["runs/pairs/config.yaml", "checkpoint.mode=min"]).config.checkpoint.mode == "min"


def test_a_checkpoint_is_upgraded_as_it_is_read(expected):
    (checkpoint,) = list_checkpoints(Path("runs/gpt"))
    assert checkpoint.config["version"] == load_settings("gpt.yaml").config.version
    assert (checkpoint.config["optimizer"]["kind"], checkpoint.config["callbacks"]) == ("adamw", [])
    assert [(blend.start, blend.request) for blend in checkpoint.progress.blends] == [(0, 8)]


def test_a_run_that_misread_its_data_goes_on_with_all_of_it(expected):
    assert "would score" in megalith("train", "gpt.yaml", "data.split=50,25,25", "data.restart=true").stderr
    # A split of whole documents would give validation some of the sentences that were trained on.
    assert "would score" in megalith("train", "gpt-on-sentences.yaml").stderr
    result = megalith("train", "gpt-on-sentences.yaml", "validation.batches=0")
    assert "drew other samples" in result.stderr
    assert Run(Path("runs/gpt-on-sentences")).column("loss")[:2] == expected["gpt-on-sentences"]["loss"][:2]


def test_a_finished_run_stays_finished_though_its_epochs_are_longer_now(expected):
    run = Run(Path("runs/t5-on-documents"))
    steps, weights = run.steps_with("loss"), run.weights
    succeed("train", run.folder / "config.yaml")
    assert run.steps_with("loss") == steps
    torch.testing.assert_close(run.weights, weights)


def test_flags_keep_the_model_that_the_release_made_of_them(expected):
    flags = (
        "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --max-position-embeddings 32 --seq-length 24 "
        "--micro-batch-size 2 --train-iters 4 --lr 0.01 --num-experts 2 --data-path data/bpe_text_document"
    ).split()
    resumed, new = (
        load_settings([*flags, "--load", run, "--save", run]).config for run in ("runs/moe", "runs/new")
    )
    assert (resumed.model.moe.top_k, new.model.moe.top_k, resumed.model.moe.balance_weight) == (1, 2, 0)
    # That still holds once this release has saved a checkpoint of the run.
    succeed("train", "moe.yaml", "duration.pause_every=3")
    assert list_checkpoints(Path("runs/moe"))[-1].progress.step == 3
    assert load_settings([*flags, "--load", "runs/moe", "--save", "runs/moe"]).config.model.moe.top_k == 1


@pytest.mark.parametrize("expected", ["c52f3ea"], indirect=True)
@pytest.mark.parametrize("name", ["muon", "classes", "number", "tags", "spans", "chat", "packed", "pairs"])
def test_tuned_models_score_as_they_did_and_their_runs_resume(expected, name):
    then = expected[name]
    for place in then.keys() & {"runs", "exports"}:
        scores = json.loads(succeed("test", f"{place}/{name}", "--input", f"{name}.jsonl", "--json"))
        assert scores == pytest.approx(then[place], rel=1e-4)
    succeed(
        "train",
        *([f"{name}.yaml"] if len(name) % 2 else [f"runs/{name}/config.yaml", "duration.pause_every=null"]),
    )
    run = Run(Path("runs", name))
    for column in ("loss", "val_loss"):
        assert run.column(column) == pytest.approx(then[column], rel=1e-4), column
    # Otherwise the earlier checkpoint would no longer compete for the best.
    assert len({checkpoint.validation for checkpoint in list_checkpoints(run.folder)}) == 1
    assert not [*run.folder.glob("run_*"), *run.folder.glob("config.resolved.yaml")]


@pytest.mark.parametrize("expected", ["c52f3ea"], indirect=True)
def test_an_adapter_opens_and_is_exported_again(expected):
    succeed("convert", "runs/adapted", "again", "--to", "peft")
    for adapter in ("adapter", "again"):
        record = Path(adapter, "adapter_config.json")  # The base has moved with the archive.
        record.write_text(json.dumps(json.loads(record.read_text()) | {"base_model_name_or_path": "base"}))
        scores = json.loads(succeed("test", adapter, "--input", "chat.jsonl", "--json"))
        assert scores == pytest.approx(expected["adapter"], rel=1e-4)


@pytest.mark.parametrize("expected", ["c52f3ea"], indirect=True)
def test_a_sweep_takes_another_member(expected):
    table = succeed(
        "train", "classes.yaml", "run_dir=runs/sweep", "--multirun", "optimizer.lr=0.1,0.01,0.001"
    )
    assert table.split()[-1] == expected["sweep"]["best"]
    for member, then in expected["sweep"]["members"].items():
        assert Run(Path("runs/sweep", member)).column("loss") == pytest.approx(then["loss"], rel=1e-4)
