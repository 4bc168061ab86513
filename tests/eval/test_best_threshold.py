import json
import math
from pathlib import Path

import pytest

from megalith.eval import EvalError, Scorer

# Stored, since transformers 5 has no squad_metrics. Scores tie, and are listed in another order than the questions.
CASES = json.loads(Path(__file__).with_name("best_threshold.json").read_text())["cases"]
ROWS = [
    {"id": "a", "pred": "", "best_span": "fox", "label": "fox", "no_answer_score": 1.5},
    {"id": "b", "pred": "", "best_span": "den", "label": [], "no_answer_score": 3},
]
BARE = [{key: row[key] for key in ("id", "pred", "label")} for row in ROWS]


@pytest.mark.parametrize("case", CASES)
def test_every_way_in_matches_transformers(report, case):
    ids, scores = list(case["scores"]), list(case["scores"].values())
    spans, answers = ([case[key][int(i)] for i in ids] for key in ("spans", "answers"))
    files = {
        "rows.jsonl": [
            {"pred": "", "best_span": span, "label": label, "no_answer_score": score}
            for span, label, score in zip(spans, answers, scores, strict=True)
        ],
        "p.json": json.dumps(dict(enumerate(case["spans"]))),
        "r.json": json.dumps(dict(enumerate(case["answers"]))),
        "na.json": json.dumps(case["scores"]),
    }
    scorer = Scorer(best_threshold=True)
    for found in (
        report("rows.jsonl", files),
        report("p.json --references r.json --no-answer-scores na.json"),
        scorer.score(spans, answers, no_answer_scores=scores),
        scorer.score([""] * len(ids), answers, no_answer_scores=scores, best_spans=spans),
    ):
        assert {key: found[key] for key in case["expected"]} == pytest.approx(case["expected"])


def test_the_table_and_a_comparison(run, report):
    lines = run("p.jsonl --compare p.jsonl --bootstrap 3", {"p.jsonl": ROWS}).stdout.splitlines()
    words = [" ".join(line.split()) for line in lines]
    assert {"all 50.000 50.000 2", "at best threshold 100.000 100.000 2", "best threshold 1.5 1.5"} <= set(
        words
    )
    assert any(line.startswith("best_f1 100.000 100.000 +0.000") for line in words)
    assert "no best threshold" in report("p.jsonl --compare q.jsonl", {"q.jsonl": BARE})["stderr"]


def test_a_missing_prediction_scores_nothing_at_any_threshold(report):
    assert report("p.jsonl", {"p.jsonl": [ROWS[0], ROWS[1] | {"pred": None}]})["best_f1"] == 50


def test_a_run_can_monitor_it_even_after_diverging():
    scorer = Scorer(best_threshold=True)
    scores = scorer.score(["a", "b"], ["a", "b"], no_answer_scores=[math.nan, -math.inf])
    assert scorer.keys[-1] == "best_f1"
    assert all(map(math.isfinite, scores.values()))
    with pytest.raises(EvalError, match="one entry for each"):
        scorer.score(["a"], ["a"])
    with pytest.raises(EvalError, match="best_threshold=True"):
        Scorer().score(["a"], ["a"], no_answer_scores=[0])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([ROWS[0], BARE[1]], "", "p.jsonl, line 2: no field 'no_answer_score'"),
        ([BARE[0], ROWS[1]], "", "p.jsonl, line 2: this row has a 'no_answer_score'"),
        ([ROWS[0] | {"no_answer_score": "high"}], "", "line 1: the no-answer score is 'high'"),
        (BARE, "--no-answer-scores na.json", "p.jsonl, line 2: the id 'b' has no score in na.json"),
        ([{"pred": "x", "label": "x"}], "--no-answer-scores na.json", "p.jsonl has no ids"),
        (BARE, "--no-answer-scores na.json --metric bleu", "is for the metric squad"),
        (BARE, "--no-answer-scores na.json --compare p.jsonl", "one system's scores"),
        (BARE, "--no-answer-scores na.json --per-example na.json", "is an input"),
    ],
)
def test_mistakes(run, rows, options, message):
    result = run(f"p.jsonl {options}", {"p.jsonl": rows, "na.json": '{"a": 0.5}'})
    assert result.exit_code == 2
    assert message in result.stderr
