import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalith.eval import EvalError, Scorer

TAGS = st.sampled_from(["O", "O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in "xy")])


def plain_entities(rows):
    text = "O-o".join("".join(tag.replace("O", "O-o") for tag in row) for row in rows)
    return {(m.span(), m[0][2]) for m in re.finditer(r"[SE]-.|[BI]-(.)(I-\1)*(E-\1)?", text)}


@given(st.lists(st.lists(st.tuples(TAGS, TAGS, st.booleans()), max_size=8), min_size=1, max_size=4))
def test_the_scores_agree_with_a_regular_expression(rows):
    predictions = [[label if is_right else tag for tag, label, is_right in row] for row in rows]
    labels = [[label for _, label, _ in row] for row in rows]
    predicted, wanted = plain_entities(predictions), plain_entities(labels)
    hits = len(predicted & wanted)
    expected = (
        [hits / len(predicted), hits / len(wanted), 2 * hits / (len(predicted) + len(wanted))]
        if hits
        else [0] * 3
    )
    scorer = Scorer("entity_f1")
    assert [scorer.score(predictions, labels)[key] for key in scorer.keys] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "label", "f1"),
    [
        ("I-PER I-PER O", "B-PER I-PER O", 1),
        ("I-PER B-PER", "S-PER S-PER", 1),
        ("B-PER I-LOC", "B-PER B-LOC", 1),
        ("B-PER E-PER I-PER", "B-PER I-PER B-PER", 1),
        ("B-PER O B-LOC", "B-PER I-PER B-LOC", 0.5),
        ("B-ORG", "B-PER", 0),
        (["B-work of art"], ["S-work of art"], 1),
    ],
)
def test_cases_worked_by_hand(prediction, label, f1):
    assert Scorer("entity_f1").score([prediction], [label])["entity_f1"] == f1


@pytest.mark.parametrize(
    ("arguments", "files"),
    [
        ("p.jsonl", {"p.jsonl": [{"pred": ["B-PER", "O"], "label": ["B-PER", "B-LOC"]}]}),
        ("p.jsonl", {"p.jsonl": [{"pred": "B-PER O", "label": "B-PER B-LOC"}]}),
        ("p.csv", {"p.csv": "pred,label\n\"['B-PER', 'O']\",['B-PER' 'B-LOC']\n"}),
        ("p.txt --references r.txt", {"p.txt": "B-PER O\n\n", "r.txt": "B-PER B-LOC\n\n"}),
    ],
)
def test_each_spelling_of_a_sequence(report, arguments, files):
    found = report(f"{arguments} --metric entity_f1 --bootstrap 3 --worst 1", files)
    assert [found[key] for key in ("precision", "recall", "entity_f1", "total")] == [1, 0.5, 2 / 3, 1]
    assert found["worst"][0]["missed"] == 1


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (
            {"pred": ["O"], "label": "O O"},
            "",
            "p.jsonl, line 2: the prediction has 1 tags but the label has 2",
        ),
        ({"pred": "O O O", "label": "O"}, "--references r.txt", "r.txt, line 2, and its partner in p.jsonl"),
        ({"pred": "PER", "label": "O"}, "", "line 2: the prediction has 'PER', which is no tag"),
        ({"pred": [0], "label": [0]}, "", "line 2: the label has '0', which is no tag"),
    ],
)
def test_mistakes(run, row, options, message):
    files = {"p.jsonl": [{"pred": "O", "label": "O"}, row], "r.txt": "O\nO\n"}
    result = run(f"p.jsonl --metric entity_f1 {options}", files)
    assert result.exit_code == 2
    assert message in result.stderr


def test_in_training_only_a_label_is_an_error(caplog):
    scorer = Scorer("entity_f1")
    scores = scorer.score(["B-x", "B-x O"], ["B-x", "B-x"])
    assert (scores["recall"], scores["unknown_predictions"]) == (0.5, 1)
    assert "example 2: the prediction has 2 tags" in caplog.text
    with pytest.raises(EvalError, match="dev, line 2: the label has 'x'"):
        scorer.check_labels([["O"], ["O", "x"]], "dev")
