"""`validation.suites` gives the scores of `megalith test` during a run, on the run's own layout."""

import json

import pytest

from megalith.train import TrainError, evaluate, report
from tests.support import megalith
from tests.train import labelled, retrieval
from tests.train.labelled import write_lines
from tests.train.preferences import answer, settings, tune, user, write_base
from tests.train.runs import assert_same_run, layout

QUESTIONS = [
    {"question": "q" * n, "choices": ["Y" * (n % 3 + 1), "no", "so"], "answer": n % 2} for n in range(1, 8)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_base(tmp_path_factory.mktemp("suites"))
    write_lines(folder / "quiz.jsonl", QUESTIONS)
    write_lines(folder / "chats.jsonl", [{"messages": [user("q" * n), answer("Y")]} for n in range(1, 4)])
    (folder / "book.txt").write_text("so no Y " * 20)
    return folder


def suites(folder):
    """Each suite's file and options. They are scored during DPO, whose loss is none of theirs."""
    return {
        "quiz": {"files": f"{folder}/quiz.jsonl", "shots": 1, "examples": f"{folder}/quiz.jsonl"},
        "book": {"files": f"{folder}/book.txt", "window": 32, "batch_size": 2},
        "chats": {"files": f"{folder}/chats.jsonl", "metric": "chrf", "max_new_tokens": 3},
        "pairs": {"files": f"{folder}/dev.jsonl"},
    }


def setting(entries):
    return "validation.suites=" + json.dumps([{"name": name, **entry} for name, entry in entries.items()])


@pytest.fixture(scope="module")
def scored(folder):
    return tune(folder, folder / "run", setting(suites(folder)), "validation.every=2")


def suite_scores(run):
    names = [name for name in run.rows[-1] if name.startswith("validation_")]
    return {name: run.rows[-1][name] for name in names}


def test_the_logged_scores_are_those_of_test_and_training_is_unchanged(folder, scored, tmp_path):
    expected = {}
    for name, entry in suites(folder).items():
        scores = evaluate(scored.folder, entry.pop("files"), **entry)
        counts = ("total", "tokens", "documents", "words", "bytes")
        expected |= {f"validation_{name}_{key}": value for key, value in scores.items() if key not in counts}
    expected |= {f"validation_{key}": expected[f"validation_pairs_{key}"] for key in ("accuracy", "margin")}
    assert suite_scores(scored) == pytest.approx(expected, rel=1e-4)
    assert scored.steps_with("validation_quiz_accuracy") == [2, 3]
    assert_same_run(scored, tune(folder, tmp_path / "plain"))
    assert all(f"validation_{name}" in report(scored.folder) for name in ("quiz_accuracy", "book_loss"))


@pytest.mark.parametrize(
    "text",
    [
        "4 pipeline=2 sharding=full",
        *(
            pytest.param(text, marks=pytest.mark.slow)
            for text in (
                "4 tensor=2 sequence=true context=2",
                "2 sharding=optimizer",
                "4 context=2 sharding=full",
            )
        ),
    ],
)
def test_a_layout_gives_the_scores_of_one_process(folder, scored, tmp_path, text):
    run = tune(folder, tmp_path / "run", setting(suites(folder)), "validation.every=2", *layout(text))
    assert suite_scores(run) == pytest.approx(suite_scores(scored), rel=1e-3)
    assert_same_run(run, scored, 1e-5)


def test_a_suite_alone_can_be_monitored(folder, tmp_path):
    """DPO makes this text ever less likely, so its best checkpoint is the first."""
    (tmp_path / "rude.txt").write_text("no" * 20)
    monitor = "checkpoint.monitor=validation_rude_loss", "duration.patience=1", "validation.every=1"
    suite = setting({"rude": {"files": f"{tmp_path}/rude.txt"}})
    run = tune(folder, tmp_path / "run", suite, "data.validation=null", *monitor)
    first, second = run.column("validation_rude_loss")
    assert first < second and run.steps_with("loss") == [1, 2] and not run.column("val_loss")
    assert evaluate(run.folder, tmp_path / "rude.txt")["loss"] == pytest.approx(first)
    assert (
        megalith("check", *settings(folder, tmp_path / "other", suite, "data.validation=null")).exit_code == 0
    )


@pytest.mark.parametrize("kind", ["classification", "tagging"])
def test_an_encoders_head_is_scored_on_a_pipeline(tmp_path, kind):
    labelled.write_sets(tmp_path)
    suite = setting({"again": {"files": f"{tmp_path}/dev.{labelled.FILES[kind]}"}})
    run = labelled.tune(tmp_path / "run", tmp_path, kind, suite, *layout("2 pipeline=2"))
    last = run.rows[-1]
    assert (last["validation_again_loss"], last["validation_again_f1"]) == pytest.approx(
        (last["val_loss"], last["validation_f1"])
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"files": "absent.jsonl"}, "the suite quiz .*absent.jsonl"),
        ({"files": "bad.jsonl"}, "the suite quiz .*bad.jsonl, line 2"),
        ({"files": None}, "the suite quiz .*nothing to score"),
        ({"shot": 1}, "no option shot. Did you mean shots"),
        ({"shots": "many"}, "shots cannot be 'many'"),
        ({"window": 8}, "--window means nothing to multiple choice"),
        ({"name": "book", "files": "book.txt"}, "two scores would be logged as validation_book_loss"),
        (
            {"name": "arc"},
            "validation_quiz_accuracy, which is never logged; use one of .*validation_arc_accuracy",
        ),
    ],
)
def test_a_bad_suite_is_refused_before_training(folder, tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(folder)
    write_lines(folder / "bad.jsonl", [QUESTIONS[0], QUESTIONS[1] | {"answer": 3}])
    entries = {"book": {"files": "book.txt"}, "quiz": {"files": "quiz.jsonl"} | change}
    with pytest.raises(TrainError, match=message):
        tune(folder, tmp_path / "run", setting(entries), "checkpoint.monitor=validation_quiz_accuracy")
    assert not (tmp_path / "run").exists()


def test_a_suite_with_several_labels_is_scored_at_the_threshold_that_validation_chose(tmp_path):
    files, file = retrieval.write_files(tmp_path), tmp_path / "labels.jsonl"
    write_lines(
        file, [{"text": word, "labels": ["a", "b", "c"][n % 3 :]} for n, word in enumerate(labelled.WORDS)]
    )
    suite = setting({"own": {"files": str(file)}})
    run = retrieval.tune(
        tmp_path / "run", files, suite, "optimizer.lr=1e-6", kind="classification", file=file.name
    )
    at_half = evaluate(run.folder, file, threshold=0.5)["micro_f1"]
    assert run.rows[-1]["validation_own_micro_f1"] == run.rows[-1]["validation_micro_f1"] != at_half
