"""Probabilities and large sets, against the definitions written plainly."""

import json
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalith.eval import Scorer


def score(name, predictions, labels, **settings):
    return Scorer(name, **settings).score(list(map(str, predictions)), list(map(str, labels)))[name]


def plain_precision(scores, wanted):
    rows = list(zip(scores, wanted, strict=True))
    return fmean(fmean(hit for other, hit in rows if other >= own) for own, is_wanted in rows if is_wanted)


@pytest.mark.parametrize(
    "settings", [{}, {"average": "micro", "labels_are_strings": True}, {"num_classes": 2}]
)
@pytest.mark.parametrize(
    "predictions",
    [
        [0.9, 0.1, 0.8, 0.2],
        [0.02, 0.001, 0.03, 0.01],
        [1.0, 0.0, 0.7, 0.0],
        [900.5, 800, 950, -3],
        [90, 10, 80, 20],
    ],
)
def test_a_perfect_ranking_scores_1(predictions, settings, caplog):
    assert score("average_precision", predictions, [1, 0, 1, 0], **settings) == 1
    assert not caplog.records


LEVELS = st.sampled_from([0.1, 0.25, 0.5, 0.75])


@given(st.lists(st.tuples(LEVELS, st.integers(0, 1)), max_size=10))
def test_one_score_is_that_of_the_positive_class(rows):
    scores, labels = zip((0.5, 1), *rows, strict=True)
    expected = plain_precision(scores, labels)
    assert score("average_precision", scores, labels) == pytest.approx(expected)
    names = [["safe", "risky"][label] for label in labels]
    assert score("average_precision", scores, names, class_labels=["safe", "risky"]) == pytest.approx(
        expected
    )
    assert score("accuracy", scores, labels) == fmean((np.array(scores) > 0.5) == labels)


@given(
    st.lists(st.tuples(st.lists(LEVELS, min_size=3, max_size=3), st.integers(0, 2)), min_size=1, max_size=8)
)
def test_a_list_has_a_score_for_each_class(rows):
    lists, labels = zip(*rows, strict=True)
    table, wanted = np.array(lists), np.eye(3)[list(labels)]
    each = {c: plain_precision(table[:, c], wanted[:, c]) for c in set(labels)}
    for average, expected in (
        (None, fmean(each.values())),
        ("weighted", fmean(each[label] for label in labels)),
        ("micro", plain_precision(table.ravel(), wanted.ravel())),
    ):
        assert score("average_precision", lists, labels, average=average) == pytest.approx(expected)
    assert score("accuracy", lists, labels) == pytest.approx(fmean(table.argmax(1) == labels))


@pytest.mark.parametrize(
    ("name", "content", "average"),
    [
        ("p.jsonl", [{"pred": [0.2, 0.8], "label": 1}, {"pred": [0.6, 0.4], "label": 0}], "macro"),
        ("p.csv", 'pred,label\n"[0.2, 0.8]",1\n[0.6 0.4],0\n', "macro"),
        ("p.csv", "pred;label\n0,4;1\n0,125;0\n", "binary"),
    ],
)
def test_scores_in_files(report, name, content, average):
    result = report(f"{name} --metric average_precision --bootstrap 5 --worst 5", {name: content})
    assert (result["average_precision"], result["average"], result["worst"]) == (1, average, [])


def test_a_stray_number_does_not_turn_classes_into_scores():
    assert score("accuracy", [0, 1, 3.5, 1], [0, 1, 1, 1]) == 0.75
    assert score("accuracy", [0, 1, 0.7, 2], [0, 1, 1, 2]) == 0.75


@pytest.mark.parametrize(
    ("options", "predictions", "labels", "message"),
    [
        ("average_precision --labels-are-strings", [0.9, 0.1], "ab", "set --class-labels to the negative"),
        ("average_precision", [0.9, 0.1], [1, 2], "set --class-labels to the negative"),
        ("average_precision", [0.9, 0.1], [0, 0], "no label is '1'"),
        ("average_precision", [0.9, 0.1, 0.5], [0, 1, 2], "one score, but there are 3 classes"),
        ("f1 --labels-are-strings", [[0.9, 0.1]] * 2, "ab", "set --class-labels to the class of each"),
        ("f1 --num-classes 3", [[0.9, 0.1]] * 2, [0, 1], "each prediction has 2 scores"),
        ("accuracy", [2.5, -1.5], [1, 0], "threshold is not known"),
        ("accuracy", ["yes", "no"], [1, 0], "not written like the labels"),
        ("accuracy --class-labels a,b", [1, 0], "ab", "not written like the labels"),
        ("average_precision", ["90%", "10%"], [1, 0], "'90%' is no plain number"),
        ("pearson_corr_coef", ["1,234", "5"], [1, 0], "'1,234' is no plain number"),
        ("pearson_corr_coef", ["high", "low"], [1, 0], "no prediction is a number"),
        ("spearman_corr_coef", [1, 2], [3, 3], "every label is 3.0"),
    ],
)
def test_what_cannot_be_scored_is_refused(run, options, predictions, labels, message):
    files = {"p.json": json.dumps(predictions), "r.json": json.dumps(list(labels))}
    result = run(f"p.json --references r.json --metric {options}", files)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


def test_systems_are_compared_by_one_definition(run, report):
    files = {"a.csv": "pred,label\n0.9,1\n0.1,0\n", "b.csv": "pred,label\n1,1\n1,0\n"}
    arguments = "a.csv --compare b.csv --metric average_precision --bootstrap 5"
    assert "--average macro" in run(arguments, files).stderr
    assert report(f"{arguments} --average macro")["comparison"]["difference"]["average_precision"] == 0.5


def test_large_tied_sets():
    counts = {(0, 0): 70_000, (1, 1): 9_000, (0, 1): 1_000, (1, 0): 2_000}
    predictions, labels = np.repeat(list(counts), list(counts.values()), axis=0).T.tolist()
    # With two values on each side, these are the same measure.
    for name in ("spearman_corr_coef", "matthews_corr_coef"):
        assert score(name, predictions, labels) == pytest.approx(
            np.corrcoef(predictions, labels)[0, 1], abs=1e-12
        )


@pytest.mark.parametrize(("scale", "offset"), [(1, 10**15), (1e-300, 0), (1e300, 0)])
def test_correlations_ignore_scale_and_offset(scale, offset):
    predictions, labels = [1, 3, 3, 8, 4], [2, 1, 5, 7, 7]
    moved = [[value * scale + offset for value in column] for column in (predictions, labels)]
    assert score("pearson_corr_coef", *moved) == pytest.approx(
        np.corrcoef(predictions, labels)[0, 1], abs=1e-12
    )
    ranks = [1, 2.5, 2.5, 5, 4], [2, 1, 3, 4.5, 4.5]
    assert score("spearman_corr_coef", *moved) == pytest.approx(np.corrcoef(*ranks)[0, 1], abs=1e-12)
