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


def chat(*texts):
    roles = ("system", "user", "assistant")
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False) if text]


def outcome(result):
    return result["exact_match"], result["total"], result["stderr"]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize(
    ("own", "other"),
    [
        ({"id": ["007", "008", "010"]}, {"ID": [7.0, 8, "10"]}),
        ({"id": ["1.1", "1.10", "1"]}, {"id": ["1.1", "1.10", "1"]}),
        ({"question_id": ["A-x", "B-x", "C-x"]}, {"Question ID": ["a-x", "b-x", "c-x"]}),
        ({"idx": [0, 1, 2]}, {"idx": [0, 1, 2]}),
        ({"id": [0, 1, 2], "input": QUESTIONS}, {"id": [0, 1, 2], "input": ["x", "y", "z"]}),
        ({"question": QUESTIONS}, {"input": QUESTIONS}),
        ({"source": ["wiki", "news", "wiki"], "premise": QUESTIONS}, {"input": QUESTIONS}),
        ({"question": QUESTIONS}, {"prompt": [text.lower().replace("?", " ? ") for text in QUESTIONS]}),
        ({"tokens": [str(text.split()) for text in QUESTIONS]}, {"input": QUESTIONS}),
        ({"input": [[{"content": text}] for text in QUESTIONS]},) * 2,
        ({"prompt": QUESTIONS}, {"input": [chat("", text) for text in QUESTIONS]}),
    ],
)
def test_rows_are_paired_by_ids_or_equal_inputs(report, own, other, order):
    assert outcome(report(BOTH, files(own, other, order))) == (100, 3, "")


def test_a_chat_is_paired_by_its_prompt(report):
    both = files({}, {"input": [chat("Be brief.", text) for text in QUESTIONS]})
    both["r.jsonl"] = [
        {"messages": chat("Be brief.", *texts)} for texts in zip(QUESTIONS, ANSWERS, strict=True)
    ]
    assert outcome(report(BOTH, both)) == (100, 3, "")


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ({"qid": [5, 9, 2]}, {"example_id": [5, 9, 2]}),
        ({"index": [2, 0, 1]}, {"index": [2, 0, 1]}),
        ({"file": ["a.wav", "b.wav", "c.wav"]}, {"audio": ["a.wav", "b.wav", "c.wav"]}),
        ({"doc_id": [1, 1, 2], "turn_id": [1, 2, 1]},) * 2,
        ({}, {"label": ANSWERS}),
        ({}, {"id": ["q1", "q2", "q3"]}),
        ({"review": QUESTIONS}, {"input": QUESTIONS}),
        ({"review": QUESTIONS}, {"input": [f"classify: {text}" for text in QUESTIONS]}),
        ({"question": QUESTIONS}, {"full_text": [f"Q: {text} A:" for text in QUESTIONS]}),
        ({"question": QUESTIONS}, {"input": [f"question: {text} context: none" for text in QUESTIONS]}),
        ({"input": [f"{text} Be brief." for text in QUESTIONS]}, {"input": QUESTIONS}),
        ({"prompt": QUESTIONS}, {"input": [chat("Be brief.", text) for text in QUESTIONS]}),
        (
            {"prompt": ["Go on."] * 3, "history": [str([[text, "No."]]) for text in QUESTIONS]},
            {"input": [[*chat("", text, "No."), *chat("", "Go on.")] for text in QUESTIONS]},
        ),
        ({"input": ["Why?", "Who?", "Why?"]},) * 2,
        ({"input": ["Fog", "fog", "FOG"]},) * 2,
        ({"input": QUESTIONS}, {"input": ["What hides the caf<unk>?", *QUESTIONS[1:]]}),
        ({"input": ["Why?"] * 3, "context": ["a", "b", "c"]},) * 2,
        (
            {"premise": ["p", "q", "p"], "second": ["q", "p", "p"]},
            {"input": ["p", "q", "p"], "input_pair": ["q", "p", "p"]},
        ),
    ],
)
def test_anything_else_that_the_files_share_must_be_in_the_same_order(run, report, own, other):
    assert outcome(report(BOTH, files(own, other, range(3)))) == (100, 3, "")
    shuffled = run(BOTH, files(own, other))
    assert (shuffled.exit_code, shuffled.stdout) == (2, "")
    assert "--pair-by order" in shuffled.stderr


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ({"id": ["x", "k", "b"]}, {}),
        ({"": [2, 17, 0]}, {"": [0, 1, 2]}),
        ({"id": [1, 2, 3]}, {"index": [0, 1, 2]}),
        ({"source": ["wiki"] * 3}, {"input": QUESTIONS}),
        ({"input": ["Why?"] * 3},) * 2,
        ({"idx": [2, 0, 1], "review": QUESTIONS}, {"input": QUESTIONS}),
    ],
)
def test_the_order_holds_where_nothing_speaks_against_it(report, own, other):
    assert outcome(report(BOTH, files(own, other, range(3)))) == (100, 3, "")


def test_either_file_may_have_more_rows(report):
    both = files({"input": QUESTIONS}, {"input": QUESTIONS}, (2, 0))
    fewer = report(BOTH, both)
    assert (fewer["exact_match"], fewer["missing"]) == (pytest.approx(200 / 3), 1)
    both = files({"input": QUESTIONS}, {"input": QUESTIONS})
    more = report(BOTH, both | {"r.jsonl": both["r.jsonl"][1:]})
    assert (more["exact_match"], more["total"]) == (100, 2)
    assert "1 predictions have no reference" in more["stderr"]


def test_a_comparison_is_paired_by_input(report):
    rows = [
        {"input": text, "pred": answer, "label": answer}
        for text, answer in zip(QUESTIONS, ANSWERS, strict=True)
    ]
    result = report("a.jsonl --compare b.jsonl", {"a.jsonl": rows, "b.jsonl": rows[::-1]})
    assert result["comparison"]["scores"]["f1"] == 100


PROMPTS = [f"Answer this: {text}" for text in QUESTIONS]
SAME_ID = "the same id, but the inputs of different examples"


@pytest.mark.parametrize(
    ("own", "other", "order", "message", "fix"),
    [
        ({"": [2, 0, 1]}, {"": [0, 1, 2]}, (0, 1, 2), "numbers the rows in another order", "--pair-by order"),
        ({"id": [1, 2, 3]}, {"id": [0, 1, 2]}, (0, 1, 2), "ids that the other lacks", "--pair-by order"),
        ({"id": [2, 40, 0]}, {"id": [0, 1, 2]}, (0, 1, 2), "ids that the other lacks", "--pair-by order"),
        ({"qid": ["a", "b", "c"]}, {"qid": ["x", "y", "z"]}, (0, 1, 2), "no id in common", "--pair-by order"),
        (
            {"id": ["a", "b", "c"], "input": QUESTIONS},
            {"id": ["x", "y", "z"], "input": QUESTIONS},
            (2, 0, 1),
            "no id in common",
            "--pair-by input",
        ),
        (
            {"id": ["a", "b", "c"], "input": QUESTIONS},
            {"id": ["b", "a", "c"], "input": QUESTIONS},
            (2, 0, 1),
            SAME_ID,
            "--pair-by input",
        ),
        (
            {"id": ["a", "b", "c"], "input": QUESTIONS},
            {"id": ["a", "b", "c"], "input": QUESTIONS[::-1]},
            (2, 0, 1),
            SAME_ID,
            "--pair-by id",
        ),
        (
            {"id": [0, 1, 2], "input": QUESTIONS},
            {"id": [1, 2, 0], "input": PROMPTS},
            (2, 0, 1),
            "another order",
            None,
        ),
        ({"id": [5, 9, 2]}, {"qid": [5, 9, 2]}, (2, 0, 1), "another order", "--id-field qid"),
        ({"review": QUESTIONS}, {"input": QUESTIONS}, (2, 0, 1), "another order", "--input-field review"),
        (
            {"input": QUESTIONS},
            {"input": ["x", "y", QUESTIONS[2]]},
            (0, 1, 2),
            "have no partner",
            "--pair-by order",
        ),
        (*({"input": ["Why?", "Why?", "Who?"]},) * 2, (2, 1, 0), "which belong together", None),
        (
            *({"input": ["Why?", "Why?", "Who?"], "context": ["a", "b", "a"]},) * 2,
            (1, 0, 2),
            "another order",
            None,
        ),
        (
            {"question": ["Why?", "Why?", "Who?"], "context": ["fog", "sea", "fog"]},
            {"input": ["Why? fog", "Why? sea", "Who? fog"]},
            (1, 0, 2),
            "have no partner",
            None,
        ),
    ],
)
def test_what_only_the_user_knows_is_asked(run, report, own, other, order, message, fix):
    result = run(BOTH, files(own, other, order))
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr
    assert "--pair-by" in result.stderr
    if fix:
        assert (fix if "--pair-by" in fix else fix.split()[0]) in result.stderr
        assert report(f"{BOTH} {fix}")["exact_match"] == 100


@pytest.mark.parametrize("field", ["id", "input"])
def test_a_pairing_that_the_files_do_not_allow_is_refused(run, field):
    result = run(f"{BOTH} --pair-by {field}", files({field: QUESTIONS}, {}))
    assert result.exit_code == 2
    assert f"--{field}-field" in result.stderr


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
