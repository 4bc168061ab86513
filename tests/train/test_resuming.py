"""A resume goes on as the user meant, or stops before it has changed anything."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from megalith.indexed_data import IndexedDataset, IndexedDatasetWriter
from megalith.train import Predictor, TrainError, check, convert, load_settings, train
from megalith.train.checkpoint.tensors import read_checkpoint_weights
from megalith.train.preflight.job import prepare_job
from tests.support import FIXTURES, megalith
from tests.train.conftest import WORDS
from tests.train.runs import VOCAB, Run, assert_same_run, contents

PAUSED = "duration.pause_every=2"


def test_a_finished_run_refuses_settings_that_would_train_nothing(copy_of, run, refusal):
    finished = copy_of("gpt")
    for change in (
        "optimizer.lr=0.5",
        "model.hidden_dropout=0.3",
        "precision.dtype=bf16",
        "duration.steps=3",
    ):
        message = refusal("gpt", change)
        assert f"{change.partition('=')[0]} was" in message and "another run_dir" in message
    before = contents(finished.folder)
    run("gpt", "log.every=5", name="run")
    assert contents(finished.folder) == before


def test_a_later_model_outlives_the_first_command_and_a_return_to_its_checkpoint(copy_of, run, refusal):
    copy_of("gpt")
    later = run("gpt", "duration.steps=6", "checkpoint.enabled=false", name="run")
    weights = later.weights
    assert "has reached step 6" in refusal("gpt")
    torch.testing.assert_close(Predictor(later.folder).model.state_dict(), weights)
    run("gpt", "duration.steps=5", name="run")
    torch.testing.assert_close(Run(later.folder / "run_0").weights, weights)


def test_a_run_that_has_gone_past_its_export_stands_for_its_newest_weights(copy_of, run, tmp_path):
    copy_of("gpt")
    folder = run("gpt", "duration.steps=9", "duration.pause_every=6", name="run").folder
    newest = dict(read_checkpoint_weights(folder / "checkpoints/step=6"))
    convert(folder, tmp_path / "converted" / "model")
    torch.testing.assert_close(Predictor(folder).model.state_dict(), newest)
    torch.testing.assert_close(Run(tmp_path / "converted").weights, newest)
    torch.testing.assert_close(run("gpt", f"init_from={folder}", "optimizer.lr=0").weights, newest)


def test_a_resume_needs_neither_its_first_weights_nor_its_tokenizer(baseline, run, refusal, tmp_path):
    base = shutil.copytree(baseline("gpt").folder / "model", tmp_path / "base")
    start = (f"init_from={base}", f"tokenizer.vocab_file={base}/vocab.txt")
    unbroken = run("gpt", *start)
    run("gpt", *start, PAUSED, name="run")
    shutil.rmtree(base)
    assert "(init_from) would never be read" in refusal("gpt", f"init_from={unbroken.folder}")
    assert_same_run(run("gpt", *start, name="run"), unbroken)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt", "data.seq_length=16 seed=1 data.order=cyclic data.split=90,5,5 data.shuffle_documents=false"),
        ("bert", "data.seq_length=16 data.short_probability=0.5"),
        ("pairs", "data.shuffle=false seed=1"),
        ("hdf5", "data.max_rows=9"),
    ],
)
def test_settings_that_move_the_data_are_refused(copy_of, refusal, kind, changes):
    copy_of(kind, PAUSED)
    for change in changes.split():
        message = refusal(kind, change)
        assert f"{change.partition('=')[0]} was" in message and "data.restart=true" in message


def reversed_copy(prefix, output):
    dataset = IndexedDataset(prefix)
    with IndexedDatasetWriter(output, dtype=dataset.dtype) as writer:
        for sequence in range(len(dataset)):
            writer.add_document([dataset[sequence][::-1]])


def test_data_is_known_by_its_content_and_not_by_its_name_or_size(
    copy_of, run, refusal, baseline, corpus, tmp_path
):
    copy_of("gpt", PAUSED)
    reversed_copy(corpus / "documents", tmp_path / "moved")
    assert "moved (3," in refusal("gpt", f"data.prefixes={tmp_path}/moved")
    reversed_copy(tmp_path / "moved", tmp_path / "restored")
    assert_same_run(run("gpt", f"data.prefixes={tmp_path}/restored", name="run"), baseline("gpt"))


def test_other_targets_and_other_shards_are_other_data(copy_of, refusal, corpus, tmp_path):
    folder = copy_of("pairs", PAUSED).folder
    message = refusal("pairs", f"data.train.targets={corpus}/train.src")
    assert "train.src in data.train.targets is not what the run trained on" in message
    shutil.rmtree(folder)
    copy_of("hdf5", PAUSED)
    (tmp_path / "shards").mkdir()
    for old, new in ("01", "10"):
        shutil.copy(FIXTURES / f"hdf5/training_{old}.hdf5", tmp_path / f"shards/training_{new}.hdf5")
    assert "in data.path is not what the run trained on" in refusal("hdf5", f"data.path={tmp_path}/shards")


def test_one_changed_token_of_a_large_dataset_is_noticed(run, refusal, tmp_path):
    with IndexedDatasetWriter(tmp_path / "large", dtype=np.uint16) as writer:
        writer.add_documents(np.arange(2_000_000) % 70, [20_000] * 100, [1] * 100)
    settings = (f"data.prefixes={tmp_path}/large", "data.split=1", PAUSED)
    run("gpt", *settings, name="run")
    digest = IndexedDataset(tmp_path / "large").digest
    with (tmp_path / "large.bin").open("r+b") as file:
        file.seek(100_000)
        file.write(b"\x01")
    assert IndexedDataset(tmp_path / "large").digest == digest
    assert "in data.prefixes is not what the run trained on" in refusal("gpt", *settings)


def test_a_refusal_names_the_setting_or_the_file_that_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    a, b, c = WORDS[:3]
    rows, template = (
        f"prompt,response,other\n{a} {b} {c},{b},{a}\n{c} {b},{a},{c}\n",
        "{{ m.content }} [SEP] ",
    )
    Path("rows.csv").write_text(rows)
    Path("chat.jinja").write_text(template := f"{{% for m in messages %}}{template}{{% endfor %}}")
    settings = (
        "model.family=gpt model.num_layers=1 model.hidden_size=8 model.num_heads=2 data.kind=chat run_dir=run "
        f"tokenizer.source={VOCAB} data.train.files=rows.csv data.chat_template=chat.jinja log.tensorboard=false "
        "duration.steps=2 duration.pause_every=1 precision.dtype=fp32"
    ).split()
    train(settings)

    def reason(*changes):
        with pytest.raises(TrainError, match="cannot resume") as refused:
            check([*settings, *changes])
        return str(refused.value).partition("step=1: ")[2].partition(", so its place")[0]

    assert reason("data.max_length=4") == "data.max_length was None and is 4"
    assert reason("data.answers_only=false") == "data.answers_only was True and is False"
    assert reason("data.columns.response=other") == "data.columns.response was None and is other"
    Path("chat.jinja").write_text(template.replace("[SEP] ", "[SEP] [CLS] "))
    assert reason() == "chat.jinja in data.chat_template is not what the run began with"
    Path("chat.jinja").write_text(template)
    Path("rows.csv").write_text(rows.replace(c, a))
    assert reason() == "rows.csv in data.train.files is not what the run trained on"


def test_a_refusal_names_the_tokenizers_flag(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(VOCAB, "vocab.txt")
    tokenizer = ["--tokenizer-type", "BertWordPieceLowerCase", "--vocab-file", "vocab.txt"]
    text = FIXTURES / "text/corpus.jsonl"
    megalith("preprocess", "--input", text, "--output-prefix", "recorded", "--append-eod", *tokenizer)
    flags = (
        "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --micro-batch-size 2 --lr 0.1 "
        "--train-iters 2 --exit-interval 1 --split 1 --data-path recorded_text_document --save run --load run"
    ).split()
    train([*flags, *tokenizer])
    with pytest.raises(
        TrainError, match="--tokenizer-type was BertWordPieceLowerCase and is BertWordPieceCase"
    ):
        check([*flags, "--tokenizer-type", "BertWordPieceCase", *tokenizer[2:]])
    Path("vocab.txt").write_text(VOCAB.read_text().replace(f"\n{WORDS[0]}\n", "\nzzz\n"))
    with pytest.raises(TrainError, match=r"vocab\.txt in --vocab-file is not what the run began with"):
        check([*flags, *tokenizer])


def test_new_data_begins_at_its_start_once_and_counts_its_own_epochs(copy_of, run, configs, corpus):
    folder = copy_of("gpt").folder
    new = (f"data.prefixes={corpus}/other", "data.restart=true", "duration.steps=null", "duration.epochs=1")
    fresh = prepare_job(load_settings([configs["gpt"], *new, f"run_dir={folder}-fresh"]).config)

    def rest():
        job = prepare_job(load_settings([configs["gpt"], *new, f"run_dir={folder}"]).config)
        count = job.timeline.total_samples - job.progress.consumed_samples
        return job.samples.batch(job.order.take(job.progress.data_position, count)[0])["tokens"].tolist()

    whole = fresh.samples.batch(np.arange(fresh.timeline.total_samples))["tokens"].tolist()
    assert rest() == whole
    run("gpt", *new, "duration.pause_every=6", name="run")
    assert rest() == whole[16:]


def test_text_that_was_trained_on_is_never_scored(copy_of, run, refusal):
    copy_of("gpt", PAUSED)
    smaller = ("data.split=50,30,20", "data.restart=true")
    assert "would score, as validation data" in refusal("gpt", *smaller)
    run("gpt", *smaller, "validation.batches=0", "duration.pause_every=3", name="run")
    assert "would score, as validation data" in refusal("gpt", *smaller)


def test_a_split_that_keeps_the_training_part_goes_on(copy_of, run, baseline):
    copy_of("gpt", PAUSED)
    assert run("gpt", "data.split=8,2,0", name="run").column("loss") == baseline("gpt").column("loss")


@pytest.mark.parametrize(("first", "second"), [("epochs=1", "epochs=2"), ("samples=48", "samples=96")])
def test_the_schedule_restarts_with_any_extension(run, first, second):
    settings = (
        "duration.steps=null",
        "schedule.kind=linear",
        "schedule.restart=true",
        "validation.batches=0",
    )
    run("pairs", *settings, f"duration.{first}", name="run")
    rates = run("pairs", *settings, f"duration.{second}", name="run").column("lr")
    assert rates[6] == rates[0] == 0.01 > rates[5]


def test_epochs_follow_the_samples_under_a_ramp(run):
    settings = ("data.split=20,10,70", "batch.ramp=[4,4,24]", "validation.every=null", "duration.steps=12")
    result = run("gpt", *settings, "validation.test_batches=0")
    length = prepare_job(load_settings(result.folder / "config.yaml").config).data.epoch_length()
    consumed = [0, *result.column("consumed_samples")]
    assert result.column("epoch") == [count // length for count in consumed[:-1]]
    ends = [step for step in range(1, 12) if consumed[step] // length > consumed[step - 1] // length]
    assert result.steps_with("val_loss") == [*ends, 12] and len(ends) > 1


def test_epochs_follow_the_rows_after_a_resume_at_another_batch_size(run):
    settings = ("duration.steps=null", "duration.epochs=2", "validation.every=null")
    run("pairs", *settings, PAUSED, name="run")
    # Of 50 rows: 8, 8, 16, 16, and 3 x 16.
    result = run("pairs", *settings, "batch.global_size=16", name="run")
    assert (result.column("epoch"), result.steps_with("val_loss")) == ([0, 0, 0, 0, 1, 1, 1], [4, 7])


def test_tensorboard_shows_each_step_once(run):
    settings = ("log.tensorboard=true", "checkpoint.every=2")
    folder = run("gpt", *settings, name="run").folder
    shutil.rmtree(folder / "checkpoints/step=4")
    shutil.rmtree(folder / "model")
    for _ in range(2):
        run("gpt", *settings, name="run")
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    steps = {
        name: [event.step for event in events.Tensors(name)] for name in ("loss", "val_loss", "test_loss")
    }
    assert steps == {"loss": [1, 2, 3, 4], "val_loss": [4], "test_loss": [4]}


def test_an_epoch_that_a_larger_batch_ends_early_is_validated(run):
    settings = ("duration.steps=null", "duration.epochs=2", "validation.every=null")
    run("pairs", *settings, "duration.pause_every=5", name="run")
    assert run("pairs", *settings, "batch.global_size=16", name="run").steps_with("val_loss") == [5, 8]


def test_scores_on_other_validation_data_are_not_compared(run, refusal, corpus):
    best = ("checkpoint.export_best=true", "checkpoint.mode=max")  # So that step 4 would win.
    other = (f"data.validation.sources={corpus}/train.src", f"data.validation.targets={corpus}/train.tgt")
    run("pairs", *best, name="run")
    assert "train.src in data.validation.sources is not what" in refusal("pairs", *best, *other)
    result = run("pairs", *best, *other, "duration.steps=12", name="run")
    assert result.column("val_loss")[0] > result.column("val_loss")[1]
    torch.testing.assert_close(result.weights, read_checkpoint_weights(result.folder / "checkpoints/step=12"))


@pytest.mark.parametrize("monitor", ["val_loss", "loss"])
def test_the_best_checkpoint_on_earlier_validation_data_stays(run, monitor):
    settings = (
        "validation.every=1",
        "checkpoint.on_validation=true",
        "checkpoint.keep=1",
        "checkpoint.mode=max",
    )
    first = run("gpt", *settings, "duration.steps=3", name="run")
    losses = first.column("val_loss")
    best = f"step={losses.index(max(losses)) + 1}"
    assert first.checkpoints == [best, "step=3"]
    other = ("data.split=80,20,0", f"checkpoint.monitor={monitor}", "duration.steps=6")
    earlier = [name for name in run("gpt", *settings, *other, name="run").checkpoints if name <= "step=3"]
    assert earlier == ([best] if monitor == "val_loss" else [best, "step=3"])


def test_a_run_folder_under_the_home_folder(configs, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~/earlier").mkdir(parents=True)
    folders = [
        load_settings([configs["gpt"], f"run_dir=~/{name}"]).config.run_dir for name in ("new", "earlier")
    ]
    assert folders == [f"{tmp_path}/home/new", f"{tmp_path}/~/earlier"]
