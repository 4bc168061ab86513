"""How labelled files are read, shown and refused."""

import json

import pytest

from megalith.train import check, show_batch
from tests.train.labelled import (
    WORDS,
    settings,
    write_sets,
)

A, B, C = WORDS[:3]


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    return write_sets(tmp_path_factory.mktemp("labelled"))


def shown(sets, tmp_path, kind, name, content, *overrides):
    (tmp_path / name).write_text(content, encoding="utf-8")
    own = [f"data.train.files={tmp_path / name}", "data.validation=null", f"run_dir={tmp_path}/run"]
    return check(
        [one for one in settings(sets, kind, *own, *overrides) if not one.startswith("data.validation.")]
    )


@pytest.mark.parametrize(
    ("kind", "name", "content", "overrides", "expected"),
    [
        ("classification", "a.csv", "text,label\na,\xe9\nb,y\nc,e\u0301\n", [], ["\xe9 (2), y (1)"]),
        ("classification", "a.csv", "text,label\na,x\nb,y\nc,X.\n", ["data.labels=[x,y]"], ["x (2), y (1)"]),
        ("classification", "a.csv", "text,label\na,x\nb,X\n", ["data.labels=[x,X]"], ["x (1), X (1)"]),
        (
            "classification",
            "a.tsv",
            f'"{A}, {B}\t1\n{C}\t0\n',
            ["data.header=false"],
            [f"{A}", "⟦1⟧", "0 (1), 1 (1)"],
        ),
        (
            "classification",
            "a.txt",
            f"{A} {B} 1\n{C} 0\n",
            ["data.header=false", "data.labels=[no,yes]"],
            [f"{A} {B}", "⟦yes⟧"],
        ),
        (
            "classification",
            "cola.tsv",
            f"x\t1\t\t{A}\ny\t0\t*\t{B}\n",
            ["data.columns.text=3", "data.columns.label=1"],
            [f"{A} [SEP] → ⟦1⟧"],
        ),
        (
            "classification",
            "qnli.tsv",
            f"index\tquestion\tsentence\tlabel\n0\t{A}\t{B}\tx\n1\t{A}\t{C}\ty\n",
            [],
            [f"{A} [SEP] {B}"],
        ),
        (
            "classification",
            "mrpc.tsv",
            f'\ufeffQuality\t#1 ID\t#1 String\t#2 String\n1\t7\t"{A}\t{B}\n0\t8\t{A}\t{C}\n',
            [],
            ["text_pair from '#2 String'"],
        ),
        (
            "classification",
            "a.csv",
            f"text;label\n{f'{A} ' * 30}{B};1.0\n{B};2\n",
            ["data.cut=left"],
            ["1 of the 2 examples", f"{B} [SEP] → ⟦1⟧"],
        ),
        (
            "tagging",
            "a.csv",
            f"tokens,ner_tags\n['{A}' '{B}'],[1 0]\n",
            ["data.labels=[O,B-X]"],
            [f"⟦{A}/B-X⟧ ⟦{B}/O⟧"],
        ),
        (
            "tagging",
            "a.tsv",
            f"{A}\tN\tO\n{B}\tV\tO\n\t\n#\tN\tO\n",
            ["data.columns.tags=1"],
            [f"⟦{B}/V⟧", "N (2)", "macro F1 of words"],
        ),
        (
            "spans",
            "a.csv",
            f"question,context,answer\n{A} {A},{B}s {B} {C},{B}\n",
            ["data.max_question_length=1"],
            [f"[CLS] {A} [SEP]", f"⟦{B}⟧ {C}"],
        ),
        (
            "spans",
            "a.jsonl",
            json.dumps(
                {"question": A, "context": f"{B} {C} {B}", "answers": {"text": [B], "answer_start": [99]}}
            ),
            [],
            [f"{C} ⟦{B}⟧"],
        ),
    ],
)
def test_check_shows_how_users_files_are_read(sets, tmp_path, kind, name, content, overrides, expected):
    text = shown(sets, tmp_path, kind, name, content, *overrides)
    assert [part for part in expected if part not in text] == [], text


def test_every_piece_and_the_frame_can_be_trained(sets, tmp_path):
    own = (sets, tmp_path, "tagging", "a.conll", f"{A}s B-X\n{B} O\n")
    assert f"[CLS] ⟦{A}/B-X⟧ ##s ⟦{B}/O⟧ [SEP]" in shown(*own)
    assert f"⟦[CLS]/O⟧ ⟦{A}/B-X⟧ ⟦##s/B-X⟧ ⟦{B}/O⟧ ⟦[SEP]/O⟧" in shown(
        *own, "data.every_piece=true", "data.edge_tag=O"
    )


def test_nemos_parallel_files_give_tags_and_a_smaller_stride_more_windows(sets, tmp_path):
    (tmp_path / "labels.txt").write_text("B-X O\n")
    assert f"⟦{A}/B-X⟧" in shown(
        sets, tmp_path, "tagging", "text.txt", f"{A} {B}\n", f"data.train.targets={tmp_path}/labels.txt"
    )
    batches = [
        show_batch([*settings(sets, "spans", *more), f"run_dir={tmp_path}/run"], 1)
        for more in ([], ["data.stride=1"])
    ]
    assert "⟦" in batches[0] and batches[0] != batches[1]


@pytest.mark.parametrize(
    ("kind", "name", "content", "overrides", "message"),
    [
        (
            "classification",
            "a.csv",
            "text,kind\na,b\n",
            [],
            "a.csv, line 1: there is no column 'label'. Give data.columns.label",
        ),
        ("classification", "a.csv", "text,label\na,x\nb, \n", [], "a.csv, line 3: the label is empty"),
        ("classification", "a.csv", "text,label\na,x\nb,x\n", [], "every label is 'x'"),
        (
            "classification",
            "a.csv",
            "text,label\na,x\nb,z\n",
            ["data.labels=[x,y]"],
            "a.csv, line 3: the label 'z' is none of",
        ),
        (
            "classification",
            "a.csv",
            "text,label\na,.5\nb,2\nc,n/a\n",
            [],
            "a.csv, line 4: the label 'n/a' is no number",
        ),
        (
            "classification",
            "a.jsonl",
            '{"text": "a", "label": [["x"], "y"]}',
            [],
            "a.jsonl, line 1: the label is",
        ),
        ("classification", "a.csv", "text,label\n", [], "a.csv has no examples"),
        ("classification", "a.csv", "text,label\n,x\n ,y\n", [], "a.csv: every text is empty"),
        (
            "classification",
            "a.csv",
            "text,label\na,x\nb,y\nc,X.\n",
            [],
            "line 4: the label 'X.' is also spelt 'x'",
        ),
        ("tagging", "a.conll", "a B-X\nb O\n\nc B-x\n", [], "line 4: the tag 'B-x' is also spelt 'B-X'"),
        (
            "classification",
            "a.csv",
            "text,label\na,x\nb,y\n",
            ["duration.patience=2"],
            "duration.patience counts validations",
        ),
        (
            "classification",
            "a.csv",
            "text,label\na,x\nb,y\n",
            ["data.max_length=99"],
            "data.max_length (99) is above",
        ),
        (
            "tagging",
            "a.jsonl",
            '{"tokens": ["a", "b"], "tags": ["O"]}',
            [],
            "a.jsonl, line 1: there are 2 words and 1 tags",
        ),
        ("tagging", "a.conll", "a O\nb\n", [], "a.conll, line 2: 'b' has 1 cell"),
        ("tagging", "a.conll", "a O\nb B-X\n\nc 0\n", [], "a.conll, line 4: the tag '0' is not O"),
        (
            "spans",
            "a.csv",
            "question,context,answers\nq,a b,b\nq,a b,c\n",
            [],
            "a.csv, line 3: the answer 'c' is not in its context",
        ),
        (
            "spans",
            "a.json",
            '{"data": [{"paragraphs": [{"context": "a"}]}]}',
            [],
            "a.json, item 1: there is no 'qas'",
        ),
    ],
)
def test_bad_input_names_the_file_and_the_row(sets, tmp_path, kind, name, content, overrides, message):
    with pytest.raises(ValueError) as caught:
        shown(sets, tmp_path, kind, name, content, *overrides)
    assert caught.value.is_user_error and message in str(caught.value)
