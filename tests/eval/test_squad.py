import json
import re
import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megalith.eval import EvalError, Scorer, score_file
from tests.support import golden, shared

FIXTURE = golden("squad.json")


def scores(prediction, label, **options):
    result = Scorer(**options).score([prediction], [label])
    return result["exact_match"], result["f1"]


def test_each_case_matches_the_official_script():
    for case in FIXTURE["cases"]:
        expected = (100 * case["exact"], 100 * case["f1"])
        assert scores(case["prediction"], case["answers"]) == pytest.approx(expected), case


def test_the_command_matches_the_official_totals(report):
    rows = [{"pred": case["prediction"], "label": case["answers"]} for case in FIXTURE["cases"]]
    result = report("p.jsonl", {"p.jsonl": rows})
    result["exact"] = result["exact_match"]
    assert {key: result[key] for key in FIXTURE["aggregate"]} == pytest.approx(FIXTURE["aggregate"])


def plain_scores(prediction, answers, version):
    def tokens(text):
        kept = "".join(c for c in text.lower() if c not in string.punctuation)
        return "".join(" " if p in ("a", "an", "the") else p for p in re.split(r"(\W)", kept)).split()

    def f1(left, right):
        if not left and not right:
            return float(version == "2.0")
        common = sum(min(left.count(word), right.count(word)) for word in set(left))
        return 2 * common / (len(left) + len(right))

    predicted, wanted = tokens(prediction), [tokens(answer) for answer in answers]
    if version == "2.0":
        wanted = [answer for answer in wanted if answer] or [[]]
    return 100 * (predicted in wanted), 100 * max(f1(predicted, answer) for answer in wanted)


PIECES = [
    "a",
    "An",
    "the",
    "x",
    "Y",
    "1",
    " ",
    " ",
    " ",
    "-",
    "_",
    "\0",
    "\x1c",
    "“",
    "É",
    "İ",
    "\ud800",
    "\xa0",
]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=8).map("".join)


@settings(max_examples=300)
@given(TEXTS, st.lists(TEXTS, min_size=1, max_size=3), st.sampled_from(["1.1", "2.0"]))
def test_shortcuts_agree_with_the_rules_written_plainly(prediction, answers, version):
    expected = plain_scores(prediction, answers, version)
    assert scores(prediction, answers, squad_version=version) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("label", "old", "new"), [(["the"], (100, 0), (100, 100)), (["the", "kettle"], (100, 0), (0, 0))]
)
def test_versions_differ_on_empty_answers(report, label, old, new):
    files = {"p.jsonl": [{"pred": "a", "label": label}]}
    for flags, expected in (("--squad-version 1.1", old), ("", new)):
        result = report(f"p.jsonl {flags}", files)
        assert (result["exact_match"], result["f1"]) == expected


def test_version_1_refuses_unanswerable_questions():
    with pytest.raises(EvalError, match=r"example 1: there is no answer.*2\.0"):
        scores("", [], squad_version="1.1")


@pytest.mark.parametrize(
    ("language", "prediction", "label", "expected"),
    [
        ("zh", "《灯塔》。", "灯 塔", (100, 100)),
        ("zh", "灯塔", "灯塔守护人", (0, 400 / 7)),
        ("zh", "1874年", "1875年", (0, 50)),
        ("ja", "「とうだい」", "とうだいもり", (0, 80)),
        ("de", "„Der Leuchtturm“", "ein Leuchtturm", (100, 100)),
        ("es", "¿El faro?", "faro", (100, 100)),
        ("other", "«le phare»", "phare", (0, 200 / 3)),
    ],
)
def test_languages(language, prediction, label, expected):
    assert scores(prediction, label, language=language) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "label", "expected"),
    [
        ("《灯塔》。", "灯 塔", (100, 100)),
        ("在1874年", "1874", (0, 50)),
        ("1874", "1874年", (0, 200 / 3)),
        ("63", "63％", (100, 100)),
        ("1874。", "1874", (100, 100)),
        ("New York Times报", "New York Times", (0, 600 / 7)),
        ("「とうだい」", "とうだいもり", (0, 80)),
        ("ที่ทะเล", "ทะเล", (0, 800 / 9)),  # The marks stay with their letter.
        ("ปี๒๕๖๐", "ปี๒๕๖๑", (0, 50)),
        ("ທະເລ", "ທະເລສາບ", (0, 800 / 11)),
        ("ទឹក\u200bដោះ", "ទឹកដោះ", (100, 100)),
        ("ရန်ကုန်မြို့", "ရန်ကုန်", (0, 800 / 9)),
        ("ལྷ་ས་ལ།", "ལྷ་ས", (0, 80)),
        ("the Yuan", ["元朝", "Yuan"], (100, 100)),
        ("元", ["Yuan", "元朝"], (0, 200 / 3)),
        ("", ["the", "元朝"], (0, 0)),
        ("the Yuan dynasty", "the Yuan dynasty (元朝)", (0, 80)),  # English that quotes a name.
        ("cafe\u0301", "café", (100, 100)),
    ],
)
def test_the_default_follows_the_script(prediction, label, expected):
    assert scores(prediction, label) == pytest.approx(expected)


def test_a_mixed_file_is_scored_row_by_row_unless_a_language_is_given(report):
    files = {"p.csv": "pred,label\nthe fog,fog\n灯塔。,灯塔\n"}
    assert report("p.csv", files)["exact_match"] == 100
    assert report("p.csv --language en")["exact_match"] == report("p.csv --language zh")["exact_match"] == 50


@pytest.mark.parametrize(
    ("language", "prediction", "label", "warning"),
    [
        ("en", "灯塔", "灯塔", "compares whole words"),
        ("other", "ทะเล", "ทะเล", "compares whole words"),
        ("zh", "tower", "tower", "compares characters"),
        ("en", "tower", [], "every label is empty"),
        ("zh", "灯塔", "灯塔", ""),
        ("en", "café", "tower", ""),
    ],
)
def test_warns_when_the_text_does_not_suit_the_normaliser(report, language, prediction, label, warning):
    result = report(f"p.jsonl --language {language}", {"p.jsonl": [{"pred": prediction, "label": label}]})
    assert result["language"] == language
    assert warning in result["stderr"] if warning else not result["stderr"]


@pytest.mark.parametrize(
    ("predictions", "dataset", "expected"),
    [
        ("v1.1-bert-ensemble", "v1.1", {"exact_match": 86.206244, "f1": 92.195580, "missing": 0}),
        (
            "v2.0-bert-single",
            "v2.0",
            {"exact_match": 78.741683, "f1": 81.775281, "HasAns_f1": 80.1818, "NoAns_exact": 83.3642},
        ),
        # Adding the scores up in 32-bit floats, as torchmetrics does, gives an F1 of 50.9813.
        ("v1.1-logreg", "v1.1", {"exact_match": 40.1419, "f1": 50.9815, "missing": 13}),
    ],
)
def test_public_predictions(predictions, dataset, expected):
    result = score_file(
        shared(f"data/squad/pred-{predictions}.json"), shared(f"data/squad/dev-{dataset}.rebuilt.json")
    )
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=1e-4)


def test_chinese_answers_that_lack_a_character_get_partial_credit_only_by_character(report):
    dataset = shared("data/xquad/xquad.zh.json")
    articles = json.loads(dataset.read_bytes())["data"]
    questions = [q for article in articles for paragraph in article["paragraphs"] for q in paragraph["qas"]]
    files = {
        "p.jsonl": [{"id": q["id"], "pred": q["answers"][0]["text"][1:]} for q in questions],
        "zh.json": dataset.read_bytes(),
    }
    by_word, by_character, default = (
        report(f"p.jsonl --references zh.json {option}", files)
        for option in ("--language en", "--language zh", "")
    )
    assert by_word["f1"] < 30 < 70 < by_character["f1"] == pytest.approx(default["f1"], abs=0.1)
    assert "--language" in by_word["stderr"]
    assert not by_character["stderr"] and not default["stderr"]
