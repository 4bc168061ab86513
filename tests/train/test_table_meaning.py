"""A table means what its author meant, to training, `test`, `predict` and `eval` alike."""

import json
import shlex

import pytest

from megalith.train import TrainError, check
from tests.formats import write_csv, write_parquet
from tests.support import megalith
from tests.train.labelled import SHORT, TINY, WORDS, read_lines, write_lines

A, B, C = WORDS[:3]
NLI = {"label": {"_type": "ClassLabel", "names": ["yes", "maybe", "no"]}}


def arguments(file, kind="classification", *overrides):
    own = [f"data.kind={kind}", f"data.train.files={file}", f"run_dir={file}.run", "checkpoint.enabled=false"]
    return [*TINY, *SHORT, *own, *overrides]


def outcome(*settings):
    """What `check` prints, or its refusal."""
    try:
        return check(arguments(*settings))
    except TrainError as error:
        return str(error)


def labelled(labels, **more):
    return [{"text": WORDS[n % 9], "label": label, **more} for n, label in enumerate(labels)]


def scores(*command):
    result = megalith(*command, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("labels", "overrides", "expected"),
    [
        ([0, 1, 2] * 9 + [-1], [], "3 labels: 0 (9), 1 (9), 2 (9)\n"),
        (["x", "y"] * 12 + ["-"], [], "1 of the 25 rows of"),
        ([1] * 30 + [-1], [], "2 labels: 1 (30), -1 (1)"),
        ([-1, 0, 1] * 3, [], "3 labels"),
        ([0, 1] * 12 + [-1], [], "line 26: 1 of the 25 rows have the label -1, which may be a class"),
        ([0, 1, 2, -1], [], "Add data.labels=[0,1,2] to leave those rows out"),
        ([0, 1, 2, -1], ["data.labels=[0,1,2]"], "1 of the 4 rows of"),
        ([0, 1, 2] * 9 + [-1], ["data.labels=[-1,0,1,2]"], "4 labels"),
        ([-1, 0, 1] * 3, ["data.labels=[bad,fair,good]"], "the label '-1' is none of the model's"),
        ([-1, 1] * 3, ["data.labels=[bad,good]"], "the label '-1' is none of the model's"),
        ([0, 1] * 12 + ["NA"], [], "1 of the 25 rows of"),
        (["EU", "SA"] * 12 + ["NA"], [], "3 labels"),
        (["1", "7", "5,5", *(f"{n},{n + 1}" for n in range(12))], [], "seems to be several labels"),
        (["[joy, fear]", "[joy]"], [], "seems to be several labels"),
        (["喜", "怒", "喜、怒"], [], "seems to be several labels"),
        ([0.5, 1, 2.5, 4, -1], [], "line 6: the label is -1 and no other is below 0"),
        ([0.5, 1, 2.5, 4, -1], ["data.regression=true"], "labels from -1 to 4"),
        ([["joy"], ["fear"]], [], "2 labels: fear (1), joy (1)"),
        ([["joy"], ["joy", "fear"]], [], "The task is multi-label: a row has 1.50 labels"),
        (["27", "2", "8,20"], [], "line 4: the label '8,20' seems to be several labels"),
        (["27", "8,20", "3,12,14"], [], "seems to be several labels"),
        (["27", "8 20"], [], "seems to be several labels"),
        (["joy", "fear", "fear|joy"], [], "the label 'fear|joy' seems to be several"),
        (["joy", "fear", "joy fear"], [], "the label 'joy fear' seems to be several"),
        (["a; b", "b; c", "a; c"], [], "seems to be several labels"),
        (["joy", "fear", "joy fear"], ["data.labels=[joy,fear,'joy fear']"], "3 labels"),
        (["Sci/Tech", "Arts, Crafts", "good", "very good"], [], "4 labels"),
        (["3", "3,5", "2,2"], [], "Regression: labels from 2.2 to 3.5"),
        (["3", "3,5"], ["data.regression=true"], "Regression: labels from 3 to 3.5"),
    ],
)
def test_what_a_column_of_labels_means(tmp_path, labels, overrides, expected):
    assert expected in outcome(
        write_csv(tmp_path / "rows.csv", labelled(labels), repr), "classification", *overrides
    )


@pytest.mark.parametrize(
    ("more", "overrides", "expected"),
    [
        ({"question": B}, [], "line 1: the column 'question' seems to hold a text that the label depends on"),
        ({"question": B}, ["data.columns.text_pair=question"], f"[SEP] {B} [SEP]"),
        ({"question": B}, ["data.columns.ignore=question"], "2 labels"),
        ({"hypothesis": B}, ["data.columns.text=text"], "data.columns.text_pair=hypothesis"),
        ({"hypothesis": B}, ["data.columns.ignore=[hypothesis]"], f"[CLS] {A} [SEP] →"),
        ({"A": "x", "B": "y", "C": "z"}, [], "multiple-choice"),
        ({"id": 7, "source": "web", "context": None, "weight": 1}, [], "2 labels"),
    ],
)
def test_a_column_that_changes_the_meaning_is_read_or_refused(tmp_path, more, overrides, expected):
    assert expected in outcome(
        write_lines(tmp_path / "rows.jsonl", labelled("xy", **more)), "classification", *overrides
    )


def test_a_second_text_in_a_table_with_no_header_is_not_lost(tmp_path):
    (file := tmp_path / "rows.csv").write_text(f"{A},{B},0.5\n{B},{C},1\n")
    refusal = outcome(file, "classification", "data.header=false")
    assert "line 1: the column '1' seems to hold a text" in refusal
    assert "if it holds the labels, add data.columns.label=1" in refusal
    assert f"{A} [SEP] {B}" in outcome(
        file, "classification", "data.header=false", "data.columns.text_pair=1"
    )
    assert f"{A} [SEP] →" in outcome(file, "classification", "data.header=false", "data.columns.ignore=[1]")


def test_a_named_minus_one_is_a_class(tmp_path):
    rows = [{"text": A, "label": number, "label_text": name} for number, name in ((1, "good"), (-1, "bad"))]
    assert "2 labels: bad (1), good (1)" in outcome(write_lines(tmp_path / "rows.jsonl", rows))


def test_numbers_from_several_files_stay_fractions(tmp_path):
    files = [write_lines(tmp_path / f"{n}.jsonl", labelled([n + 0.25] * 4)) for n in range(2)]
    batch = megalith(
        "data",
        "batch",
        *arguments(files[0]),
        f"data.train.files=[{files[0]},{files[1]}]",
        "batch.micro_size=8",
        "--step",
        1,
        "--rows",
        8,
    )
    assert (batch.stdout.count("⟦0.25⟧"), batch.stdout.count("⟦1.25⟧")) == (4, 4)


def test_stored_class_names_are_learnt_and_eval_agrees_with_test(tmp_path):
    numbers = [0, 1, 2, 2, 1, 0, 0, 2, 0, -1]
    rows = [{"premise": row["text"], "hypothesis": B, "label": row["label"]} for row in labelled(numbers)]
    train = write_parquet(tmp_path / "train.parquet", rows, NLI)
    assert megalith("train", *arguments(train)).exit_code == 0
    model, names = f"{train}.run", NLI["label"]["names"]
    expected = scores("test", model, "--input", train, "--predictions", tmp_path / "tested.jsonl")
    assert [row["label"] for row in read_lines(tmp_path / "tested.jsonl")] == [names[n] for n in numbers[:-1]]
    assert 0 < expected["accuracy"] < 1

    def relabelled(change):
        return [{"premise": row["premise"], "hypothesis": B, **change(row["label"])} for row in rows]

    backwards = {"label": {"_type": "ClassLabel", "names": names[::-1]}}
    pandas = {key: {str(n): row[key] for n, row in enumerate(rows)} for key in rows[0]}
    (tmp_path / "pandas.json").write_text(json.dumps(pandas))
    (tmp_path / "bare.tsv").write_text("".join("\t".join(map(str, row.values())) + "\n" for row in rows))
    listed, bare = ["--class-labels", ",".join(names)], ["--column", "text=0", "--column", "text_pair=1"]
    files = [
        (train, [], []),
        (
            write_parquet(
                tmp_path / "other.parquet", relabelled(lambda n: {"label": 2 - n if n >= 0 else n}), backwards
            ),
            [],
            [],
        ),
        (
            write_csv(
                tmp_path / "setfit.csv",
                relabelled(
                    lambda n: {"label": 2 - n if n >= 0 else n, "label_text": [*names, "unlabeled"][n]}
                ),
            ),
            [],
            [],
        ),
        (
            write_csv(
                tmp_path / "snli.tsv",
                relabelled(lambda n: {"gold_label": [*names, "-"][n].upper()}),
                delimiter="\t",
            ),
            [],
            listed,
        ),
        (tmp_path / "pandas.json", [], listed),
        (tmp_path / "bare.tsv", bare, [*listed, "--label-field", -1]),
    ]
    for file, reading, scoring in files:
        assert scores("test", model, "--input", file, *reading) == expected, file
        megalith("predict", model, "--input", file, "--output", tmp_path / "p.jsonl", *reading)
        found = scores("eval", tmp_path / "p.jsonl", "--references", file, "--metric", "accuracy", *scoring)
        assert (found["accuracy"], found["total"]) == (pytest.approx(expected["accuracy"]), 9), file


@pytest.mark.parametrize(
    ("tags", "score"),
    [(["O", "B-ORG", "M-ORG", "E-ORG", "S_LOC"], "entity_f1"), (["DT", ",", "NN", "NN", "VB"], "f1")],
)
def test_eval_reads_the_files_that_a_tagger_is_tested_on(tmp_path, tags, score):
    sentences, names = [WORDS[n : n + 5] for n in range(6)], sorted(set(tags))
    conll = tmp_path / "dev.conll"
    conll.write_text(
        "\n".join(
            "".join(f"{word} {tag}\n" for word, tag in zip(words, tags, strict=True)) for words in sentences
        )
    )
    rows = [{"tokens": words, "ner_tags": [names.index(tag) for tag in tags]} for words in sentences]
    parquet = write_parquet(
        tmp_path / "dev.parquet", rows, {"ner_tags": {"_type": "List", "feature": {"names": names}}}
    )
    table = write_csv(tmp_path / "dev.csv", [{"tokens": words, "tags": tags} for words in sentences], repr)
    assert megalith("train", *arguments(parquet, "tagging", "duration.steps=8")).exit_code == 0
    tested = megalith(
        "test", f"{parquet}.run", "--input", conll, "--json", "--predictions", tmp_path / "tested.jsonl"
    )
    expected, options = json.loads(tested.stdout), shlex.split(tested.stderr.partition("tested.jsonl ")[2])
    assert expected["f1"] > 0 and expected.get("entities") == (12 if score == "entity_f1" else None)
    assert scores("eval", tmp_path / "tested.jsonl", *options)[score] == pytest.approx(expected["f1"])
    unnamed = conll.rename(tmp_path / "dev.txt") if score == "entity_f1" else conll
    for file in (unnamed, parquet, table):
        megalith("predict", f"{parquet}.run", "--input", file, "--output", tmp_path / "p.jsonl")
        assert scores("eval", tmp_path / "p.jsonl", "--references", file, *options)[score] == pytest.approx(
            expected["f1"]
        ), file


@pytest.mark.parametrize(
    ("row", "overrides", "expected"),
    [
        (
            {"target": f"{A.title()} {B}"},
            [],
            f"cannot spell capitals: '{A.title()} {B}' comes back as '{A} {B}'",
        ),
        ({"target": f"{A}\n{B}"}, [], "cannot spell line breaks"),
        ({"target": A.title()}, ["data.allow_lossy_targets=true"], f"⟦{A} [SEP]⟧"),
        ({"target": f"{A}  {C}"}, [], "No problems"),
        ({"target": A, "context": C}, [], "the column 'context' seems to hold a part of the source"),
        ({"target": A, "context": C}, ["data.columns.ignore=context"], "No problems"),
        ({"response": A.title()}, [], "100% of the answers in"),
        ({"response": A.title()}, ["data.allow_lossy_targets=true"], f"⟦{A} [SEP]⟧"),
    ],
)
def test_a_target_must_survive_its_tokenizer(tmp_path, row, overrides, expected):
    family, kind, key = ("t5", "pairs", "source") if "target" in row else ("gpt", "chat", "prompt")
    file = write_lines(tmp_path / "rows.jsonl", [{key: B, **row}] * 8)
    lengths = ["data.train.max_source_length=8", "data.train.max_target_length=8"] * (kind == "pairs")
    assert expected in outcome(file, kind, f"model.family={family}", *lengths, *overrides)


def test_a_t5_learns_the_stored_names_of_its_classes(tmp_path):
    file = write_parquet(
        tmp_path / "rows.parquet", [{"source": C, "target": 1}] * 8, {"target": {"names": [A, B]}}
    )
    lengths = ["data.train.max_source_length=8", "data.train.max_target_length=8"]
    assert f"⟦{B} [SEP]⟧" in outcome(file, "pairs", "model.family=t5", *lengths)


@pytest.mark.parametrize(
    ("family", "kind", "keys"),
    [("t5", "pairs", ("source", "target")), ("gpt", "chat", ("prompt", "response"))],
)
def test_lossy_targets_are_found_anywhere_in_a_file(tmp_path, monkeypatch, family, kind, keys):
    monkeypatch.setattr("megalith.train.tasks.pairs.texts._SAMPLE_PAIRS", 11)
    monkeypatch.setattr("megalith.train.tasks.chat.reader._SAMPLE_ROWS", 11)
    rows = [dict(zip(keys, (B, A.title() if n > 11 and n % 2 else A), strict=True)) for n in range(40)]
    lengths = ["data.train.max_source_length=8", "data.train.max_target_length=8"] * (kind == "pairs")
    assert "cannot spell capitals" in outcome(
        write_lines(tmp_path / "rows.jsonl", rows), kind, f"model.family={family}", *lengths
    )


def test_a_t5_reads_the_columns_that_it_was_trained_on(tmp_path):
    file = write_csv(tmp_path / "rows.csv", [{"source": "web", "text": C, "article": A, "target": B}] * 8)
    own = [
        "model.family=t5",
        "data.columns.source=article",
        "data.train.max_source_length=8",
        "data.train.max_target_length=4",
    ]
    assert megalith("train", *arguments(file, "pairs", *own)).exit_code == 0
    megalith("test", f"{file}.run", "--input", file, "--predictions", tmp_path / "tested.jsonl")
    megalith("predict", f"{file}.run", "--input", file, "--output", tmp_path / "p.jsonl")
    assert {row["input"] for name in ("tested", "p") for row in read_lines(tmp_path / f"{name}.jsonl")} == {A}
    more = write_csv(tmp_path / "more.csv", [{"article": A, "context": C}])
    assert "add --column ignore=context" in megalith("predict", f"{file}.run", "--input", more).stderr
    ignoring = megalith("predict", f"{file}.run", "--input", more, "--column", "ignore=context")
    assert json.loads(ignoring.stdout)["input"] == A
    assert "half a character" in megalith("predict", f"{file}.run", "--text", "a\udcf0").stderr
