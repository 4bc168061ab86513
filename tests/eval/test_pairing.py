"""Each prediction meets its own reference, or the command says what it needs to know."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalith.eval import EvalError, score_file

ANSWERS = ["fog", "sea", "gull"]
QUESTIONS = ["What hides the café?", "What is salty?", "What flies?"]
BOTH = "p.jsonl --references r.jsonl"


def files(own, other, order=(2, 0, 1)):
    """Right predictions, in `order`. `own` and `other` map the fields of the two files to their columns."""

    def rows(columns, positions):
        return [{key: column[i] for key, column in columns.items()} for i in positions]

    return {
        "r.jsonl": rows(own | {"label": ANSWERS}, range(3)),
        "p.jsonl": rows(other | {"pred": ANSWERS}, order),
    }


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize(
    ("own", "other"),
    [
        ({"id": ["007", "008", "010"]}, {"ID": [7.0, 8, "10"]}),
        ({"id": ["1.1", "1.10", "1"]}, {"id": ["1.1", "1.10", "1"]}),
        ({"id": ["A-x", "B-x", "C-x"]}, {"questionId": ["a-x", "b-x", "c-x"]}),
        ({"qid": [5, 9, 2]}, {"example_id": [5, 9, 2]}),
        ({"idx": [0, 1, 2]}, {"idx": [0, 1, 2]}),
        ({"index": [0, 1, 2]}, {"index": [0, 1, 2]}),
        ({"file": ["a.wav", "b.wav", "c.wav"]}, {"audio": ["a.wav", "b.wav", "c.wav"]}),
        ({"doc_id": [1, 1, 2], "turn_id": [1, 2, 1]}, {"doc_id": [1, 1, 2], "turn_id": [1, 2, 1]}),
        ({"question": QUESTIONS}, {"input": QUESTIONS}),
        ({"question": QUESTIONS}, {"prompt": [text.lower().replace("?", " ? ") for text in QUESTIONS]}),
        ({"question": QUESTIONS}, {"input": [f"question: {text} context: none" for text in QUESTIONS]}),
        ({"input": [f"{text} Be brief." for text in QUESTIONS]}, {"input": QUESTIONS}),
        ({"input": [[{"content": text}] for text in QUESTIONS]},) * 2,
        ({"input": ["Why?", "Who?", "Why?"], "context": ["a", "a", "b"]},) * 2,
        ({"id": ["a", "b", "c"], "input": QUESTIONS}, {"id": ["x", "y", "z"], "input": QUESTIONS}),
        ({}, {"label": ANSWERS}),
    ],
)
def test_rows_are_paired_by_what_they_share(report, own, other, order):
    result = report(BOTH, files(own, other, order))
    assert (result["exact_match"], result["total"], result["stderr"]) == (100, 3, "")


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ({"id": ["x", "k", "b"]}, {}),
        ({"": [2, 17, 0]}, {"": [0, 1, 2]}),
        ({"id": [1, 2, 3]}, {"index": [0, 1, 2]}),
        ({"rank": [1, 2, 3]}, {"rank": [3, 1, 2]}),
        ({"source": ["wiki"] * 3}, {"input": QUESTIONS}),
        ({"input": ["Why?"] * 3},) * 2,
        ({"input": ["Why?", "Who?", "Why?"]},) * 2,
        ({"input": QUESTIONS}, {"input": ["What hides the caf<unk>?", *QUESTIONS[1:]]}),
        ({"id": [1, 2, 3], "input": QUESTIONS}, {"id": [0, 1, 2], "input": QUESTIONS}),
    ],
)
def test_the_order_holds_where_nothing_speaks_against_it(report, own, other):
    result = report(BOTH, files(own, other, range(3)))
    assert (result["exact_match"], result["total"], result["stderr"]) == (100, 3, "")


def test_ids_that_only_number_the_predictions_give_way_to_inputs(report):
    both = files({"id": [0, 1, 2], "input": QUESTIONS}, {"id": [1, 2, 0], "input": QUESTIONS})
    assert report(BOTH, both)["exact_match"] == 100


def test_either_file_may_have_more_rows(report):
    both = files({"input": QUESTIONS}, {"input": QUESTIONS}, (2, 0))
    fewer = report(BOTH, both)
    assert (fewer["exact_match"], fewer["missing"]) == (pytest.approx(200 / 3), 1)
    both = files({"input": QUESTIONS}, {"input": QUESTIONS}, (2, 0, 1, 2))
    more = report(BOTH, both | {"r.jsonl": both["r.jsonl"][1:]})
    assert (more["exact_match"], more["total"]) == (100, 2)
    assert "2 predictions have no reference" in more["stderr"]


def test_a_comparison_is_paired_by_input(report):
    rows = [{"input": "Why?", "pred": answer, "label": answer} for answer in ANSWERS]
    result = report("a.jsonl --compare b.jsonl", {"a.jsonl": rows, "b.jsonl": rows[::-1]})
    assert result["comparison"]["scores"]["f1"] == 100


@pytest.mark.parametrize(
    ("own", "other", "order", "message", "right"),
    [
        ({}, {"id": ["q1", "q2", "q3"]}, (2, 0, 1), "numbers the rows in another order", "id"),
        ({"": [2, 0, 1]}, {"": [0, 1, 2]}, (0, 1, 2), "numbers the rows in another order", "order"),
        ({"id": [1, 2, 3]}, {"id": [0, 1, 2]}, (0, 1, 2), "run from 0 to 2", "order"),
        ({"id": [2, 40, 0]}, {"id": [0, 1, 2]}, (0, 1, 2), "run from 0 to 2", "order"),
        ({"qid": ["a", "b", "c"]}, {"qid": ["x", "y", "z"]}, (0, 1, 2), "no id in common", "order"),
        ({"input": QUESTIONS}, {"input": ["x", "y", "z"]}, (0, 1, 2), "no input in common", "order"),
        (
            {"id": ["a", "b", "c"], "input": QUESTIONS},
            {"id": ["b", "a", "c"], "input": QUESTIONS},
            (2, 0, 1),
            "the same id, but the inputs of different examples",
            "input",
        ),
        (*({"input": ["Why?", "Why?", "Who?"]},) * 2, (2, 1, 0), "which belong together", None),
        ({"input": QUESTIONS}, {"input": ["Who?", *QUESTIONS[1:]]}, (2, 0, 1), "have no partner", None),
    ],
)
def test_what_only_the_user_knows_is_asked(run, report, own, other, order, message, right):
    result = run(BOTH, files(own, other, order))
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert f"--pair-by {right or 'order'}" in result.stderr
    if right:
        assert report(f"{BOTH} --pair-by {right}")["exact_match"] == 100


def test_classes_in_another_order_are_noticed(run):
    both = {"p.csv": "pred,label\n0,0\n0,0\n1,1\n1,1\n", "r.txt": "1\n0\n1\n0\n"}
    assert "differ in 'label'" in run("p.csv --references r.txt --metric accuracy", both).stderr


@given(
    st.lists(st.tuples(*[st.sampled_from("pqrstuvw"), *[st.sampled_from("xy")] * 2]), min_size=1), st.data()
)
def test_a_shuffle_never_changes_the_score(tmp_path_factory, rows, data):
    shuffled = data.draw(st.permutations(rows))
    folder = tmp_path_factory.getbasetemp()
    (folder / "r.json").write_text(json.dumps([{"input": text, "label": label} for text, _, label in rows]))
    (folder / "p.json").write_text(json.dumps([{"input": text, "pred": pred} for text, pred, _ in shuffled]))
    inputs = [row[0] for row in rows]
    try:
        found = score_file(folder / "p.json", folder / "r.json")["exact_match"]
    except EvalError:
        assert len(set(inputs)) < len(inputs)
        return
    if shuffled == rows or [row[0] for row in shuffled] != inputs:  # Otherwise nothing shows the shuffle.
        assert found == pytest.approx(100 * sum(pred == label for _, pred, label in rows) / len(rows))
