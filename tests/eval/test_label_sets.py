"""Sets of labels, and the report for each class, against their definitions on tables of 0 and 1."""

import csv
import json

import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from megalith.eval import EvalError, Scorer, score_file
from megalith.eval.cli import command

NAMES = ["anger", "fear", "joy", "not sure"]
PREDICTED = [["joy"], ["anger", "fear"], [], ["joy", "not sure"], []]
WANTED = [["joy", "fear"], ["anger", "fear"], [], ["anger"], ["joy"]]


def by_formula(predicted, wanted):
    """Returns the micro F1, the macro F1 and each occurring label's row of the report."""
    p, w = (np.array([[name in row for name in NAMES] for row in side]) for side in (predicted, wanted))
    hits, occurs = (p & w).sum(0), (p | w).any(0)
    each = 2 * hits / (p.sum(0) + w.sum(0)).clip(1)
    rows = zip(NAMES, occurs, hits / p.sum(0).clip(1), hits / w.sum(0).clip(1), each, w.sum(0), strict=True)
    keys = ("precision", "recall", "f1", "support")
    report = {name: dict(zip(keys, scores, strict=True)) for name, is_there, *scores in rows if is_there}
    return 2 * hits.sum() / max(1, p.sum() + w.sum()), each[occurs].sum() / max(1, occurs.sum()), report


def write_rows(path, predicted, wanted):
    rows = [
        {"input": f"text {n}", "pred": p, "label": w}
        for n, (p, w) in enumerate(zip(predicted, wanted, strict=True))
    ]
    with path.open("w", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
        else:
            file.writelines(json.dumps(row) + "\n" for row in rows)
    return path


label_sets = st.lists(st.sampled_from(NAMES), unique=True)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.tuples(label_sets, label_sets), min_size=1, max_size=8))
def test_scores_follow_their_definitions(rows):
    predicted, wanted = zip(*rows, strict=True)
    micro, macro, report = by_formula(predicted, wanted)
    scores = Scorer("micro_f1").score(predicted, wanted)
    assert (scores["micro_f1"], scores["f1"]) == pytest.approx((micro, macro))
    assert Scorer("micro_f1").per_class(predicted, wanted) == report


def numbers(labels):
    return [NAMES.index(name) for name in labels]


def indicators(labels):
    return [float(name in labels) for name in NAMES]


@pytest.mark.parametrize(
    ("name", "as_prediction", "as_label", "options"),
    [
        ("rows.jsonl", list, list, []),
        ("rows.csv", list, list, []),
        ("rows.csv", numbers, numbers, []),
        ("rows.csv", "|".join, lambda labels: " | ".join(labels).upper(), ["--label-separator", "|"]),
        ("rows.jsonl", list, numbers, ["--class-labels", ",".join(NAMES)]),
        ("rows.jsonl", indicators, indicators, []),
        ("rows.csv", list, indicators, ["--class-labels", ",".join(NAMES)]),
    ],
)
def test_each_spelling_of_a_set_gives_the_same_scores(tmp_path, name, as_prediction, as_label, options):
    file = write_rows(tmp_path / name, [*map(as_prediction, PREDICTED)], [*map(as_label, WANTED)])
    result = CliRunner().invoke(command, [str(file), "--metric", "micro_f1", "--json", *options])
    assert result.exit_code == 0, result.output
    scores = json.loads(result.stdout)
    assert (scores["micro_f1"], scores["f1"]) == pytest.approx(by_formula(PREDICTED, WANTED)[:2])
    assert scores["total"] == 5


def test_f1_and_accuracy_recognise_sets(tmp_path):
    file, (micro, macro, _) = (
        write_rows(tmp_path / "rows.jsonl", PREDICTED, WANTED),
        by_formula(PREDICTED, WANTED),
    )
    assert score_file(file, scorer=Scorer("f1"))["f1"] == pytest.approx(micro)
    assert score_file(file, scorer=Scorer("f1", average="macro"))["f1"] == pytest.approx(macro)
    assert score_file(file, scorer=Scorer("accuracy"))["accuracy"] == 2 / 5


@pytest.mark.parametrize(
    ("predicted", "wanted", "message"),
    [
        (PREDICTED, [*map(numbers, WANTED)], "are not written like the labels"),
        (PREDICTED, [*map("|".join, WANTED)], "seems to be several labels; give --label-separator"),
        ([[0.2, 0.7]], [[0]], "line 1: the prediction has probabilities"),
    ],
)
def test_sets_that_cannot_be_compared_are_refused(tmp_path, predicted, wanted, message):
    with pytest.raises(EvalError, match=message):
        score_file(write_rows(tmp_path / "rows.jsonl", predicted, wanted), scorer=Scorer("micro_f1"))


def test_the_report_for_each_class_and_entity_type(tmp_path):
    predicted, wanted = ["joy", "joy", "fear", "anger"], ["joy", "fear", "fear", "joy"]
    file = write_rows(tmp_path / "rows.csv", predicted, wanted)
    expected = by_formula([[name] for name in predicted], [[name] for name in wanted])[2]
    assert score_file(file, scorer=Scorer("accuracy"), per_class=True)["per_class"] == expected
    table = CliRunner().invoke(command, [str(file), "--metric", "f1", "--per-class"]).stdout
    assert ["fear", "1.0000", "0.5000", "0.6667", "2"] in [line.split() for line in table.splitlines()]
    with pytest.raises(EvalError, match="needs a metric with classes"):
        score_file(file, per_class=True)

    assert Scorer("entity_f1").per_class(["B-PER O B-LOC B-PER"], ["B-PER O B-PER B-PER"]) == {
        "LOC": {"precision": 0, "recall": 0, "f1": 0, "support": 0},
        "PER": {"precision": 1, "recall": 2 / 3, "f1": 0.8, "support": 3},
    }
