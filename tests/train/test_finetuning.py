"""Scored validation, prediction files and `megalith predict`."""

import csv
import json

import pytest
import torch

from megalith.models import load_model, save_model
from megalith.train import Decoding, Predictor, TrainError, load_settings
from megalith.train.checkpoint.pretrained import Pretrained
from tests.support import ROOT, hub, megalith
from tests.train.runs import assert_same_run

LEARNS = ("duration.steps=60", "optimizer.lr=0.01")


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_each_row_is_scored_once_in_input_order_on_any_number_of_ranks(run, baseline, corpus, tmp_path):
    trained = baseline("pairs", *LEARNS)
    sets = [
        f"data.validation.{k}=[{corpus}/dev.{e},{corpus}/train.{e}]"
        for k, e in (("sources", "src"), ("targets", "tgt"))
    ]
    frozen = (f"init_from={trained.folder}", "optimizer.lr=0", "duration.steps=1", "validation.batches=null")
    results = {}
    for ranks in (1, 2):
        prefix = f"data.validation.predictions_prefix={tmp_path}/out/{ranks}"
        layout = (f"hardware.devices={ranks}", f"data.validation.micro_batch_size={ranks + 1}")
        results[ranks] = run(
            "pairs", *frozen, *sets, "data.validation.names=[dev,seen]", prefix, *layout
        ).rows[-1]
    assert results[2] == pytest.approx(results[1])
    scores = [results[2][f"validation_exact_string_match_{name}"] for name in ("dev", "seen")]
    assert results[2]["validation_exact_string_match"] == pytest.approx(sum(scores) / 2)
    assert 0 < scores[0] < 1

    written = tmp_path / "out" / "2_validation_dev_inputs_preds_labels.jsonl"
    assert [row["input"] for row in read_rows(written)] == (corpus / "dev.src").read_text().splitlines()
    scored = megalith("eval", written, "--metric", "exact_string_match", "--json")
    assert json.loads(scored.stdout)["exact_string_match"] == scores[0]
    megalith(
        "predict",
        trained.folder,
        "--input",
        corpus / "dev.src",
        "--output",
        tmp_path / "p",
        "--batch-size",
        4,
    )
    assert [row["pred"] for row in read_rows(tmp_path / "p")] == [row["pred"] for row in read_rows(written)]


def test_tables_give_the_run_and_the_predictions_that_text_files_give(run, baseline, corpus, tmp_path):
    for name in ("train", "dev"):
        sides = [(corpus / f"{name}.{side}").read_text().splitlines() for side in ("tgt", "src")]
        with (tmp_path / f"{name}.CSV").open("w", encoding="utf-8-sig", newline="") as file:
            csv.writer(file, delimiter=";").writerows([["Target", "Question"], *zip(*sides, strict=True)])
    train, dev, expected = tmp_path / "train.CSV", tmp_path / "dev.CSV", baseline("pairs")
    tables = [f"data.train.files={train}", "data.train.sources=null", "data.train.targets=null"]
    tables += [f"data.validation.sources={dev}", f"data.validation.targets={dev}"]
    assert_same_run(run("pairs", *tables, "data.columns.source=question"), expected)
    for overrides, message in [
        (tables, "no column 'source'. Give data.columns.source one of its columns: 'Target', 'Question'"),
        ([*tables, "data.columns.source=question", "data.columns.target=x"], "no column 'x'"),
        (tables[:1], "either data.train.files, or both"),
        (["data.columns.target=x"], "are for tables"),
    ]:
        with pytest.raises(TrainError, match=message):
            run("pairs", *overrides)
    from_table = megalith("predict", expected.folder, "--input", dev, "--column", "question").stdout
    assert from_table == megalith("predict", expected.folder, "--input", corpus / "dev.src").stdout != ""
    assert "Give --column one of its columns" in megalith("predict", expected.folder, "--input", dev).stderr


def test_the_shipped_config_takes_tables_or_text_files(baseline):
    given = ("data.train.files=a.csv", "data.validation.sources=b", "data.validation.targets=c")
    config = load_settings(
        [ROOT / "configs/t5-finetune.yaml", f"init_from={baseline('pairs').folder}", *given]
    ).config
    assert config.data.all_sets() == [("a.csv", None), ("b", "c")]


def test_a_prediction_stops_at_the_models_own_end_token(baseline, tmp_path):
    predictor, eight = Predictor(baseline("gpt").folder), Decoding(max_new_tokens=8)
    model, (text,) = load_model(baseline("gpt").folder / "model"), predictor.predict("the", eight)
    first = int(model.logits(torch.tensor([predictor.tokenizer.encode("the")]))[0, -1].argmax())
    save_model(model.config.model_copy(update={"end_ids": (first,)}), model.state_dict(), tmp_path)
    Pretrained(baseline("gpt").folder).save_text_handling(tmp_path)
    assert Predictor(tmp_path).predict("the", eight) == [""] != [text]


def test_other_metrics_and_the_test_set(run, baseline, corpus):
    test_set = (f"data.test.sources={corpus}/dev.src", f"data.test.targets={corpus}/dev.tgt")
    limits = (
        "data.test.max_source_length=16",
        "data.test.max_target_length=4",
        "validation.test_batches=null",
    )
    metrics = (
        "data.validation.metric.name=squad",
        "data.test.metric.name=accuracy",
        "data.test.metric.labels_are_strings=true",
    )
    trained = baseline("pairs", *LEARNS)
    frozen = (f"init_from={trained.folder}", "optimizer.lr=0", "duration.steps=1")
    result = run("pairs", *frozen, *test_set, *limits, *metrics, "checkpoint.monitor=validation_f1")
    exact = trained.column("validation_exact_string_match")
    assert result.column("test_accuracy") == pytest.approx(exact)
    assert (
        result.column("validation_f1")[0]
        >= result.column("validation_exact_match")[0]
        >= 100 * exact[0] - 1e-9
        > 0
    )


def test_a_pretrained_t5_is_fine_tuned_with_its_own_tokenizer(run, baseline):
    pretrained = baseline("t5")
    tuned = run("pairs", f"init_from={pretrained.folder}", "tokenizer=null", "optimizer.lr=0")
    assert tuned.weights["embedding.weight"].equal(pretrained.weights["embedding.weight"])
    assert len(Predictor(tuned.folder).tokenizer.sentinel_ids) == 10


def test_decoding_options_change_what_gpt_writes(baseline):
    predictor = Predictor(baseline("gpt").folder)

    def write(**options):
        return predictor.predict(["the", ""], Decoding(**{"max_new_tokens": 8, **options}))

    assert write() == write(temperature=1, top_k=1) == write(temperature=1, top_p=1e-6)
    assert write(temperature=1) == write(temperature=1) != write(temperature=1, seed=1)
    assert len(write(max_new_tokens=1)[0]) < len(write()[0])
    assert write(beams=8) != write()


def test_bert_refuses_what_it_cannot_fill(baseline):
    predictor = Predictor(baseline("bert").folder)
    with pytest.raises(TrainError, match="has none"):
        predictor.predict(["the"])
    with pytest.raises(TrainError, match="input 2 is longer"):
        predictor.predict(["[MASK]", "the " * 40])
    with pytest.raises(TrainError, match="decoding options"):
        predictor.predict(["[MASK]"], Decoding(beams=2))


def test_a_model_with_no_tokenizer_asks_for_one(baseline):
    result = megalith("predict", baseline("hdf5").folder, "--text", "[MASK]")
    assert result.exit_code == 2
    assert "--tokenizer" in result.stderr


@pytest.mark.parametrize(
    ("model", "text", "expected"),
    [
        (
            "google-bert/bert-base-uncased",
            "The capital of [MASK] is Paris.",
            "The capital of france is Paris.\n",
        ),
        ("google-t5/t5-small", "translate English to German: Thank you.", "Vielen Dank.\n"),
    ],
)
@pytest.mark.slow
def test_hub_models_predict(model, text, expected):
    assert megalith("predict", hub(model), "--text", text).stdout == expected
