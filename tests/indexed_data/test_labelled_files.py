"""CoNLL, SQuAD's JSON, and tables whose columns have only numbers."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from megalith.indexed_data import (
    Column,
    DataError,
    column_names,
    read_conll,
    read_squad,
    read_table,
    read_text,
)

FIRST, LAST = Column(["0"], "--text"), Column(["-1"], "--label")
UNIVERSAL = "# text = al\n" + "".join(
    f"{n}\t{w}\t_\t{t}" + "\t_" * 6 + "\n" for n, w, t in map(str.split, ["1-2 al _", "1 a ADP", "2 el DET"])
)


def written(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    ("text", "sentences"),
    [
        (
            "\ufeff-DOCSTART- -X- O\r\n\r\nEU NNP B-ORG\r\n# SYM O\r\n\r\n\r\nno DT O",
            [[["EU", "#"], ["B-ORG", "O"]], [["no"], ["O"]]],
        ),
        ("word\ttag\nNew York\tB-LOC\n\t\n#\tO\n", [[["New York"], ["B-LOC"]], [["#"], ["O"]]]),
        (UNIVERSAL, [[["a", "el"], ["ADP", "DET"]]]),
    ],
)
def test_conll_in_its_usual_forms(tmp_path, text, sentences):
    assert [row.values for row in read_conll(written(tmp_path, "a", text))] == sentences


@pytest.mark.parametrize(
    ("name", "text", "header", "rows"),
    [
        ("a.tsv", 'a, b\t1\n"c\t0\n', False, [["a, b", "1"], ['"c', "0"]]),
        ("a.tsv", '\n"a\tb"\t1\r\n"c ""d"""\t0\r\n', False, [["a\tb", "1"], ['c "d"', "0"]]),
        ("a.csv", '"a, b",x,1\nc,y,0\n', False, [["a, b", "1"], ["c", "0"]]),
        ("a.txt", 'a, "b" 1\nc 0\n', False, [['a, "b"', "1"], ["c", "0"]]),
        ("a.tsv", "one, two\tthree\na, b\t1\n", True, [["a, b", "1"]]),
    ],
)
def test_columns_by_number(tmp_path, name, text, header, rows):
    assert [
        row.values for row in read_table(written(tmp_path, name, text), [FIRST, LAST], header=header)
    ] == rows


def test_a_row_without_a_header_must_be_as_wide_as_the_first(tmp_path):
    with pytest.raises(DataError, match="line 2: the row has 3 cells, but the first has 2"):
        list(read_table(written(tmp_path, "a.csv", "a,1\nb,c,0\n"), [FIRST, LAST], header=False))


def test_every_kind_of_table_tells_its_names(tmp_path):
    row, text = {"Text": "a", "b": {"c": 1}}, Column(["text"], "")
    parquet.write_table(pyarrow.Table.from_pylist([row]), tmp_path / "a.parquet")
    for file in (
        tmp_path / "a.parquet",
        written(tmp_path, "a.json", json.dumps([row])),
        written(tmp_path, "a.jsonl", f"{json.dumps(row)}\n" * 2),
    ):
        assert column_names(file, [text]) == ["Text", "b", "b.c"]
    names = column_names(written(tmp_path, "a.csv", "A title\nText;b\na;1\n"), [text])
    assert (names, text.find(names), LAST.find(names)) == (["Text", "b"], "Text", "b")


def test_squad_questions_and_whole_texts(tmp_path):
    asked = [
        {"id": "x", "question": "q", "answers": [{"text": "c"}], "is_impossible": True},
        {"question": "r"},
    ]
    file = written(
        tmp_path, "a.json", json.dumps({"data": [{"paragraphs": [{"context": "c", "qas": asked}]}]})
    )
    assert list(read_squad(file)) == [
        ("question x", ["q", "c", [], "x"]),
        ("item 1, question 2", ["r", "c", None, None]),
    ]
    assert read_text(written(tmp_path, "a.txt", "\ufeffa\r\n\r\nb\n")) == "a\n\nb\n"
