import pytest

from megalith.eval import Scorer


def table(negative, positive):
    """Two true positives, a false positive, two false negatives and a true negative."""
    names = (negative, positive)
    rows = [f"{names[int(p)]},{names[int(t)]}\n" for p, t in zip("111000", "110110", strict=True)]
    return {"p.csv": "pred,label\n" + "".join(rows)}


@pytest.mark.parametrize(
    ("options", "classes"),
    [
        ("binary_f1", "01"),
        ("f1 --average binary", "01"),
        ("binary_f1 --positive-class 0", "10"),
        ("binary_f1 --positive-class ham", ("spam", "ham")),
        ("binary_f1 --class-labels spam,ham", ("spam", "ham")),
        ("binary_f1 --class-labels ham,spam --positive-class ham", ("spam", "ham")),
    ],
)
def test_the_positive_class(report, options, classes):
    found = report(f"p.csv --bootstrap 3 --metric {options}", table(*classes))
    assert (found["precision"], found["recall"], found[found["metric"]]) == (2 / 3, 1 / 2, 4 / 7)
    assert found["positive_class"] == classes[1]


def test_probabilities_are_cut_at_a_half():
    assert Scorer("binary_f1").score(["0.9", "0.6", "0.2"], ["1", "0", "0"])["binary_f1"] == 2 / 3


@pytest.mark.parametrize(
    ("options", "files", "message"),
    [
        ("binary_f1", table("a", "b"), "name it in --positive-class"),
        ("binary_f1", table("1", "2"), "p.csv: which of '1', '2' is the positive class is not known"),
        (
            "binary_f1 --positive-class c",
            table("a", "b"),
            "--positive-class is 'c', but the classes are 'a', 'b'",
        ),
        (
            "binary_f1 --positive-class 0",
            {"p.csv": "pred,label\n0.2,0\n0.7,1\n"},
            "could be that of '1' or of '0'",
        ),
        ("f1 --positive-class 1", table("0", "1"), "--positive-class is for binary F1"),
        ("accuracy --average binary", table("0", "1"), "binary is for f1"),
    ],
)
def test_mistakes(run, options, files, message):
    result = run(f"p.csv --metric {options}", files)
    assert result.exit_code == 2
    assert message in result.stderr


def test_macro_f1_counts_a_class_that_is_only_predicted():
    predictions, labels = ["cat", "owl", "big dog"], ["cat", "cat", "big dog"]
    found = Scorer("f1", average="macro", labels_are_strings=True).score(predictions, labels)
    assert found["f1"] == pytest.approx((2 / 3 + 0 + 1) / 3)
    declared = Scorer("f1", average="macro", class_labels=["cat", "big dog"]).score(predictions, labels)
    assert declared["f1"] == pytest.approx((2 / 3 + 1) / 2)
