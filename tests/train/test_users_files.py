"""No command destroys what a user made."""

import io
import re
import shutil
import sys
import tarfile
from pathlib import Path

import pytest
import torch

from megalith.train import check, load_settings, report
from tests.support import FIXTURES, megalith
from tests.train.runs import contents


def test_training_again_keeps_a_users_files_in_the_run_folder(copy_of, run):
    first = copy_of("gpt")
    weights, folder = first.weights, first.folder
    theirs = [
        "model/README.md",
        "model/onnx/model.onnx",
        "checkpoints/step=4/notes",
        "checkpoints/step=6/notes",
    ]
    for name in (*theirs, "model/prompts.json"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(name)
    (folder / "model/model.safetensors").chmod(0o600)
    run("gpt", "duration.steps=5", "checkpoint.keep=0", name="run")
    shutil.copytree(folder / "checkpoints/step=5", folder / "checkpoints/my-copy")
    run("gpt", "duration.steps=6", "checkpoint.keep=0", name="run")

    assert [(folder / name).read_text() for name in theirs[:3]] == theirs[:3]
    assert (folder / "run_0/model/prompts.json").read_text() == "model/prompts.json"
    assert (folder / "run_1" / theirs[3]).read_text() == theirs[3]
    assert first.checkpoints == ["my-copy", "step=4", "step=6"]
    assert (folder / "model/model.safetensors").stat().st_mode & 0o777 == 0o600
    assert not torch.equal(first.weights["embedding.weight"], weights["embedding.weight"])


def test_a_config_that_a_user_wrote_or_edited_stays(copy_of, configs, tmp_path):
    written = copy_of("gpt").folder / "config.yaml"
    written.write_text(written.read_text().replace("steps: 4", "steps: 5"))
    (tmp_path / "new").mkdir()
    for path in (written, shutil.copy(configs["gpt"], tmp_path / "new/config.yaml")):
        text = path.read_text()
        for overrides in (["duration.steps=5"], ["duration.steps=6", "optimizer.lr=0.0123"]):
            assert megalith("train", path, f"run_dir={path.parent}", *overrides).exit_code == 0
        assert path.read_text() == text
        assert load_settings(path.with_name("config.resolved.yaml")).config.duration.steps == 6
        assert not list(path.parent.glob("run_*"))
    assert "0.0123" in report(str(written.parent))


def test_an_output_replaces_only_an_earlier_output(copy_of, tmp_path, monkeypatch):
    folder = copy_of("gpt").folder
    monkeypatch.chdir(tmp_path)
    for name in ("in.txt", "run/notes.txt", "run/model/card.md"):
        (tmp_path / name).write_text("the\n")
    (tmp_path / "link").symlink_to("run/metrics.jsonl")
    (tmp_path / "twin").hardlink_to("in.txt")
    predict, page = ("predict", "run", "--input", "in.txt", "--max-new-tokens", 1), ("report", "run")
    shared = ["run/notes.txt", "run/config.yaml", "run/model/config.json", "run/model/card.md", "link"]
    before = contents(tmp_path)
    for command, names in ((predict, ["in.txt", "twin", *shared]), (page, shared)):
        for name in names:
            result = megalith(*command, "--output", name)
            assert (result.exit_code, f"--output is {name}" in result.stderr) == (2, True)
    assert contents(tmp_path) == before

    for command, output in ((predict, folder / "out.jsonl"), (page, folder / "out.html")):
        assert megalith(*command, "--output", output).exit_code == 0
        output.chmod(0o640)
        assert megalith(*command, "--output", output).exit_code == 0
        assert output.stat().st_mode & 0o777 == 0o640
    assert megalith(*predict, "--output", "/dev/null").exit_code == 0


def test_a_runs_own_outputs_spare_its_inputs_and_other_models(baseline, refusal, corpus, tmp_path):
    ours, nemos = tmp_path / "ours.nemo", tmp_path / "nemos.nemo"
    megalith("convert", baseline("gpt").folder, ours)
    with tarfile.open(nemos, "w") as archive:
        member = tarfile.TarInfo("model_config.yaml")
        member.mtime = 1
        archive.addfile(member, io.BytesIO())
    assert "also an input" in refusal("gpt", f"init_from={ours}", f"checkpoint.nemo_path={ours}")
    assert "did not write" in refusal("gpt", f"checkpoint.nemo_path={nemos}")
    assert "also an input" in refusal("pairs", f"log.file={corpus}/dev.tgt")
    shutil.copytree(baseline("gpt").folder / "model", tmp_path / "run/model")
    assert "where the run keeps its own files" in refusal("gpt", f"init_from={tmp_path}/run/model")


@pytest.mark.parametrize(
    ("kind", "setting", "obstacle"),
    [
        ("gpt", "run_dir=file/run", "file is not a folder"),
        ("gpt", "run_dir=new/LONG/run", "name too long"),
        ("gpt", "run_dir=LONG", "name too long"),
        ("gpt", "run_dir=dangling", "dangling is not a folder"),
        ("gpt", "log.file=.", "that is a folder"),
        ("gpt", "log.file=/proc/megalith.log", "/proc takes no new file"),
        ("gpt", "log.file=run/metrics.jsonl", "a place of its own"),
        ("gpt", "log.file=run/model", "a place of its own"),
        ("gpt", "log.tensorboard_dir=file log.tensorboard=true", "file is not a folder"),
        ("gpt", "checkpoint.nemo_path=LONG.nemo", "name too long"),
        ("gpt", "checkpoint.nemo_name=LONG checkpoint.save_nemo=at_end", "name too long"),
        ("gpt", "checkpoint.name=LONG", "name too long"),
        ("gpt", "data.cache_dir=file/indices", "cannot be kept here|file is not a folder"),
        ("pairs", "data.validation.predictions_prefix=file/p", "file is not a folder"),
        ("pairs", f"data.validation.predictions_prefix={'p' * 230}", "name too long"),
    ],
)
def test_an_output_that_cannot_be_written_is_refused_first(
    configs, tmp_path, monkeypatch, kind, setting, obstacle
):
    if "/proc" in setting and sys.platform != "linux":
        pytest.skip("there is no /proc")
    monkeypatch.chdir(tmp_path)
    Path("file").touch()
    Path("dangling").symlink_to("nowhere")
    for command in ("check", "train"):
        result = megalith(command, configs[kind], "run_dir=run", *setting.replace("LONG", "x" * 300).split())
        assert result.exit_code == 2 and setting.partition("=")[0] in result.stderr
        assert re.search(obstacle, result.stderr)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dangling", "file"]


@pytest.mark.parametrize("name", ["model", "profile", "tensorboard"])
def test_a_file_in_the_place_of_a_runs_folder_stops_only_a_resume(copy_of, refusal, configs, name):
    folder = copy_of("gpt", "duration.pause_every=2").folder
    (folder / name).touch()
    logs = ("log.tensorboard=true", "log.profile_steps=[3,3]")
    assert f"{name} is not a folder" in refusal("gpt", *logs)
    check([configs["gpt"], f"run_dir={folder}", *logs, "checkpoint.resume=never"])  # That moves it away.


@pytest.mark.parametrize("place", ["run/model", "run/checkpoints/step=4", "downloaded"])
def test_training_a_tokenizer_spares_a_models_vocabulary(copy_of, tmp_path, place):
    folder = copy_of("gpt").folder
    (tmp_path / "downloaded").mkdir()
    shutil.copy(folder / "model/vocab.txt", tmp_path / "downloaded")
    before = contents(tmp_path)
    options = (
        "--input",
        FIXTURES / "text/corpus.jsonl",
        "--tokenizer-type",
        "BertWordPieceCase",
        "--vocab-size",
        99,
    )
    assert megalith("tokenizer", "train", *options, "--output", tmp_path / place).exit_code == 2
    assert contents(tmp_path) == before
    assert [
        megalith("tokenizer", "train", *options, "--output", tmp_path / "new").exit_code for _ in "12"
    ] == [0, 0]
