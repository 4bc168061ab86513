"""With default settings, the model and the scores are those that the user meant."""

from pathlib import Path

import numpy as np
import pytest
import torch

from megalith.indexed_data import IndexedDataset
from megalith.train import Decoding, Predictor, TrainError, check, load_settings, migrate, train
from megalith.train.checkpoint.tensors import read_checkpoint_weights
from megalith.train.config.fields import flatten
from megalith.train.dialects.settings import load_settings_with
from megalith.train.preflight.job import prepare_job
from tests.support import FIXTURES, ROOT, hub, megalith
from tests.train.runs import VOCAB

WORD = next(word for word in VOCAB.read_text().split() if word.isalpha())


def pair_files(folder, rows, parts=("train", "validation")):
    for name, texts in zip(("sources", "targets"), zip(*rows, strict=True), strict=True):
        (folder / name).write_text("".join(f"{text}\n" for text in texts))
    return [f"data.{part}.{name}={folder / name}" for part in parts for name in ("sources", "targets")]


def test_the_best_of_a_score_is_its_highest(run):
    best = (
        "checkpoint.monitor=validation_exact_string_match",
        "checkpoint.export_best=true",
        "checkpoint.keep=1",
    )
    result = run("pairs", "duration.steps=40", "validation.every=10", "checkpoint.on_validation=false", *best)
    scores = result.column("validation_exact_string_match")
    step = max(zip(scores, result.steps_with("val_loss"), strict=True))[1]
    assert min(scores) < max(scores)
    torch.testing.assert_close(
        result.weights, read_checkpoint_weights(result.folder / f"checkpoints/step={step}")
    )


def test_the_start_is_exported_when_training_only_harms(run, baseline):
    base = baseline("gpt")
    harm = (
        f"init_from={base.folder}",
        "optimizer.lr=5",
        "validation.at_start=true",
        "checkpoint.export_best=true",
    )
    run("gpt", *harm, "duration.pause_every=2", name="run")
    result = run("gpt", *harm, name="run")
    assert result.steps_with("val_loss") == [0, 4]
    torch.testing.assert_close(result.weights, base.weights)


@pytest.mark.parametrize("data", ["data.prefixes=x", "data.kind=chat data.train.files=x lora.rank=8"])
def test_giving_a_setting_its_usual_value_changes_no_other(baseline, tmp_path, data):
    short = [f"init_from={baseline('gpt').folder}/model", f"run_dir={tmp_path}/run", *data.split()]
    config = load_settings([*short, "duration.patience=2"]).config
    usual = flatten(config.model_dump(mode="json", include={"optimizer", "schedule", "batch", "checkpoint"}))
    assert (usual["schedule.kind"], usual["schedule.warmup_fraction"]) == ("cosine", 0.03)
    # A warm-up of 0 asks for none, and a micro-batch that is given is each rank's own.
    for field in usual.keys() - {"schedule.warmup", "batch.micro_size"}:
        given = load_settings_with([*short, "duration.patience=2"], {field: usual[field]})
        assert given.config == config, field

    # The short form of a config leaves out only what comes back by itself.
    plain = [*short, "schedule.kind=constant", "schedule.warmup=0", "batch.shared=false"]
    (tmp_path / "run.yaml").write_text(migrate(plain))
    assert load_settings(tmp_path / "run.yaml").config == load_settings(plain).config


def test_a_nemo_file_whose_mode_is_left_over_is_refused():
    files = [
        f"model.data.{part}_ds.{side}_file_name=x"
        for part in ("train", "validation")
        for side in ("src", "tgt")
    ]
    sizes = [
        f"megalith.model.{size}" for size in ("family=t5", "num_layers=1", "hidden_size=8", "num_heads=1")
    ]
    callback = "exp_manager.checkpoint_callback_params"
    settings = [
        FIXTURES / "settings/megatron_t5_finetune.yaml",
        *files,
        *sizes,
        "model.restore_from_path=null",
    ]
    assert load_settings(settings).config.checkpoint.mode == "max"
    with pytest.raises(TrainError, match=f"add {callback}.mode=min"):
        load_settings([*settings, f"{callback}.monitor=validation_loss"])


def test_validation_frames_and_spells_as_training_does_and_skips_blank_pairs(run, corpus, tmp_path):
    a, b, c = (corpus / "train.src").read_text().split()[:3]
    rows = [(f"{a} {a} {a} {b}", f"{b} ."), ("", ""), (f"{a} {a} {a} {c}", f"{c} .")]
    framing = ("data.train.cut=left", "data.train.max_source_length=3", "data.train.add_bos=true")
    own = ("data.validation.max_source_length=null", "data.validation.max_target_length=null")
    learns = ("batch.global_size=2", "batch.micro_size=2", "duration.steps=60", "model.num_layers=1")
    result = run("pairs", *pair_files(tmp_path, rows), *framing, *own, *learns)
    assert result.column("validation_exact_string_match") == [1]
    assert Predictor(result.folder).predict(rows[0][0]) == [rows[0][1]]


def test_targets_that_cannot_be_spelt_stop_the_run_until_their_characters_are_added(
    run, refusal, baseline, tmp_path
):
    files = pair_files(tmp_path, [(WORD, f"{WORD} < {WORD}"), (f"{WORD} {WORD}", f"{{ {WORD} }}")])
    settings = (*files, f"init_from={baseline('pairs').folder}", "batch.global_size=2", "batch.micro_size=2")
    message = refusal("pairs", *settings)
    assert (
        "2 of the 2 targets" in message
        and "cannot spell < { }" in message
        and "add_characters=true" in message
    )
    settings += ("data.add_characters=true", "duration.steps=60", "schedule.kind=constant")
    run("pairs", *settings, "duration.pause_every=30", name="run")
    assert run("pairs", *settings, name="run").column("validation_exact_string_match") == [1]


def test_pairs_full_of_special_tokens_stop_until_the_user_says_what_they_are(configs, refusal, tmp_path):
    files = pair_files(tmp_path, [("the [MASK] the", "the")] * 12)
    assert "data.allow_special=true" in refusal("pairs", *files)
    for allowed in (True, False):
        job = prepare_job(load_settings([configs["pairs"], *files, f"data.allow_special={allowed}"]).config)
        assert (job.task.tokenizer.mask_id in job.samples.batch(np.arange(1))["tokens"]) == allowed


def test_a_gpt_reads_sentence_data_as_whole_documents(configs, corpus):
    settings = (f"data.prefixes={corpus}/sentences", "data.split=1", "data.seq_length=8")
    job = prepare_job(load_settings([configs["gpt"], *settings]).config)
    documents, samples = IndexedDataset(corpus / "documents"), job.samples._sources[0]
    order, _, shuffle = samples.indices
    stream = np.concatenate([documents[number][:-1] for number in order])
    assert (samples.batch(np.argsort(shuffle))["tokens"].ravel() == stream[: 8 * len(shuffle)]).all()


def test_a_continuation_that_meets_the_position_limit_is_marked(baseline):
    predictor = Predictor(baseline("gpt").folder)
    predictor.tokenizer.eos_id = None
    rows = predictor.rows(["the", "the " * 30], Decoding(max_new_tokens=12))
    assert [row.get("truncated", False) for row in rows] == [False, True]


@pytest.mark.parametrize("name", ["1.10", "0131", "2024_01", "1e3", "no", "12:30"])
def test_a_name_keeps_its_spelling(configs, tmp_path, name):
    (tmp_path / "run.yaml").write_text(f"{configs['gpt'].read_text()}run_dir: {name}\n")
    assert load_settings(str(tmp_path / "run.yaml")).config.run_dir == name
    config = load_settings([configs["gpt"], f"log.wandb_name={name}", f"data.prefixes=[{name},a]"]).config
    assert (config.log.wandb_name, config.data.prefixes) == (name, [name, "a"])
    nemo = load_settings(
        [FIXTURES / "settings/megatron_bert.yaml", f"exp_manager.name={name}", "model.data.data_prefix=[x]"]
    )
    assert Path(nemo.config.run_dir).name == name


def test_check_does_not_call_absurd_epochs_no_problem(configs):
    assert check(str(configs["gpt"])).endswith("No problems found.")
    verdict = check([configs["gpt"], "duration.steps=1000000"]).rpartition("\n\n")[2]
    assert "unlikely to be meant" in verdict and "epochs of" in verdict and "duration.steps" in verdict


@pytest.mark.parametrize(
    ("kind", "change", "key"),
    [
        ("bert", "data.prefixes={}/documents", "set model.sentence_head_layers to 0"),
        ("t5", "data.decoder_length=2", "Raise data.decoder_length, or lower data.mask_probability"),
        ("gpt", "data.format=lazy", "data.format is lazy"),
        ("gpt", "data.split=a,b", "Give data.split up to three"),
        ("hdf5", "model.token_types=1", "Raise model.token_types"),
    ],
)
def test_the_data_librarys_messages_name_the_runs_keys(refusal, corpus, kind, change, key):
    assert key in refusal(kind, change.format(corpus))


@pytest.mark.slow
def test_t5_small_learns_spaced_punctuation_and_characters_that_it_lacked(tmp_path):
    rows = [("fog", "is it foggy ?"), ("less", "a < b"), ("greater", "if (a<b) { go }"), ("set", "{ x }")]
    settings = [
        ROOT / "configs/t5-finetune.yaml",
        f"init_from={hub('google-t5/t5-small')}",
        f"run_dir={tmp_path}/run",
    ]
    settings += [
        *pair_files(tmp_path, rows),
        "batch.micro_size=4",
        "duration.epochs=150",
        "validation.every=50",
    ]
    with pytest.raises(TrainError, match="cannot spell"):
        train(settings)
    learns = [
        "data.add_characters=true",
        "optimizer.lr=1e-3",
        "model.hidden_dropout=0",
        "model.ffn_dropout=0",
    ]
    assert train([*settings, *learns])["validation_exact_string_match"] == 1
    assert megalith("convert", tmp_path / "run", tmp_path / "hf", "--to", "hf").exit_code == 0
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "hf")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")
    for source, target in rows:
        ids = model.generate(**tokenizer(source, return_tensors="pt"), max_new_tokens=20)[0]
        assert tokenizer.decode(ids, skip_special_tokens=True) == target
