import statistics
import sys
from itertools import zip_longest
from unicodedata import normalize

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megalith.eval import Scorer
from megalith.eval.metrics.normalization import rouge_tokens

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


@pytest.mark.parametrize(
    ("tokenizer", "label", "prediction"),
    [
        ("zh", "守塔人在黄昏点亮了灯。", "守塔人在夜里点亮了灯。"),
        ("char", "灯台守は夕方に明かりをつけた。", "灯台守は夜に明かりをつけた。"),
        ("char", "ผู้ดูแลจุดตะเกียงตอนค่ำ", "ผู้ดูแลจุดตะเกียงตอนเช้า"),
        ("13a", "Смотритель зажёг лампу в сумерках.", "Смотритель зажёг лампу в полночь."),
        ("13a", "Người gác đã thắp đèn lúc hoàng hôn.", "Người gác đã thắp đèn lúc nửa đêm."),
    ],
)
def test_bleu_is_sacrebleus_with_the_tokenizer_of_the_script(report, tokenizer, label, prediction):
    import sacrebleu

    labels, predictions = [label, label, "A 3.5-metre lamp"], [prediction, label, "A 3.5-metre light"]
    theirs = sacrebleu.BLEU(tokenize=tokenizer)
    expected = theirs.corpus_score(predictions, [labels]).score
    rows = [{"pred": normalize("NFD", p), "label": one} for p, one in zip(predictions, labels, strict=True)]
    found = report("p.jsonl --metric bleu", {"p.jsonl": rows})
    assert (found["bleu"], found["signature"]) == (pytest.approx(expected), str(theirs.get_signature()))
    assert 0 < Scorer("bleu").score(predictions, labels)["bleu"] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("label", "prediction", "expected"),
    [
        ("Туман над морем, туман!", "туман над рекой", 4 / 7),
        ("tôi bán cá", "tối bạn có", 0),
        ("tôi bán cá", normalize("NFD", "Tôi bán cá"), 1),
        ("守塔人点灯 3次", "守塔人关灯3次", 6 / 7),
        ("किताब मेज़ पर", "कताब मेज़ पर", 2 / 3),
    ],
)
def test_rouge_counts_the_words_of_any_script(label, prediction, expected):
    assert Scorer("rouge1").score([prediction], [label])["rouge1"] == pytest.approx(expected)


@given(st.text(st.characters(codec="ascii")))
def test_rouge_splits_ascii_as_rouge_score_does(text):
    from rouge_score.tokenize import tokenize

    assert rouge_tokens(text) == tokenize(text, None)


@pytest.mark.parametrize("name", ["bleu", "rouge"])
def test_an_example_needs_a_reference(run, name):
    result = run(f"p.jsonl --metric {name}", {"p.jsonl": [{"pred": "a", "label": []}]})
    assert result.exit_code == 2
    assert "p.jsonl, line 1: the list of references is empty" in result.stderr


def test_a_missing_library_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "sacrebleu", None)
    assert "pip install sacrebleu" in run("p.jsonl --metric chrf", FILES).stderr
