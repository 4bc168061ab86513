import json
import math
import statistics
import sys
from itertools import product

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from megalith.eval import METRICS, EvalError, Scorer, write_predictions

NEMO_SETTINGS = {"average": "micro", "num_classes": None, "class_labels": None, "labels_are_strings": True}

BEST = {"squad": 100, "bleu": 100, "chrf": 100}


def labels_for(name, digits):
    if name == "entity_f1":
        return [f"B-{digit}" for digit in digits]
    if name == "binary_f1":
        return [min(digit, "1") for digit in digits]
    return [f"it is number {digit}" if name.startswith(("bleu", "rouge")) else digit for digit in digits]


@pytest.mark.parametrize("name", METRICS)
def test_every_metric_takes_the_settings_of_nemos_file(name, caplog):
    scorer = Scorer(name, language=None, **NEMO_SETTINGS)
    labels = labels_for(name, "0121")
    scorer.check_labels(labels, "dev.tgt")
    scores = scorer.score(labels, labels)
    best = dict.fromkeys(scorer.keys, BEST.get(name, 1))
    assert scorer.keys[-1] == {"squad": "f1", "rouge": "rougeL"}.get(name, name)  # What a run monitors.
    assert scorer.counts_unknown == ("unknown_predictions" in scores)
    assert {key: scores[key] for key in scorer.keys} == pytest.approx(best, abs=1e-5)
    assert scores["total"] == 4
    assert scorer.higher_is_better is True
    assert not caplog.records


def test_string_match_does_not_normalise():
    scores = Scorer("exact_string_match").score(["a", "A", "a ", "b", ""], ["a", "a", "a", ["a", "b"], []])
    assert scores == {"exact_string_match": 0.6, "total": 5}


def plain_score(name, average, pairs):
    def of_class(hits, predicted, wanted, size):
        recall, precision = hits / max(wanted, 1), hits / max(predicted, 1)
        return {
            "accuracy": recall,
            "f1": 2 * hits / (predicted + wanted),
            "average_precision": recall * precision + (1 - recall) * wanted / size,
        }[name]

    counts = [
        (pairs.count((c, c)), sum(p == c for p, _ in pairs), sum(label == c for _, label in pairs))
        for c in "012"
    ]
    if average == "micro":
        hits, predicted, wanted = map(sum, zip(*counts, strict=True))
        return of_class(hits, predicted, wanted, 3 * wanted) if name == "average_precision" else hits / wanted
    counts = [row for row in counts if row[2] or (row[1] and name != "average_precision")]
    weights = [row[2] if average == "weighted" else 1 for row in counts]
    return statistics.fmean([of_class(*row, len(pairs)) for row in counts], weights)


@given(st.lists(st.tuples(st.sampled_from("0127?"), st.sampled_from("012")), min_size=1, max_size=12))
def test_classification_agrees_with_counting(pairs):
    for name, average in product(["accuracy", "f1", "average_precision"], ["micro", "macro", "weighted"]):
        scores = Scorer(name, average=average, num_classes=3).score(*zip(*pairs, strict=True))
        assert scores[name] == pytest.approx(plain_score(name, average, pairs), abs=1e-6), (name, average)
        assert scores["unknown_predictions"] == sum(prediction in "7?" for prediction, _ in pairs)


def test_matthews_is_the_correlation_of_binary_labels():
    predictions, labels = [1, 1, 0, 0, 1, 0, 1], [1, 0, 0, 0, 1, 1, 1]
    scores = Scorer("matthews_corr_coef").score(list(map(str, predictions)), list(map(str, labels)))
    assert scores["matthews_corr_coef"] == pytest.approx(statistics.correlation(predictions, labels))


@pytest.mark.parametrize("name", ["accuracy", "f1", "matthews_corr_coef"])
def test_an_unknown_prediction_is_not_taken_for_the_first_class(name, caplog):
    scorer = Scorer(name, class_labels=["no way", "yes"])
    scores = scorer.score(["maybe", "yes", "no  way"], ["no way", "yes", "no way"])
    assert scores[name] < 0.7
    assert scores["unknown_predictions"] == 1
    assert "'maybe'" in caplog.text


def test_an_unreadable_number_sits_at_the_mean_of_the_others():
    predictions, labels = ["１．０", "2. 5", "2,5", "many", "9"], ["1", "3", "2", "0.5", "4"]
    pearson = statistics.correlation([1, 2.5, 2.5, 3.75, 9], [1, 3, 2, 0.5, 4])
    spearman = statistics.correlation([1, 2.5, 2.5, 2.5, 4], [2, 4, 3, 1, 5])
    for name, value in (("pearson_corr_coef", pearson), ("spearman_corr_coef", spearman)):
        expected = {name: value, "total": 5, "unknown_predictions": 1}
        assert Scorer(name).score(predictions, labels) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("predictions", "labels", "expected"),
    [(["Yes", "NO"], ["yes", "no"], 1), (["1.0", "0.0"], ["1", "0"], 1), (["A", "A"], ["a", "A"], 0.5)],
)
def test_a_class_may_be_respelled_unless_that_is_another_class(predictions, labels, expected):
    assert Scorer("accuracy", labels_are_strings=True).score(predictions, labels)["accuracy"] == expected


BABBLE = [
    "",
    "0",
    "1",
    "7",
    "0.5",
    "-2.5",
    "1e308",
    "nan",
    "50%",
    "1,234",
    "[]",
    "[1, 2]",
    "0.1 0.2 0.3",
    "灯",
]


@example(["", "", "0.1 0.2 0.3"], "011")
@given(
    st.lists(st.sampled_from(BABBLE), min_size=3, max_size=3), st.sampled_from(["011", "012", "122", "000"])
)
def test_no_prediction_can_end_a_training_run(predictions, labels):
    for name in METRICS:
        scores = Scorer(name, **NEMO_SETTINGS).score(predictions, labels_for(name, labels))
        assert all(map(math.isfinite, scores.values())), name


@pytest.mark.parametrize("name", ["pearson_corr_coef", "spearman_corr_coef", "matthews_corr_coef"])
@given(st.lists(st.tuples(*[st.sampled_from(["0", "1", "1e300", "-3"])] * 2), min_size=1, max_size=4))
def test_a_correlation_is_always_a_number_in_range(name, pairs):
    assert abs(Scorer(name).score(*zip(*pairs, strict=True))[name]) <= 1 + 1e-6


@pytest.mark.parametrize("name", ["pearson_corr_coef", "spearman_corr_coef", "matthews_corr_coef"])
def test_an_undefined_correlation_is_zero_with_a_warning(report, name):
    result = report(f"p.csv --metric {name} --bootstrap 5", {"p.csv": "pred,label\n1,1\n1,0\n1,1\n1,1\n"})
    assert result[name] == 0
    assert result["bootstrap"]["intervals"][name] == [0, 0]
    assert "undefined" in result["stderr"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"name": "meteor"}, "name must be one of 'squad'"),
        ({"language": "xx"}, "language must be"),
        ({"squad_version": 2}, "squad_version must be"),
        ({"name": "f1", "average": "mean"}, "average must be"),
        ({"name": "f1", "num_classes": 1}, "num_classes must be"),
        ({"name": "f1", "class_labels": ["a", "a"]}, "class_labels must"),
        ({"name": "f1", "class_labels": "ab"}, "class_labels must"),
        ({"name": "f1", "class_labels": ["a", "b"], "num_classes": 3}, "num_classes is 3, but class_labels"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(EvalError, match=message):
        Scorer(**settings)


def test_a_setting_without_effect_is_reported(caplog):
    Scorer("exact_string_match", num_classes=3)
    assert "num_classes has no effect" in caplog.text


@pytest.mark.parametrize(
    ("settings", "labels", "message"),
    [
        ({"name": "f1", "class_labels": ["a", "b"]}, ["a", "c"], "dev.tgt, line 2: the label 'c' is not one"),
        ({"name": "f1", "num_classes": 2}, ["1", "2"], "dev.tgt, line 2: .* num_classes"),
        ({"name": "f1"}, ["1", "yes"], "dev.tgt, line 2: .* labels_are_strings"),
        ({"name": "f1", "labels_are_strings": True}, ["a", " "], "dev.tgt, line 2: the label is empty"),
        (
            {"name": "f1", "labels_are_strings": True, "num_classes": 2},
            list("abc"),
            "dev.tgt: .* 3 different",
        ),
        ({"name": "pearson_corr_coef"}, ["1", "inf"], "dev.tgt, line 2: .* not a number"),
        ({"name": "pearson_corr_coef"}, ["1", "1.0"], "dev.tgt: every label is 1.0"),
        ({"name": "matthews_corr_coef"}, ["1", "1"], "dev.tgt: every label is '1'"),
    ],
)
def test_bad_labels_are_found_before_scoring(settings, labels, message):
    with pytest.raises(EvalError, match=message):
        Scorer(**settings).check_labels(labels, "dev.tgt")


@pytest.mark.parametrize(
    ("predictions", "labels", "message"),
    [
        (["1"], [], "1 predictions but 0"),
        ([], [], "no predictions"),
        ("1", "1", "list"),
        (["1"], [[]], "one"),
    ],
)
def test_unusable_arguments(predictions, labels, message):
    with pytest.raises(EvalError, match=message):
        Scorer("accuracy").score(predictions, labels)


def test_missing_torchmetrics_is_explained(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchmetrics", None)
    monkeypatch.delitem(sys.modules, "megalith.eval.torch_metrics", raising=False)
    with pytest.raises(EvalError, match="pip install torchmetrics"):
        import megalith.eval.torch_metrics  # noqa: F401


def test_a_written_file_scores_the_same(report, tmp_path):
    inputs, predictions, labels = ["x", "y\n", "z"], ["é\u2028", " b", ""], ["é\u2028", "b", ""]
    path = tmp_path / "new" / "p.jsonl"
    write_predictions(path, inputs, predictions, labels)
    assert path.read_text("ascii").splitlines()[1] == json.dumps({"input": "y\n", "pred": " b", "label": "b"})
    logged = Scorer("exact_string_match").score(predictions, labels)["exact_string_match"]
    assert report("new/p.jsonl --metric exact_string_match")["exact_string_match"] == logged == 2 / 3


@pytest.mark.parametrize(("labels", "error"), [(["a", object()], TypeError), (["a"], EvalError)])
def test_a_failed_write_keeps_the_old_file(tmp_path, labels, error):
    path = tmp_path / "p.jsonl"
    path.write_text("old")
    with pytest.raises(error):
        write_predictions(path, ["x", "y"], ["a", "b"], labels)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "old"
