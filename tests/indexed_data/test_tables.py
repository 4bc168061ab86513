"""A table gives the same texts however it was saved."""

import csv
import gzip
import io
import json
import tracemalloc
from unittest.mock import patch

import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from megalith.indexed_data import (
    Column,
    DataError,
    IndexedDataset,
    preprocess,
    read_documents,
    read_inputs,
    read_table,
    read_texts,
)

TEXTS = ['Fog, "sea"; boat', "two\nlines\u2028é", "三"]
ROWS = [{"id": number, "text": text, "label": "x"} for number, text in enumerate(TEXTS)]
PAIR = [Column(["source"], "--source"), Column(["target"], "--target")]


def delimited(rows, header=("id", "text", "label"), **options):
    table = io.StringIO()
    csv.writer(table, **{"lineterminator": "\n"} | options).writerows(
        [header, *(row.values() for row in rows)]
    )
    return table.getvalue()


def as_parquet(rows, **options):
    file = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), file, **options)
    return file.getvalue()


@pytest.fixture
def saved(tmp_path):
    def saved(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return saved


CSV = delimited(ROWS)
WAYS = {
    "plain.csv": CSV,
    "WINDOWS.CSV": CSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "mac.csv": CSV.replace("\n", "\r"),
    "excel.csv": "sep=;\r\n"
    + delimited(ROWS, ("ID", " Text ", "Label"), delimiter=";", lineterminator="\r\n")
    + ";;\r\n",
    "titled.csv": "Text,,\nExported on Monday, at noon\n\n" + CSV,
    "quoted.csv": delimited(ROWS, quoting=csv.QUOTE_ALL),
    "pandas.csv": delimited(ROWS, ("", "text", "label")),
    "lone.csv": 'text\n"Fog, ""sea""; boat"\n"two\nlines\u2028é"\n""\n三\n',
    "joined.csv": delimited(ROWS[:1]) + "\ufeff" + delimited(ROWS[1:]),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "tabs.tsv": delimited(ROWS, delimiter="\t"),
    "unicode.txt": delimited(ROWS, delimiter="\t").encode("utf-16"),
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps([{"Text": text} for text in TEXTS], indent=2).encode("utf-8-sig"),
    "texts.json": json.dumps(TEXTS),
    "jq.json": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "columns.json": json.dumps({key: {row["id"]: row[key] for row in ROWS} for key in ROWS[0]}),
    "split.json": json.dumps(
        {"columns": [*ROWS[0]], "index": [0, 1, 2], "data": [[*row.values()] for row in ROWS]}
    ),
    "index.json": json.dumps({f"row {row['id']}": row for row in ROWS}),
    "table.json": json.dumps({"schema": {}, "data": ROWS}),
    "groups.parquet": as_parquet(ROWS, row_group_size=2),
    "UPPER.PARQUET": as_parquet([{"TEXT": text} for text in TEXTS]),
}


@pytest.mark.parametrize("name", WAYS)
def test_every_way_of_saving_gives_the_same_documents(saved, name):
    assert list(read_documents(saved(name, WAYS[name]))) == TEXTS


CELLS = st.text('ab ,;|"\t\n\u2028é', min_size=1, max_size=5).map("x{}".format)


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4),
    st.sampled_from(",;\t|"),
    st.sampled_from(["\n", "\r\n"]),
)
def test_any_pairs_survive(tmp_path_factory, pairs, separator, ending):
    rows, folder = (
        [dict(zip(("source", "target"), pair, strict=True)) for pair in pairs],
        tmp_path_factory.getbasetemp(),
    )
    table = delimited(rows, rows[0], delimiter=separator, lineterminator=ending).encode()
    for name, content in {
        "p.csv": table,
        "p.json": json.dumps(rows).encode(),
        "p.parquet": as_parquet(rows),
    }.items():
        (folder / name).write_bytes(content)
        assert list(zip(*read_texts(folder / name, PAIR), strict=True)) == pairs


def test_quotes_and_separators_that_are_only_text(saved):
    assert read_texts(saved("glue.tsv", 'source\ttarget\na\t"b\nc\td"\n'), PAIR) == [["a", "c"], ['"b', 'd"']]
    assert list(read_documents(saved("lone.csv", "text\nfog, sea\nboat; gull\n"))) == [
        "fog, sea",
        "boat; gull",
    ]
    assert list(read_documents(saved("prose.txt", "Hello, text\nfog, sea\n"))) == ["Hello, text", "fog, sea"]
    assert list(read_documents(saved("long.csv", "id,text\n1," + "x" * 200_000))) == ["x" * 200_000]


def test_numbers_gaps_and_nested_columns(saved):
    rows = [
        {"translation": {"en": "a", "de": None}, "label": 1},
        {"translation": {"en": "b", "de": "c"}, "label": 0},
    ]
    columns = [Column([name], "--column") for name in ("translation.en", "translation.de", "label")]
    for path in (saved("t.parquet", as_parquet(rows)), saved("t.jsonl", "\n".join(map(json.dumps, rows)))):
        assert read_texts(path, columns) == [["a", "b"], ["", "c"], ["1", "0"]]
        with pytest.raises(DataError, match=r"1: 'translation' holds .* no text.*\.txt"):
            read_inputs(path, Column(["translation"], "--column"))


@pytest.mark.parametrize("split", [None, str.split])
def test_a_list_is_ready_split_sentences(saved, tmp_path, split):
    rows = [{"text": ["a b", "", "c"]}, {"text": []}, {"text": ["d"]}]
    for path in (saved("c.jsonl", "\n".join(map(json.dumps, rows))), saved("c.parquet", as_parquet(rows))):
        (written,) = preprocess(
            path,
            tmp_path / "out",
            lambda texts: [[*t.encode()] for t in texts],
            vocab_size=128,
            eod_id=33,
            split_sentences=split,
        )
        dataset = IndexedDataset(written.prefix)
        assert [bytes(dataset[i].tolist()) for i in range(len(dataset))] == [b"a b", b"c!", b"d!"]
        assert dataset.document_index.tolist() == [0, 2, 3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "t.csv",
            "A title\nid,body\n1,a\n",
            "line 2: there is no column 'text'. Give --json-keys one of its columns: 'id', 'body'",
        ),
        ("t.csv", "id,kind,body\n1,text,a\n2,text,b\n", "line 1: there is no column 'text'"),
        ("t.csv", "Text,TEXT\na,b\n", "'Text' and 'TEXT' could each be meant"),
        ("t.csv", 'id,text\n1,"a\nb"\n2,c,d\n', "line 4: the row has 3 cells, but the header has 2"),
        ("t.csv", 'id,text\n1,"a\n2,b\n', "line 2: the row cannot be read"),
        ("t.csv", "id,text\n1,café\n".encode("cp1252"), "line 2: the byte 0xe9 is not UTF-8"),
        ("t.csv.gz", gzip.compress(CSV.encode())[:-9], "cut short"),
        ("t.parquet", as_parquet([{"body": "a"}]), "there is no column 'text'.*'body'"),
        ("t.parquet", as_parquet(ROWS)[:-9], "not a whole Parquet file"),
        ("t.bin", as_parquet(ROWS), r"end a Parquet file's name in \.parquet"),
    ],
    ids=range(10),
)
def test_bad_tables_are_named(saved, name, content, message):
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        list(read_documents(saved(name, content)))


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.jsonl", "unnamed", "t.parquet"])
def test_only_a_few_documents_are_held_at_once(saved, monkeypatch, name):
    monkeypatch.setattr("megalith.indexed_data._common.text_files._HEAD_CHARACTERS", 1 << 18)
    monkeypatch.setattr("megalith.indexed_data._common.parquet_files._BYTES_AT_ONCE", 1 << 17)
    rows = [{"id": number, "text": f"{number}" + "x" * 100_000, "label": "x"} for number in range(40)]
    writers = {
        "t.csv": delimited,
        "t.tsv": lambda rows: delimited(rows, delimiter="\t"),
        "t.parquet": as_parquet,
    }
    path = saved(name, writers.get(name, lambda rows: "\n".join(map(json.dumps, rows)))(rows))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_documents(path)) == len(rows)
        assert tracemalloc.get_traced_memory()[1] < 2_500_000
    finally:
        tracemalloc.stop()


@given(
    rows=st.lists(
        st.fixed_dictionaries(
            {"text": st.text(max_size=30), "n": st.none() | st.floats(allow_nan=False, allow_infinity=False)}
        ),
        max_size=8,
    ),
    indent=st.sampled_from([None, 1]),
)
def test_an_array_is_streamed_however_long_it_and_its_lines_are(tmp_path_factory, rows, indent):
    file = tmp_path_factory.getbasetemp() / "array.json"
    file.write_text(json.dumps(rows, indent=indent))
    with (
        patch("megalith.indexed_data._common.text_files._HEAD_CHARACTERS", 7),
        patch("megalith.indexed_data._common.json_files._CHARACTERS_AT_ONCE", 1),
        patch("megalith.indexed_data._common.json_files.LONGEST_LINE", 500),
    ):
        found = [row.values for row in read_table(file, [Column(["text"], ""), Column(["n"], "")])]
    assert found == [[row["text"], row["n"]] for row in rows]
