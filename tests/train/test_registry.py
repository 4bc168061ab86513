"""A task is a folder and one line of the registry, through which every command finds it."""

import json
import subprocess
import sys

import numpy as np
import pytest

from megalith.train import TrainError, evaluate
from megalith.train.config.data import DATA_CLASSES
from megalith.train.config.registry import job_classes, task_class
from megalith.train.interfaces.predict_job import PredictJob
from megalith.train.interfaces.task import Task
from tests.support import ROOT
from tests.train.labelled import TINY, WORDS

# The registry is read when the settings are first imported, so the toy task needs a process of its own.
WITH_THE_TOY_TASK = """
import json, sys
from click.testing import CliRunner
from megalith.cli import main
from megalith.train.config.registry import TASKS

TASKS["word_count"] = "tests.train.word_count"

results = {}
for name, words in json.load(sys.stdin).items():
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    imported = [module for module in ("pydantic", "torch", "megalith.parallel") if module in sys.modules]
    results[name] = {"status": result.exit_code, "out": result.stdout, "err": result.stderr, "imported": imported}
print(json.dumps(results))
"""
LINES = [" ".join(WORDS[: 1 + number % 5]) for number in range(8)]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """What each of these commands gave, in this order, with the toy task in the registry."""
    folder = tmp_path_factory.mktemp("toy")
    lines, more, run = (str(folder / name) for name in ("lines.txt", "more.txt", "run"))
    for file in ("lines.txt", "more.txt"):
        (folder / file).write_text("\n".join(LINES))
    settings = [
        *TINY,
        "data.kind=word_count",
        f"data.lines={lines}",
        f"run_dir={run}",
        "log.tensorboard=false",
    ]
    settings += ["precision.dtype=fp32", "hardware.accelerator=cpu", "checkpoint.enabled=false"]
    commands = {
        "test help": ["test", "--help"],
        "predict help": ["predict", "--help"],
        "explain": ["explain", "data.lines"],
        "options page": ["explain", "--all"],
        "migrate": ["migrate", *settings],
        "wrong family": ["check", *settings, "model.family=gpt"],
        "wrong kind": ["check", *settings, "data.kind=words"],
        "check": ["check", *settings],
        "batch": ["data", "batch", *settings, "data.shuffle=false", "--step", "1"],
        "train": ["train", *settings],
        "test": ["test", run, "--input", lines, "--json"],
        "test more": ["test", run, "--input", lines, "--also", more, more, "--json"],
        "test over an input": ["test", run, "--input", lines, "--also", more, "--predictions", more],
        "test with another's option": ["test", run, "--input", lines, "--window", "8"],
        "predict": ["predict", run, "--input", lines],
        "predict text": ["predict", run, "--text", LINES[0], "--decimals", "0"],
        "predict a column": ["predict", run, "--input", lines, "--column", "text"],
    }
    process = subprocess.run(
        [sys.executable, "-c", WITH_THE_TOY_TASK],
        input=json.dumps(commands),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_its_options_and_settings_are_shown_and_checked_without_torch(toy):
    assert "--also FILE..." in toy["test help"]["out"] and "--decimals" in toy["predict help"]["out"]
    assert toy["predict help"]["imported"] == []
    assert "whose lines' words are counted" in toy["explain"]["out"]
    assert "| `data.lines` | required |" in toy["options page"]["out"]
    assert ", word_count, or module:Class" in toy["options page"]["out"]
    assert "kind: word_count" in toy["migrate"]["out"]
    assert "word_count data trains a bert model, but this one is a gpt" in toy["wrong family"]["err"]
    assert ", word_count or module:Class" in toy["wrong kind"]["err"]
    assert toy["wrong kind"]["imported"] == ["pydantic"]


def test_it_is_checked_and_trained_with_its_own_defaults(toy):
    assert "21 words in all" in toy["check"]["out"] and "4 steps, 16 samples" in toy["check"]["out"]
    assert "a line of 4 word(s)" in toy["batch"]["out"]
    assert json.loads(toy["train"]["out"])["step"] == 4


def test_test_and_predict_choose_it_and_agree_with_its_validation(toy):
    loss = pytest.approx(json.loads(toy["train"]["out"])["val_loss"], rel=1e-4)
    assert json.loads(toy["test"]["out"]) == {"squared_error": loss, "total": 8}
    assert json.loads(toy["test more"]["out"]) == {"squared_error": loss, "total": 24}
    rows = [json.loads(line) for line in toy["predict"]["out"].splitlines()]
    assert [row["input"] for row in rows] == LINES
    assert np.mean([(row["words"] - len(row["input"].split())) ** 2 for row in rows]) == loss
    assert float(toy["predict text"]["out"]) == round(rows[0]["words"]) != rows[0]["words"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("test over an input", "more.txt, which is also an input"),
        ("test with another's option", "--window means nothing to a word counter"),
        ("predict a column", "--column means nothing to a word counter"),
    ],
)
def test_what_it_would_ignore_or_lose_is_refused(toy, command, message):
    assert toy[command]["status"] == 2 and message in toy[command]["err"]


def test_every_name_in_the_built_in_folders_is_a_class_of_the_right_kind():
    for kind, settings in DATA_CLASSES.items():
        assert settings.model_fields["kind"].default == kind and issubclass(task_class(kind), Task)
    assert all(issubclass(job, PredictJob) for job in job_classes("predict"))


def test_python_callers_options_are_checked_before_the_model_is_opened():
    with pytest.raises(TypeError, match=r"'windw'\. Did you mean window\?"):
        evaluate("absent", "absent.txt", windw=8)
    with pytest.raises(TrainError, match="window is 0; give 1 or more"):
        evaluate("absent", "absent.txt", window=0)
    with pytest.raises(TrainError, match="--no-answer-threshold is nan"):
        evaluate("absent", "absent.txt", no_answer_threshold=float("nan"))
