"""Fine-tuning for classes, numbers, tags and answers, and scoring the result."""

import functools
import json
import shlex
from unittest.mock import patch

import numpy as np
import pytest
import torch

from megalith.eval import Scorer, score_file
from megalith.train import Predictor, TrainError, check, convert, evaluate
from tests.ranks import on_ranks
from tests.support import hub, megalith
from tests.train.labelled import (
    FILES,
    WORDS,
    read_lines,
    settings,
    tune,
    write_lines,
    write_sets,
    write_table,
)
from tests.train.runs import DROPOUT, assert_other_losses, assert_same_run, layout

SCORES = {
    "classification": ("accuracy", "f1"),
    "tagging": ("f1", "precision", "recall", "accuracy"),
    "spans": ("exact_match", "f1", "best_exact", "best_f1"),
}
A, B, C = WORDS[:3]
UNSAVED = "checkpoint.enabled=false"


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    return write_sets(tmp_path_factory.mktemp("labelled"))


@pytest.fixture(scope="module")
def tuned(sets, tmp_path_factory):
    return functools.cache(
        lambda kind, *more: tune(tmp_path_factory.mktemp(kind), sets, kind, UNSAVED, *more)
    )


@pytest.fixture(scope="module")
def peer(tuned, tmp_path_factory):
    """A kind's model and tokenizer, in transformers."""
    import transformers

    def load(kind):
        folder = tmp_path_factory.mktemp("peer") / "model"
        convert(tuned(kind).folder, folder, to="hf")
        (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
        return getattr(transformers, name).from_pretrained(
            folder
        ).eval(), transformers.AutoTokenizer.from_pretrained(folder)

    return load


def predicted(model, file, tmp_path, **options):
    scores = evaluate(model, file, predictions=tmp_path / "predictions.jsonl", **options)
    return scores, read_lines(tmp_path / "predictions.jsonl")


@pytest.mark.parametrize("kind", FILES)
def test_test_gives_the_scores_of_validation_and_eval_those_of_test(tuned, sets, tmp_path, kind):
    run, output = tuned(kind), tmp_path / "out.jsonl"
    result = megalith(
        "test", run.folder, "--input", sets / f"dev.{FILES[kind]}", "--json", "--predictions", output
    )
    scores = json.loads(result.stdout)
    assert scores["total"] == len(read_lines(output)) == 11
    assert scores["loss"] == pytest.approx(run.column("val_loss")[-1], rel=1e-5)
    assert {key: scores[key] for key in SCORES[kind]} == {
        key: run.rows[-1][f"validation_{key}"] for key in SCORES[kind]
    }
    again = json.loads(megalith(*result.stderr.split("again: megalith ")[1].split(), "--json").stdout)
    assert again.get("entity_f1", again.get("best_f1", again.get("accuracy"))) == scores.get(
        {"tagging": "f1", "spans": "best_f1"}.get(kind, "accuracy")
    )


@torch.no_grad()
def test_pairs_are_cut_and_classified_as_in_transformers(tuned, peer, sets, tmp_path):
    model, tokenizer = peer("classification")
    scores, rows = predicted(tuned("classification").folder, sets / "dev.classes.csv", tmp_path)
    texts = [[row[key] for row in rows] for key in ("input", "input_pair")]
    batch = tokenizer(*texts, truncation=True, max_length=16, padding=True, return_tensors="pt")
    output = model(**batch, labels=torch.tensor([model.config.label2id[row["label"]] for row in rows]))
    assert list(model.config.label2id) == ["bad", "good", "so so"]
    np.testing.assert_allclose([row["probabilities"] for row in rows], output.logits.softmax(1), atol=1e-5)
    assert scores["loss"] == pytest.approx(output.loss.item(), rel=1e-5)
    assert scores["accuracy"] == pytest.approx(np.mean([row["pred"] == row["label"] for row in rows]))


@pytest.mark.parametrize(
    "name",
    [
        "distilbert/distilbert-base-uncased",
        pytest.param("FacebookAI/roberta-base", marks=pytest.mark.slow),
        pytest.param("openai-community/gpt2", marks=pytest.mark.slow),
        pytest.param("FacebookAI/xlm-roberta-base", marks=pytest.mark.slow),
    ],
)
def test_an_exported_tokenizer_frames_pairs_and_words_as_the_published_one(name, tmp_path):
    import transformers

    source = transformers.AutoTokenizer.from_pretrained(hub(name))
    config = transformers.AutoConfig.from_pretrained(name)
    config.update(
        {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": 4, "intermediate_size": 4}
    )
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(tmp_path / "theirs")
    source.save_pretrained(tmp_path / "theirs")
    convert(tmp_path / "theirs", tmp_path / "out", to="hf")
    pair = "The ferry left.", "Why?"
    found, wanted = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")(*pair), source(*pair)
    assert found.input_ids == wanted.input_ids and "token_type_ids" not in found

    if "roberta" in name:
        transformers.AutoModelForTokenClassification.from_config(config).save_pretrained(tmp_path / "theirs")
        convert(tmp_path / "theirs", tmp_path / "tagger", to="hf")
        found = transformers.AutoTokenizer.from_pretrained(tmp_path / "tagger")(
            ["The", "ferry"], is_split_into_words=True
        )
        assert found.input_ids == source(" The ferry").input_ids


@torch.no_grad()
def test_each_word_has_the_tag_of_its_first_token_in_transformers(tuned, peer, sets, tmp_path):
    model, tokenizer = peer("tagging")
    _, rows = predicted(tuned("tagging").folder, sets / "dev.tags.conll", tmp_path)
    assert all(len(row["pred"]) == len(row["label"]) == len(row["tokens"]) for row in rows)
    batches = [tokenizer(row["tokens"], is_split_into_words=True, return_tensors="pt") for row in rows]
    whole = [(row, batch) for row, batch in zip(rows, batches, strict=True) if batch.input_ids.numel() <= 16]
    assert 2 < len(whole) < len(rows) and len({tag for row, _ in whole for tag in row["pred"]}) > 1
    for row, batch in whole:
        tags = model(**batch).logits[0].argmax(1).tolist()
        firsts = [batch.word_to_tokens(word).start for word in range(len(row["tokens"]))]
        assert row["pred"] == [model.config.id2label[tags[first]] for first in firsts]


@torch.no_grad()
@pytest.mark.parametrize("longest", [30, 1])
def test_answers_are_the_best_spans_of_transformers_windows(tuned, peer, sets, tmp_path, longest):
    model, tokenizer = peer("spans")
    run = tuned("spans", *[f"data.max_answer_length={longest}"] * (longest == 1))
    _, rows = predicted(run.folder, sets / "dev.spans.json", tmp_path, stride=4)
    paragraphs = json.loads((sets / "dev.spans.json").read_text())["data"][0]["paragraphs"]
    for row, context in zip(rows, (one["context"] for one in paragraphs), strict=True):
        question = tokenizer(row["input"], add_special_tokens=False).input_ids[:6]
        whole = tokenizer(context, add_special_tokens=False, return_offsets_mapping=True)
        size, first, spans, nulls = 13 - len(question), len(question) + 2, [], []
        for start in range(0, max(len(whole.input_ids) - size, 0) + 4, 4):
            ids, offsets = whole.input_ids[start : start + size], whole.offset_mapping[start : start + size]
            tokens = [tokenizer.cls_token_id, *question, tokenizer.sep_token_id, *ids, tokenizer.sep_token_id]
            output = model(
                torch.tensor([tokens]), token_type_ids=(torch.arange(len(tokens)) >= first).long()[None]
            )
            sums = (output.start_logits[0, :, None] + output.end_logits[0]).tolist()
            nulls.append(sums[0][0])
            ends = ((a, b) for a in range(len(ids)) for b in range(a, min(a + longest, len(ids))))
            spans += [(sums[first + a][first + b], context[offsets[a][0] : offsets[b][1]]) for a, b in ends]
        score, text = max(spans)
        assert (row["best_span"], row["no_answer_score"]) == (
            text,
            pytest.approx(min(nulls) - score, abs=1e-4),
        )
        assert row["pred"] == ("" if min(nulls) > score else text)


@pytest.mark.parametrize(
    ("kind", "ranks"),
    [
        ("spans", "2"),
        ("tagging", "2 pipeline=2"),
        ("classification", "2 tensor=2 sequence=true"),
        *(
            pytest.param(kind, ranks, marks=pytest.mark.slow)
            for kind in FILES
            for ranks in ("2 context=2", "2 sharding=full", "4 tensor=2 pipeline=2 sequence=true")
        ),
    ],
)
def test_every_layout_trains_and_scores_alike(tuned, sets, tmp_path, kind, ranks):
    scores = ["val_loss", *(f"validation_{key}" for key in SCORES[kind])]
    assert_same_run(tune(tmp_path, sets, kind, *layout(ranks)), tuned(kind), 2e-4, scores)


@pytest.mark.parametrize(
    "options", [["--metric", "average_precision"], ["--positive-class", "so so"], ["--average", "weighted"]]
)
def test_eval_repeats_any_metric_of_classes(tuned, sets, tmp_path, options):
    files = ["--input", sets / "dev.classes.csv", "--predictions", tmp_path / "out.jsonl"]
    result = megalith("test", tuned("classification").folder, *files, *options, "--json")
    again = json.loads(megalith(*shlex.split(result.stderr.split("again: megalith ")[1]), "--json").stdout)
    assert json.loads(result.stdout)[again["metric"]] == pytest.approx(again[again["metric"]])


def test_test_gives_the_same_on_two_devices_and_in_any_batches(tuned, sets, tmp_path):
    folder, file = tuned("tagging").folder, sets / "dev.tags.conll"
    scores, rows = predicted(folder, file, tmp_path)
    with patch("megalith.train.preflight.hardware.launch", on_ranks):
        assert predicted(folder, file, tmp_path, devices=2, batch_size=3, device="cpu") == (
            pytest.approx(scores),
            rows,
        )


def test_the_heads_pooler_and_dropout_can_be_chosen(tuned):
    plain, chosen = tuned("tagging"), tuned("tagging", "data.head.pooler=relu")
    assert chosen.weights.keys() - plain.weights.keys() == {"head.pooler.weight", "head.pooler.bias"}
    assert_other_losses(tuned("tagging", "data.head.dropout=0.5"), plain)


def test_a_resume_is_exact_and_refuses_other_labels(sets, tmp_path):
    whole = tune(tmp_path / "whole", sets, "classification", *DROPOUT)
    tune(tmp_path / "run", sets, "classification", *DROPOUT, "duration.pause_every=2")
    with pytest.raises(TrainError, match=r"cannot resume.*labels"):
        tune(tmp_path / "run", sets, "classification", *DROPOUT, "data.labels=[so so,good,bad]")
    assert_same_run(tune(tmp_path / "run", sets, "classification", *DROPOUT), whole)


def test_a_classifier_learns_keeps_its_columns_and_goes_on_with_its_labels(sets, tmp_path):
    rows = [
        (f"{word} {other}", name)
        for word, name in ((A, "first"), (B, "second"), (C, "third"))
        for other in WORDS[3:9]
    ]
    file = write_table(tmp_path / "own.csv", ("Review", "Kind"), *rows)
    data = [f"data.train.files={file}", f"data.validation.files={file}", UNSAVED]
    columns = ["data.columns.text=review", "data.columns.label=kind"]
    run = tune(
        tmp_path / "run",
        sets,
        "classification",
        *data,
        *columns,
        "duration.steps=25",
        "model.norm_position=pre",
        "optimizer.epsilon=1e-8",
        "validation.every=99",
    )
    assert evaluate(run.folder, file)["accuracy"] == run.column("validation_accuracy")[-1] == 1
    assert megalith("predict", run.folder, "--text", f"{B} {WORDS[4]}").stdout == "second\n"
    lines = megalith("predict", run.folder, "--input", file).stdout.splitlines()
    assert [json.loads(line)["pred"] for line in lines] == [name for _, name in rows]
    numbered = write_table(
        tmp_path / "numbers.tsv", (rows[-1][0], "2"), (rows[0][0], "FIRST"), delimiter="\t"
    )
    assert evaluate(run.folder, numbered, header=False)["accuracy"] == 1

    write_table(file, ("Review", "Kind"), *rows[6:])
    more = tune(
        tmp_path / "more",
        sets,
        "classification",
        f"init_from={run.folder}",
        *data,
        *columns,
        "optimizer.lr=0",
    )
    torch.testing.assert_close(more.weights, run.weights)


@pytest.mark.parametrize("family", ["bert", "gpt"])
def test_fractions_make_a_regression_that_is_scored_by_correlation(sets, tmp_path, family):
    rows = [{"sentence1": f"{word} {A}", "sentence2": B, "score": n / 4} for n, word in enumerate(WORDS[:9])]
    file = write_lines(tmp_path / "sts.jsonl", rows)
    data = [f"data.train.files={file}", f"data.validation.files={file}", UNSAVED, f"model.family={family}"]
    run = tune(tmp_path / "run", sets, "classification", *data)
    found = np.array(Predictor(run.folder).predict([(row["sentence1"], B) for row in rows]))
    wanted = [row["score"] for row in rows]
    assert run.rows[-1]["validation_pearson_corr_coef"] == pytest.approx(
        np.corrcoef(found, wanted)[0, 1], abs=1e-4
    )
    assert run.rows[-1]["val_loss"] == pytest.approx(np.mean((found - wanted) ** 2), rel=1e-4)
    assert "9 labels" in check(settings(sets, "classification", *data, "data.regression=false"))


def test_each_validation_set_has_its_own_metric_and_predictions(sets, tmp_path):
    dev = sets / "dev.classes.csv"
    own = [f"data.validation.files=[{dev},{dev}]", "data.validation.names=[a,b]", "validation.batches=1"]
    own += ["data.validation.metrics=[matthews_corr_coef,{name: binary_f1, positive_class: good}]"]
    own += [f"data.validation.predictions_prefix={tmp_path}/p", "checkpoint.monitor=validation_binary_f1_b"]
    last = tune(tmp_path / "run", sets, "classification", *own).rows[-1]
    file = tmp_path / "p_validation_b_inputs_preds_labels.jsonl"
    assert len(read_lines(file)) == 8
    assert (
        last["validation_binary_f1_b"]
        == score_file(file, scorer=Scorer("binary_f1", positive_class="good"))["binary_f1"]
    )
    assert last["validation_f1_a"] == pytest.approx(
        score_file(file, scorer=Scorer("f1", average="macro"))["f1"]
    )
    assert "validation_matthews_corr_coef_a" in last and "validation_matthews_corr_coef_b" not in last


def test_patience_stops_the_run_and_keeps_the_best_model_across_a_resume(sets, tmp_path):
    own = ["duration.steps=40", "validation.every=1", "duration.patience=3", "optimizer.lr=0.05"]
    run = tune(tmp_path / "run", sets, "classification", *own)
    losses = run.column("val_loss")
    assert len(losses) < 40 and losses.index(min(losses)) == len(losses) - 4
    assert evaluate(run.folder, sets / "dev.classes.csv")["loss"] == pytest.approx(min(losses), rel=1e-5)
    tune(tmp_path / "paused", sets, "classification", *own, f"duration.pause_every={len(losses) - 1}")
    assert_same_run(tune(tmp_path / "paused", sets, "classification", *own), run)
    strict = tune(
        tmp_path / "strict", sets, "classification", *own, "duration.min_delta=9", "duration.patience=1"
    )
    assert strict.rows[-1]["step"] == 2 < len(losses) - 2


def test_predict_gives_entities_and_answers_at_their_places(tuned):
    text = f"{A},  {B} {C}s!"
    (row,) = Predictor(tuned("tagging").folder).rows(text)
    assert row["tokens"] == [A, ",", B, f"{C}s", "!"] and len(row["pred"]) == 5
    assert row["entities"] and all(text[one["start"] : one["end"]] == one["text"] for one in row["entities"])
    asked = ["predict", tuned("spans").folder, "--text", A, "--context", text, "--no-answer-threshold"]
    assert megalith(*asked, -99).stdout == "\n"
    assert (answer := megalith(*asked, 99).stdout.strip()) and answer in text


def test_test_refuses_unseen_labels_and_options_of_other_jobs(tuned, sets, tmp_path):
    file = write_table(tmp_path / "a.csv", ("text", "text_pair", "label"), (A, B, "good"), (A, B, "goood"))
    for options, message in (
        (
            [file],
            "a.csv, line 3: the label 'goood' is none of the model's (bad, good, so so). Did you mean good?",
        ),
        ([file, "--window", 8], "--window means nothing to a classification model"),
        ([file, "--predictions", file], "also an input"),
        ([sets / "dev.classes.csv", "--metric", "bleu"], "bleu cannot score"),
        ([write_table(tmp_path / "b.csv", ("text", "label"), (A, "good"))], "no column 'text_pair'"),
    ):
        result = megalith("test", tuned("classification").folder, "--input", *options)
        assert result.exit_code == 2 and message in result.stderr, result.stderr
