import csv
import gzip
import io
import json
import tracemalloc

import numpy as np
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from megalith.eval import Scorer, score_file, write_rows
from tests.indexed_data.test_tables import TEXTS, WAYS

ONE = '{"pred": "x", "label": "x"}\n'
TWO = ONE + '{"pred": "y\u2028y", "label": ["z"]}\n'
DATASET = json.dumps(
    {
        "data": [
            {"paragraphs": [{"qas": [{"id": "1", "answers": [{"text": "x"}]}, {"id": "2", "answers": []}]}]}
        ]
    }
)

# Each holds one right and one wrong prediction.
SINGLE_FILES = [
    ("p.jsonl", TWO),
    ("p.jsonl", "\ufeff\n" + TWO.replace("\n", "\r\n \r\n\ufeff")),
    ("p.jsonl", TWO.replace("\n", "\r")),
    ("p.jsonl", TWO.encode("utf-16")),
    ("p.jsonl", TWO.encode("utf-32")),
    ("p.jsonl", TWO.encode("utf-16-le")),
    ("p.CSV.gz", gzip.compress(b"pred,label\nx,x\ny," + b"z" * 200_000, mtime=0)),
    ("p.jsonl", TWO.replace(', "', ',\n  "')),
    ("p.jsonl", '{"pred": 1.50, "label": "1.50"}\n{"pred": true, "label": [0]}'),
    ("p.json", '[{"Prediction": "x", "answers": {"text": ["x"]}}, {"Prediction": NaN, "answers": []}]'),
    ("p.json", '{"data": [\n{"pred": "x", "label": "x"},\n{"pred": "x", "label": "y"}]}'),
    ("p.out", TWO),
    ("p.out", "pred\tlabel\nx\tx\ny\tz\n"),
    ("p.csv", '\ufeffpred,label\r\n"x,\r\n""y""","x,\r\n""y"""\r\n\r\ny;\u2028,z\r\n'),
    ("p.csv", "sep=;\nPredictions\n ID ;Pred;Label;\n1;x, y;x, y;\n;;;\n2;y;z;\n"),
    ("p.csv", 'pred, label\nx, "x"\npred, label\ny, z'),
    ("p.csv", "pred,label\nx,\"['w', 'x']\"\n[],[]\n"),
    ("p.csv", "pred,label\n,\nx,x\ny,z\n"),
    ("p.tsv", 'pred\tlabel\n"x\t"x\ny"\tz\n'),
    ("p.tsv", 'pred\tlabel\n"x\ty"\t"x\ty"\ny\t"z\nz"\n'),
    ("p.tsv", "pred;label\nx;x\ny;z\n"),
    ("p.jsonl", '{"pred": "x\\ufffd", "label": "x\\ud83d"}\n{"pred": "y", "label": "z"}'),
    ("p.json", '{"model": "m", "predictions": [{"pred": "x", "label": "x"}, {"pred": "y", "label": "z"}]}'),
]


@pytest.mark.parametrize(("name", "content"), SINGLE_FILES, ids=lambda value: repr(value)[:20])
def test_files_with_both_columns(report, name, content):
    by_name = report(f"{name} --metric exact_string_match", {name: content})
    assert (by_name["exact_string_match"], by_name["total"]) == (0.5, 2)


@pytest.mark.parametrize("text", [TWO, "pred, label\nx, x\ny, z\n", 'pred\tlabel\n"x\t"x\ny"\tz\n'])
def test_standard_input(report, text):
    assert report("-", stdin=text)["exact_match"] == 50


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.json", '{"2": "y", "1": "x"}'),
        ("p.json", '[{"id": 2, "prediction_text": "y"}, {"id": 1, "prediction_text": "x"}]'),
        ("p.json", '["x", "y"]'),
        (
            "nbest.json",
            '{"2": [{"text": "y"}], "1": [{"text": "", "probability": 1e-3}, {"text": "x", "probability": 0.9}]}',
        ),
        ("p.csv", "id,pred,label\n2,y,y\n1,x,unused\n"),
        ("p.csv", "Predictions, second run\nid,pred\n2,y\n1,x\n"),
        ("p.txt", "x\ny\n\n"),
        ("p.txt", "x\ry\r"),
    ],
)
def test_predictions_against_a_dataset(report, name, content):
    result = report(f"{name} --references dev.json", {name: content, "dev.json": DATASET})
    assert (result["HasAns_exact"], result["NoAns_exact"], result["total"]) == (100, 0, 2)


def test_missing_predictions_score_zero_even_without_an_answer(report):
    result = report("p.json --references dev.json", {"p.json": '{"1": "x", "9": ""}', "dev.json": DATASET})
    assert (result["exact_match"], result["missing"], result["total"]) == (50, 1, 2)
    assert "1 of 2 examples have no prediction" in result["stderr"]
    assert "not scored: '9'" in result["stderr"]


def test_nothing_inside_a_line_of_text_shifts_a_row(report):
    lines = ["a\u2028b", "", "c\x85d\x0ce\rf", "g;h,i", "[CLS] j"]
    files = {"p.txt": "\ufeff" + "\r\n".join(lines), "r.txt": "\n".join(lines) + "\n"}
    result = report("p.txt --references r.txt --metric exact_string_match", files)
    assert (result["exact_string_match"], result["total"], result["stderr"]) == (1, 5, "")


def test_a_blank_last_line_without_a_partner_is_left_out(report):
    result = report("p.txt --references r.txt", {"p.txt": "x\n", "r.txt": "x\n\n"})
    assert result["total"] == 1
    assert "r.txt, line 2 and all after it are blank" in result["stderr"]


def test_format_options_override_detection(report):
    files = {"p.csv": "pred,label\nx\n", "r.json": "pred,label\ny\n"}
    result = report("p.csv --references r.json --format text --references-format text", files)
    assert (result["exact_match"], result["total"]) == (50, 2)


def test_fields_can_be_named(report):
    files = {
        "p.jsonl": [{"id": 2, "out": "w", "pred": "y"}, {"id": 1, "out": "x", "pred": "w"}],
        "r.csv": "key,asked,gold\n1,first,x\n2,second,y\n",
    }
    flags = "--pred-field out --label-field gold --id-field key --input-field asked"
    assert report(f"p.jsonl --references r.csv {flags} --worst 5", files)["worst"] == [
        {"example": 2, "id": "2", "input": "second", "label": ["y"], "pred": "w", "exact_match": 0, "f1": 0}
    ]


CELLS = st.text('ab ,;"\t\n\u2028é', max_size=5)


@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_tables_round_trip(tmp_path_factory, pairs, delimiter):
    table = io.StringIO()
    rows = [("id", "pred", "label"), *((i, *pair) for i, pair in enumerate(pairs))]
    csv.writer(table, delimiter=delimiter).writerows(rows)
    folder = tmp_path_factory.getbasetemp()
    (folder / "table.csv").write_bytes(table.getvalue().encode())
    score_file(folder / "table.csv", per_example=folder / "rows.jsonl", empty_rows="score")
    read = map(json.loads, (folder / "rows.jsonl").read_text().splitlines())
    assert [(row["pred"], *row["label"]) for row in read] == pairs


ANSWERS = st.lists(st.text("ab '\"\\,.[]{}()\né", min_size=1, max_size=30) | st.just("..."), max_size=5)


@given(ANSWERS)
def test_answers_in_a_cell_as_numpy_python_and_json_spell_them(tmp_path_factory, answers):
    starts, objects = np.arange(len(answers), dtype=np.int32), np.array(answers, dtype=object)
    squads = [{"answer_start": 0, "text": text} for text in answers]
    cells = [
        objects,
        np.array(answers),
        repr(np.array(answers)),
        list(np.array(answers)),
        squads,
        np.array(squads),
    ]
    cells += [{"text": objects, "answer_start": starts}, {"text": answers}, json.dumps({"text": answers})]
    folder = tmp_path_factory.getbasetemp()
    with (folder / "cells.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("pred", "answers"), *(("x", cell) for cell in cells)])
    score_file(folder / "cells.csv", per_example=folder / "rows.jsonl")
    assert [json.loads(row)["label"] for row in (folder / "rows.jsonl").read_text().splitlines()] == [
        answers
    ] * 9


def test_a_cell_that_only_looks_like_answers_is_text(report):
    cells = ['"{""name"": ""x""}"', "[1]", "['x", "array(s)"]
    files = {"p.csv": "pred,label\n" + "".join(f"{cell},{cell}\n" for cell in cells)}
    assert report("p.csv --metric exact_string_match", files)["exact_string_match"] == 1


def test_run_glues_results_against_a_parquet_file(report):
    table = io.BytesIO()
    parquet.write_table(
        pyarrow.table({"sentence": list("abcd"), "label": [1, 0, 0, 1], "idx": range(4)}), table
    )
    files = {
        "predict_results_sst2.txt": "index\tprediction\n0\t1\n1\t0\n2\t1\n3\t1\n",
        "dev.parquet": table.getvalue(),
    }
    result = report("predict_results_sst2.txt --references dev.parquet --metric accuracy", files)
    assert (result["accuracy"], result["total"]) == (0.75, 4)


@pytest.mark.parametrize("name", ["p.jsonl", "p.json", "p.tsv"])
def test_one_file_is_streamed(tmp_path, name):
    rows = [{"pred": f"{i} {'x' * 9000}", "label": f"{i}"} for i in range(400)]
    texts = {
        "p.jsonl": "\n".join(map(json.dumps, rows)),
        "p.json": json.dumps(rows, indent=1),
        "p.tsv": "\n".join(map("\t".join, [rows[0], *map(dict.values, rows)])),
    }
    (path := tmp_path / name).write_text(texts[name])
    tracemalloc.start()
    try:
        assert score_file(path, worst=3)["total"] == len(rows)
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 4
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", WAYS)
def test_every_table_that_training_reads_is_read_alike(tmp_path, name):
    content = WAYS[name]
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    write_rows(tmp_path / "p.jsonl", [{"pred": text} for text in TEXTS])
    # A bare list of texts has no field to name.
    fields = {} if name == "texts.json" else {"label": "text"}
    scores = score_file(
        tmp_path / "p.jsonl", tmp_path / name, scorer=Scorer("exact_string_match"), fields=fields
    )
    assert (scores["exact_string_match"], scores["total"]) == (1, len(TEXTS))


@pytest.mark.parametrize(
    ("arguments", "content", "message"),
    [
        ("p.jsonl", "", "p.jsonl is empty"),
        ("p.jsonl", "\n\n", "p.jsonl has no rows"),
        ("p.jsonl", ONE + '\n{"pred": "x', "p.jsonl, line 3: this is not a complete JSON object"),
        (
            "p.jsonl",
            '{"pred": "x"\n' + ONE,
            "p.jsonl, line 1: this is not a complete JSON object (Expecting ',' delimiter: column 13",
        ),
        pytest.param("p.jsonl", ONE + "[" * 100_000, "line 2: this JSON is nested", id="nested"),
        ("p.jsonl", ONE + "[1]", "line 2: expected an object"),
        ("p.jsonl", ONE + '{"pred": "x"}', "line 2: no field 'label'"),
        ("p.jsonl", ONE + '{"pred": ["x"], "label": "x"}', "line 2: 'pred' is ['x']"),
        ("p.jsonl", ONE + '{"pred": "x", "label": null}', "line 2: 'label' is null"),
        ("p.jsonl", ONE.encode() + b'{"pred": "\xe9"}', "line 2: the byte 0xe9 is not UTF-8"),
        ("p.jsonl", ONE + "\0", "line 2: a zero byte"),
        ("p.parquet", ONE, "not a whole Parquet file"),
        ("p.csv", "pred,label\nx,['a' 'b' ... 'y' 'z']", "line 2: NumPy shortened a list"),
        ("p.jsonl --bootstrap 100000000000", ONE, "up to 1,000,000"),
        ("p.jsonl --metric f1 --num-classes 100000000000", ONE, "at most 1,048,576"),
        ("p.jsonl", gzip.compress(ONE.encode(), mtime=0)[:-9], "cut short"),
        ("p.jsonl", '{"pred": "x"}', "--references"),
        ("p.jsonl", '{"pred": "x", "answer": "x", "target": "y"}', "choose one with --label-field"),
        ("p.jsonl --id-field key", ONE, "no field 'key' in p.jsonl"),
        (
            "p.jsonl --metric accuracy",
            ONE + '{"pred": 1, "label": 1}',
            "line 1: the label 'x' is not an integer",
        ),
        ("p.csv", "id,pred,label\n7,x,x\n7,y,y\n", "line 3: the id '7' is a duplicate of that at line 2"),
        ("p.csv", "pred,label\nx,x\nx,y,z\n", "line 3: the row has 3 cells"),
        ("p.csv", 'pred,label\nx,"x\ny,y\n', "line 2: the row cannot be read"),
        ("p.csv", "x,x\n", "no header"),
        ("p.csv", "pred,label,label\nx,x,y\n", "rename one"),
        ("p.txt", "x\n", "--references FILE"),
        ("p.txt --references dev.json", "x\n", "dev.json has 2 rows but p.txt has 1"),
        ("p.txt --references dev.json", "x\ny\n\nz\n", "p.txt has 4 rows but dev.json has 2, so line 3"),
        ("p.txt --references absent.txt", "x\n", "absent.txt cannot be read (No such file"),
        ("p.txt --references .", "x\n", ". cannot be read (Is a directory"),
        ("p.json --references dev.json", '{"1": "x",\n"1": "y"}', "p.json: the id or key '1' occurs twice"),
        ("p.json --references dev.json", '{"8": "x"}', "no id in common"),
        ("p.json", '{"data": [{"paragraphs": [{}]}]}', "article 1: there is no 'qas'"),
    ],
)
def test_bad_files_get_one_message(run, arguments, content, message):
    result = run(arguments, {arguments.split()[0]: content, "dev.json": DATASET})
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize(
    ("references", "metric", "expected"),
    [
        ([{"target": " a "}, {"target": "b\n"}], "exact_string_match", 2),
        ([{"answer": "<think>c</think>a"}, {"answer": "b"}], "exact_string_match", 2),
        (
            [
                {
                    "messages": [
                        {"role": "assistant", "content": text},
                        {"from": "gpt", "value": "c", "train": False},
                    ]
                }
                for text in "ab"
            ],
            "exact_string_match",
            2,
        ),
        ([{"t": {"de": "a"}}, {"t": {"de": "b"}}], "exact_string_match --label-field t.de", 2),
        ([{"completion": "a", "label": "1"}] * 2, "exact_string_match", "choose one with --label-field"),
        ([{"gold_label": "a", "answer": "x"}] * 2, "accuracy", "choose one with --label-field"),
        ([{"label": "a", "score": "1"}, {"label": "b", "score": "2"}], "accuracy", 2),
        ([{"label": "B."}, {"label": "b"}], "accuracy", "is also spelt 'B.'"),
        ([{"label": "A."}, {"label": "1"}], "accuracy --class-labels a,b", 2),
        ([{"label": "a"}, {"label": "a|b"}], "accuracy", "seems to be several labels"),
    ],
)
def test_references_mean_what_they_do_to_test(run, references, metric, expected):
    files = {"p.jsonl": [{"pred": "a"}, {"pred": "b"}], "r.jsonl": references}
    result = run(f"p.jsonl --references r.jsonl --json --metric {metric}", files)
    if isinstance(expected, str):
        assert result.exit_code == 2 and expected in result.stderr
    else:
        scores = json.loads(result.stdout)
        assert (scores[metric.split()[0]], scores["total"]) == (1, expected)
