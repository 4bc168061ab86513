import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from megalith.eval.cli import command

ROWS = [
    {"input": "Who?", "pred": "old keeper", "label": ["keeper", "she"]},
    {"input": "What?", "pred": "a map", "label": "Map"},
    {"input": "Why?", "pred": "[red]fog\x1b", "label": []},
]
FILES = {"p.jsonl": ROWS}


def system(right):
    return [{"pred": "x" if is_right else "y", "label": "x"} for is_right in right]


def test_the_table(run):
    assert run("p.jsonl --worst 1", FILES).stdout == (
        "Metric: squad, by the rules of v2.0\n"
        "Normaliser: auto (English rules, but characters for scripts without spaces)\n\n"
        "            exact_match      f1  total\n"
        "all              33.333  55.556      3\n"
        "has answer       50.000  83.333      2\n"
        "no answer         0.000   0.000      1\n\n"
        "Worst examples\n\n"
        "example 3: exact_match 0, f1 0\n"
        "  input  'Why?'\n"
        "  pred   '[red]fog\\x1b'\n"
        "  label  []\n"
    )


def test_worst_examples_are_ordered_and_leave_out_right_ones(report):
    assert [row["example"] for row in report("p.jsonl --worst 9", FILES)["worst"]] == [3, 1]
    result = report("p.csv --metric pearson_corr_coef --worst 2", {"p.csv": "pred,label\n1,2\n5,1\n3,1\n"})
    assert [row["absolute_error"] for row in result["worst"]] == [4, 2]


def test_per_example_scores(report):
    report("p.jsonl --per-example out.jsonl", FILES)
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    assert [row["f1"] for row in rows] == pytest.approx([200 / 3, 100, 0])
    assert [row["input"] for row in rows] == ["Who?", "What?", "Why?"]


def test_no_per_example_file_is_left_after_an_error(run):
    assert run("p.jsonl --per-example out.jsonl", {"p.jsonl": [*ROWS, {}]}).exit_code == 2
    assert [path.name for path in Path().iterdir()] == ["p.jsonl"]


def test_intervals_agree_with_the_normal_approximation(report):
    files = {"p.jsonl": system([True] * 700 + [False] * 300)}
    first, again, other = (
        report(f"p.jsonl --bootstrap 2000 --seed {s}", files)["bootstrap"] for s in (1, 1, 2)
    )
    margin = 196 * math.sqrt(0.7 * 0.3 / 1000)
    assert first["intervals"]["f1"] == pytest.approx([70 - margin, 70 + margin], abs=0.3)
    assert first == again
    assert first["intervals"] != other["intervals"]


def test_a_comparison_is_paired(report, run):
    # Apart, the two intervals overlap almost wholly; but the new system is never the worse one.
    files = {
        "new.jsonl": system([True] * 210 + [False] * 190),
        "old.jsonl": system([True] * 200 + [False] * 200),
    }
    comparison = report("new.jsonl --compare old.jsonl", files)["comparison"]
    assert (comparison["scores"]["f1"], comparison["difference"]["f1"]) == (50, 2.5)
    assert comparison["intervals"]["f1"] == pytest.approx([1, 4], abs=0.3)
    assert comparison["p_values"]["f1"] < 0.01
    assert "52.500  50.000      +2.500" in run("new.jsonl --compare old.jsonl").stdout
    assert report("new.jsonl --compare new.jsonl")["comparison"]["p_values"]["f1"] == 1


def test_a_comparison_pairs_by_id_and_counts_what_is_missing(report):
    files = {"a.json": '{"1": "x", "2": "w"}', "b.json": '{"2": "y"}', "r.json": '{"1": "x", "2": ["y"]}'}
    result = report("a.json --references r.json --compare b.json --worst 1", files)
    assert (result["missing"], result["comparison"]["scores"]["missing"]) == (0, 1)
    assert result["worst"][0]["other"] == {"pred": "y", "exact_match": 100, "f1": 100}


def test_classification_options(report, run):
    files = {"p.csv": "pred,label\nno,no\nno,no\nno,yes\nperhaps,no\n"}
    found = report("p.csv --metric accuracy --labels-are-strings --average macro --bootstrap 20", files)
    assert (found["accuracy"], found["unknown_predictions"]) == (pytest.approx(1 / 3), 1)
    assert found["bootstrap"]["intervals"]["accuracy"][0] < 1 / 3
    listed = report("p.csv --metric accuracy --class-labels no,yes,perhaps")
    assert (listed["accuracy"], listed["unknown_predictions"]) == (0.5, 0)
    assert "Unknown predictions: 1" in run("p.csv --metric f1 --class-labels no,yes").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("p.jsonl --average micro", "--average has no meaning for --metric squad"),
        ("p.jsonl --metric exact_string_match --language en", "--language has no meaning"),
        ("p.jsonl --metric f1 --class-labels a,b --num-classes 3", "--num-classes is 3, but --class-labels"),
        ("p.jsonl --seed 1", "--seed has no effect without --bootstrap or --compare"),
        ("p.jsonl --references-format csv", "without --references"),
        ("p.jsonl --per-example p.jsonl", "a file of their own"),
        ("p.jsonl --per-example p.jsonl/out", "p.jsonl/out cannot be written"),
        ("p.jsonl --per-example .", "not a regular file"),
        ("p.jsonl --pair-by id", "--pair-by has no effect without --references or --compare"),
        ("p.jsonl --squad-version 1.1", "set --squad-version to 2.0"),
        ("p.jsonl --compare other.jsonl", "other.jsonl, line 1 has the label ['x'], but p.jsonl, line 1"),
        ("- --references -", "only one file"),
    ],
)
def test_mistakes(run, arguments, message):
    result = run(arguments, FILES | {"other.jsonl": [row | {"label": "x"} for row in ROWS]})
    assert result.exit_code == 2
    assert message in result.stderr


def python(*arguments, stdin=""):
    return subprocess.run(
        [sys.executable, *arguments], input=stdin, text=True, capture_output=True, timeout=60
    )


@pytest.mark.parametrize("module", [["megalith.eval"], ["megalith", "eval"]])
def test_scoring_imports_nothing_heavy(module):
    result = python("-X", "importtime", "-m", *module, "-", "--json", stdin='{"pred": "x", "label": "x"}')
    assert json.loads(result.stdout)["f1"] == 100
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"numpy", "torch", "torchmetrics", "sacrebleu", "rouge_score"})


def test_classes_and_numbers_are_scored_without_torch():
    names = ["accuracy", "f1", "binary_f1", "pearson_corr_coef", "spearman_corr_coef"]
    code = f"import sys, megalith.eval as e; [e.Scorer(n).score(['0', '1'], ['0', '1']) for n in {names}]"
    assert python("-c", f"{code}; print('torch' in sys.modules)").stdout == "False\n"


def test_the_module_reports_mistakes_by_itself():
    result = python("-m", "megalith.eval", "-", stdin='{"pred": ')
    assert result.returncode == 2
    assert result.stderr.startswith("Error: standard input, line 1: this is not a complete JSON object")


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_the_module_reports_a_full_standard_output():
    with Path("/dev/full").open("w") as full:
        result = subprocess.run(
            [sys.executable, "-m", "megalith.eval", "-"],
            input=b'{"pred": "x", "label": "x"}',
            stdout=full,
            stderr=subprocess.PIPE,
            timeout=60,
        )
    assert result.returncode == 2
    assert result.stderr == b"Error: standard output cannot be written: No space left on device\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "options", ["--worst 5 --compare \x1b[2J.csv", "--metric f1", "--per-example \x1b[2J.csv"]
)
def test_control_characters_do_not_reach_the_terminal(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    Path("\x1b[2J.csv").write_text("id,input,pred,label\n\x07,\x9b,\x1b]0;x,['\\\x1b']\n", "utf-8")
    result = CliRunner().invoke(
        command, ["\x1b[2J.csv", *options.split()], color=True, catch_exceptions=False
    )
    assert "\\x1b[2J.csv" in result.output
    assert result.output.replace("\n", "").isprintable()
