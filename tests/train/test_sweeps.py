"""`megalith train --multirun`."""

import json
import os
import signal
from unittest.mock import patch

import pytest

from megalith.train import TrainError, report, sweep
from megalith.train.engine import rank
from megalith.train.tools.sweeps.combinations import combinations
from tests.support import megalith
from tests.train.runs import Run, assert_same_run, before_step, contents


@pytest.mark.parametrize(
    ("word", "values"),
    [
        ("optimizer.lr=1e-3,3e-3,1e-3", ["1e-3", "3e-3"]),
        ("+megalith.optimizer.kind=choice(adamw, muon)", ["adamw", "muon"]),
        ("data.weights=[1,2],[2,1]", ["[1,2]", "[2,1]"]),
        ("model.num_layers=range(2,7,2)", ["2", "4", "6"]),
        ("""data.split="98,2,0",'90,10,0'""", ['"98,2,0"', "'90,10,0'"]),
        ("data.split=98,2,0", None),
        ("model.data.splits_string=98,2,0", None),
        ("megalith.data.split=98,2,0", None),
        ("data.prefixes=[a,b]", None),
        ("log.wandb_name='a,b'", None),
        ("batch.global_size=${multiply:2,4}", None),
        ("callbacks=[{kind: 'a:B', size: 2}]", None),
        ("--split=98,2,0", None),
    ],
)
def test_what_is_swept(word, values):
    members = combinations(["run.yaml", word, "seed=1,2"])
    expected = [f"{word.partition('=')[0]}={value}" for value in values] if values else [word]
    assert [member.words for member in members] == [
        ["run.yaml", w, f"seed={s}"] for w in expected for s in "12"
    ]
    assert len({member.name for member in members}) == len(members)


def test_a_path_is_never_cut_and_never_leaves_the_folder(tmp_path):
    (tmp_path / "a=1,b=2").mkdir()
    members = combinations([f"init_from={tmp_path}/a=1,b=2", "tokenizer.source=../x/y,../x_y"])
    assert len({member.name for member in members if "/" not in member.name}) == 2


def test_members_are_ordinary_runs_and_one_may_diverge(configs, baseline, tmp_path):
    command = ("train", configs["gpt"], "--multirun", f"run_dir={tmp_path}", "data.split=80,10,10")
    result = megalith(*command, "optimizer.lr=1e30,1e-4,0.01", f"log.file={tmp_path}/log.txt")
    assert result.exit_code == 0, result.stderr
    heading, *rows, best = result.stdout.splitlines()
    assert heading.split()[:5] == ["optimizer.lr", "status", "step", "loss", "val_loss"]
    assert [row.split()[:2] for row in rows] == [
        ["0.01", "finished"],
        ["1e-4", "finished"],
        ["1e30", "diverged"],
    ]
    assert best == f"The best val_loss: {tmp_path}/optimizer.lr=0.01"
    assert_same_run(Run(tmp_path / "optimizer.lr=0.01"), baseline("gpt"))
    assert len(list(tmp_path.glob("log-*.txt"))) == 3

    diverged = contents(tmp_path / "optimizer.lr=1e30")
    with before_step(1, pytest.fail):
        again = megalith(*command, "optimizer.lr=1e30,1e-4,0.01", f"log.file={tmp_path}/log.txt")
    assert again.stdout == result.stdout
    assert contents(tmp_path / "optimizer.lr=1e30") == diverged
    assert all(f"optimizer.lr={lr}" in report(tmp_path) for lr in ("1e30", "1e-4", "0.01"))


def test_a_sweep_resumes_where_a_signal_stopped_it(configs, baseline, tmp_path):
    command = ("train", "-m", configs["gpt"], f"run_dir={tmp_path}", "seed=1,1234,3")
    with before_step(6, lambda: os.kill(os.getpid(), signal.SIGTERM)):
        stopped = megalith(*command)
    assert stopped.exit_code == 128 + signal.SIGTERM
    assert [row.split()[1] for row in stopped.stdout.splitlines()[1:4]] == ["finished", "paused", "waiting"]
    with before_step(6, pytest.fail):  # Only five are left.
        assert megalith(*command).stdout.count("finished") == 3
    assert_same_run(Run(tmp_path / "seed=1234"), baseline("gpt"))


def test_the_time_limit_is_the_whole_sweeps(configs, tmp_path):
    result = sweep([configs["gpt"], f"run_dir={tmp_path}", "seed=1,2", "duration.pause_after_minutes=1e-9"])
    assert result.outcomes["seed=2"].status == "waiting"


def test_a_score_ranks_the_members_the_way_it_goes(configs, tmp_path):
    scored = ("checkpoint.monitor=validation_exact_string_match", "optimizer.lr=0,0.01")
    result = sweep([configs["pairs"], f"run_dir={tmp_path}", *scored])
    assert result.higher_is_better
    assert json.loads((tmp_path / "sweep.json").read_text())["format_version"] == 2


def test_a_member_counts_with_the_model_that_it_exports(configs, tmp_path):
    settings = (
        "validation.every=1",
        "optimizer.lr=1",
        "duration.patience=2",
        "checkpoint.export_best=null,false",
    )
    result = sweep([configs["gpt"], f"run_dir={tmp_path}", *settings])
    best, last = result.outcomes.values()
    losses = Run(result.best).column("val_loss")
    assert result.best.name == "checkpoint.export_best=null"
    assert best.results["val_loss"] == min(losses) < losses[-1] == last.results["val_loss"]
    assert best.results["step"] == losses.index(min(losses)) + 1 < last.results["step"]


def test_a_refused_rerun_leaves_the_record_as_it_was(configs, tmp_path):
    command = [configs["gpt"], f"run_dir={tmp_path}", "duration.steps=1", "seed=choice(1)"]
    sweep(command)
    record = (tmp_path / "sweep.json").read_text()
    with pytest.raises(TrainError, match="nothing would be trained"):
        sweep([*command, "optimizer.lr=0.5"])
    assert (tmp_path / "sweep.json").read_text() == record and '"finished"' in record


def test_two_sweeps_share_a_folder(configs, tmp_path):
    def start(seeds):
        tiny = ("duration.steps=1", "model.num_layers=1", "validation.batches=0", "validation.test_batches=0")
        return sweep([configs["gpt"], f"run_dir={tmp_path}", *tiny, f"seed=choice({seeds})"])

    def recorded():
        members = json.loads((tmp_path / "sweep.json").read_text())["members"]
        return {name: outcome["status"] for name, outcome in members.items()}

    with before_step(1, lambda: start(2)):
        start(1)
    assert recorded() == {"seed=1": "finished", "seed=2": "finished"}

    # The other sweep trains a member after this one has found its folder empty.
    engine = rank.Engine

    def overtaken(*arguments):
        with patch.object(rank, "Engine", engine):
            start(3)
        return engine(*arguments)

    with patch.object(rank, "Engine", overtaken), pytest.raises(TrainError, match="another run has trained"):
        start(3)
    assert recorded()["seed=3"] == "finished" and not (tmp_path / "seed=3/run_0").exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("data.split=98,2,0", "nothing to sweep"),
        ("optimizer.lr=0.1,", "an empty value"),
        ("optimizer.lr=0.1,fast", "with optimizer.lr=fast, optimizer.lr cannot be 'fast'"),
        ("seed=range(99999999999)", "the limit is"),
        ("seed=1,2 hardware.nodes=2", "on one machine"),
        ("seed=1,2 data.prefixes=nowhere", "nowhere"),
        ("seed=1,2 run_dir=/dev/null/sweep", "/dev/null is not a folder"),
    ],
)
def test_mistakes_are_named_before_any_member_trains(configs, tmp_path, words, message):
    with pytest.raises(TrainError, match=message):
        sweep([configs["gpt"], f"run_dir={tmp_path}/sweep", *words.split()])
    assert not (tmp_path / "sweep").exists()
