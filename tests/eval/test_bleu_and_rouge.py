import statistics
import sys
from itertools import zip_longest

import pytest

PREDICTIONS = ["The old keeper lit the lamp at dusk.", "Seventeen hinges had rusted", None, "a gull"]
LABELS = [
    ["The keeper lit the lamp at dusk.", "At dusk, the old keeper lit it."],
    ["Seventeen brass hinges had rusted away."],
    ["Nobody rowed the ferry."],
    ["two gulls", "a gull", "one grey gull"],
]
FILES = {"p.jsonl": [{"pred": p, "label": label} for p, label in zip(PREDICTIONS, LABELS, strict=True)]}
TEXTS = [prediction or "" for prediction in PREDICTIONS]


@pytest.mark.parametrize("name", ["bleu", "chrf"])
def test_the_corpus_score_is_sacrebleus(report, run, name):
    import sacrebleu

    theirs = getattr(sacrebleu, name.upper())()
    expected = theirs.corpus_score(TEXTS, list(zip_longest(*LABELS))).score
    found = report(f"p.jsonl --metric {name} --compare p.jsonl --bootstrap 5 --worst 9", FILES)
    assert 0 < found[name] == pytest.approx(expected)
    assert [row["example"] for row in found["worst"]] == [3, 2, 1]
    assert f"Signature: {theirs.get_signature()}\n" in run(f"p.jsonl --metric {name}").stdout


def test_rouge_is_the_mean_of_rouge_scores(report):
    from rouge_score.rouge_scorer import RougeScorer

    names = ["rouge1", "rouge2", "rougeL"]
    rows = list(map(RougeScorer(names).score_multi, LABELS, TEXTS))
    together = report("p.jsonl --metric rouge --bootstrap 5", FILES)
    for name in names:
        expected = pytest.approx(statistics.fmean(row[name].fmeasure for row in rows))
        assert together[name] == report(f"p.jsonl --metric {name}")[name] == expected


@pytest.mark.parametrize("name", ["bleu", "rouge"])
def test_a_script_that_the_metric_cannot_split_gets_a_warning(report, name):
    files = {"p.jsonl": [{"pred": "守塔人点灯", "label": "守塔人点灯"}]}
    assert "chrf suits them" in report(f"p.jsonl --metric {name}", files)["stderr"]


@pytest.mark.parametrize("name", ["bleu", "rouge"])
def test_an_example_needs_a_reference(run, name):
    result = run(f"p.jsonl --metric {name}", {"p.jsonl": [{"pred": "a", "label": []}]})
    assert result.exit_code == 2
    assert "p.jsonl, line 1: the list of references is empty" in result.stderr


def test_a_missing_library_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    assert "pip install sacrebleu" in run("p.jsonl --metric chrf", FILES).stderr
