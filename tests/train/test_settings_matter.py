"""Each native setting changes the run in the way that it says."""

import json
import math

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megalith.indexed_data import IndexedDataset
from megalith.train import load_settings
from megalith.train.preflight.job import prepare_job
from tests.support import megalith
from tests.train.runs import assert_other_losses, assert_same_run

CHANGES = {
    "bert": [
        "seed=1",
        "optimizer.lr=0.02",
        "optimizer.beta1=0.5",
        "optimizer.beta2=0.5",
        "optimizer.epsilon=0.01",
        "optimizer.weight_decay=0.5",
        "optimizer.clip=0",
        "schedule.kind=linear",
        "schedule.warmup=2",
        "schedule.warmup_fraction=0.5",
        "data.order=cyclic",
        "data.split=50,25,25",
        "data.seq_length=16",
        "data.mask_probability=0.4",
        "data.short_probability=0.9",
        "schedule.warmup=2 schedule.warmup_start=0.02",
        "model.hidden_dropout=0.1",
        "model.sentence_head_layers=0",
    ],
    "gpt": [
        "data.shuffle_documents=false",
        "data.eod_mask_loss=true",
        "data.reset_position_ids=true",
        "data.reset_attention_mask=true",
    ],
    "hdf5": ["data.shuffle=false", "data.drop_last=true", "data.max_predictions=1", "data.max_rows=5"],
    "pairs": [
        "data.shuffle=false",
        "data.train.add_bos=true",
        "data.train.add_eos=false",
        "data.train.max_source_length=3",
        "data.train.max_target_length=2",
        "data.train.pad_as_bos=true data.validation.pad_as_bos=true",
    ],
}


@pytest.mark.parametrize(("kind", "change"), [(kind, change) for kind in CHANGES for change in CHANGES[kind]])
def test_a_setting_changes_the_losses(run, baseline, kind, change):
    assert_other_losses(run(kind, *change.split()), baseline(kind))


def test_how_files_are_read_changes_no_result(run, baseline, tmp_path):
    reading = ("data.mmap=true", "data.warmup=true", "data.workers=2", "data.format=mmap")
    assert_same_run(run("gpt", *reading, f"data.cache_dir={tmp_path}/cache"), baseline("gpt"))
    assert list(tmp_path.glob("cache/*"))


def first_tokens(configs, kind, *overrides, count=400):
    job = prepare_job(load_settings([configs[kind], "duration.steps=50", *overrides]).config)
    return job.samples.batch(np.arange(min(count, len(job.samples))))["tokens"]


@pytest.mark.parametrize(("weights", "share"), [("[1,3]", 0.75), ("[1,0]", 0), ("null", 0.24)])
def test_weights_set_each_corpus_share(configs, corpus, weights, share):
    prefixes = f"data.prefixes=[{corpus}/documents,{corpus}/other]"
    tokens = first_tokens(configs, "gpt", prefixes, f"data.weights={weights}")
    assert np.mean([len(set(row)) <= 3 for row in tokens]) == pytest.approx(share, abs=0.04)


def test_pair_files_are_mixed_by_temperature_or_by_probabilities(configs, corpus, tmp_path):
    (tmp_path / "few").write_text("the\n" * 5)
    files = [f"data.train.{side}=[{corpus}/train.src,{tmp_path}/few]" for side in ("sources", "targets")]

    def share_of_few(setting):
        return np.mean((first_tokens(configs, "pairs", *files, setting) != 0).sum(1) == 2)

    assert share_of_few("data.temperature=1") < 0.25 < share_of_few("data.temperature=100") < 0.65
    assert share_of_few("data.probabilities=[1,9]") > 0.8


def test_long_pairs_are_cut_on_the_chosen_side_and_reported(configs, caplog):
    whole = first_tokens(configs, "pairs")
    row = int((whole != 0).sum(1).argmax())
    ids = whole[row][whole[row] != 0].tolist()
    short = "data.train.max_source_length=3"
    assert first_tokens(configs, "pairs", short)[row].tolist() == [*ids[:2], ids[-1]]
    assert first_tokens(configs, "pairs", short, "data.train.cut=left")[row].tolist() == ids[-3:]
    assert "have their source cut on the left" in caplog.text


@pytest.mark.parametrize(
    ("kind", "settings", "consumed"),
    [
        ("pairs", "duration.epochs=1", [8, 16, 24, 32, 40, 48]),
        ("pairs", "duration.epochs=1 data.drop_last=false", [8, 16, 24, 32, 40, 48, 50]),
        ("pairs", "duration.epochs=2 duration.steps=7", [8, 16, 24, 32, 40, 48, 56]),
        ("gpt", "duration.samples=30", [8, 16, 24]),
        ("gpt", "duration.steps=4 batch.ramp=[4,4,8]", [4, 8, 16, 24]),
        ("gpt", "duration.steps=2 batch.global_size=null batch.accumulation=3", [12, 24]),
    ],
)
def test_the_length_of_a_run(run, kind, settings, consumed):
    assert run(kind, "duration.steps=null", *settings.split()).column("consumed_samples") == consumed


def test_an_epoch_of_indexed_data_is_one_pass_over_its_tokens(run, corpus):

    tokens = IndexedDataset(corpus / "documents").lengths[:96].sum()
    assert (
        run("gpt", "duration.steps=null", "duration.epochs=1").column("step")[-1] == (tokens - 1) // 24 // 8
    )


def test_a_schedule_in_samples_follows_the_ramp(run):
    ramp = (
        "batch.ramp=[4,4,8]",
        "schedule.unit=samples",
        "schedule.warmup=20",
        "schedule.warmup_from_zero=true",
    )
    assert run("gpt", *ramp).column("lr") == pytest.approx([0, 0.002, 0.004, 0.008])


@pytest.mark.parametrize(
    ("to_fit", "rates"), [(False, [10, 9, 8, 7, 6, 5]), (True, [10, 8.33, 6.67, 5, 3.33, 1.67])]
)
def test_the_schedule_restarts_once(run, to_fit, rates):
    run("gpt", "schedule.kind=linear", name="run")
    again = (
        "schedule.kind=linear",
        "duration.steps=10",
        "schedule.restart=true",
        f"schedule.restart_to_fit={to_fit}",
    )
    run("gpt", *again, "duration.pause_every=7", name="run")
    assert run("gpt", *again, name="run").column("lr")[4:] == pytest.approx(
        [r / 1000 for r in rates], rel=0.01
    )


def test_pausing_after_some_minutes(run):
    paused = run("gpt", "duration.pause_after_minutes=1e-9")
    assert paused.checkpoints == ["step=1"]
    assert not (paused.folder / "model").exists()


@pytest.mark.parametrize(
    ("kind", "settings", "steps"),
    [
        ("gpt", "validation.every=3", [3, 4]),
        ("gpt", "validation.at_start=true", [0, 4]),
        ("gpt", "validation.batches=0", []),
        ("gpt", "data.split=9,0,1", []),
        ("pairs", "validation.every=null validation.every_epochs=0.5 duration.steps=7", [3, 6, 7]),
    ],
)
def test_when_validation_runs(run, kind, settings, steps):
    assert run(kind, *settings.split()).steps_with("val_loss") == steps


@pytest.mark.parametrize(
    ("kind", "settings", "part", "count"),
    [
        ("gpt", "", "validation", 16),
        ("gpt", "", "test", 8),
        ("gpt", "validation.test_fraction=0.3", "test", 5),
        ("pairs", "", "validation", 11),
        ("pairs", "validation.fraction=0.5", "validation", 5),
        ("pairs", "data.validation.drop_last=true", "validation", 8),
        ("pairs", "data.validation.global_batch_size=3", "validation", 6),
    ],
)
def test_how_much_is_evaluated(configs, kind, settings, part, count):
    job = prepare_job(load_settings([configs[kind], *settings.split()]).config)
    assert len(job.evaluations[part][0].indices) == count


def test_validation_counts_every_token_once_unless_it_drops_the_last(configs, corpus):

    def labels(*overrides):
        job = prepare_job(load_settings([configs["gpt"], "validation.batches=null", *overrides]).config)
        (part,) = job.evaluations["validation"]
        return (part.source.batch(part.indices)["labels"] >= 0).sum()

    tokens = IndexedDataset(corpus / "documents").lengths[96:108].sum()
    assert labels() == tokens - 1
    assert labels("validation.drop_last=true") == (tokens - 1) // (8 * 24) * 8 * 24


def test_shuffled_validation_picks_other_rows(configs):
    config = load_settings([configs["pairs"], "validation.batches=1", "data.validation.shuffle=true"]).config
    indices = prepare_job(config).evaluations["validation"][0].indices.tolist()
    assert len(set(indices)) == 8
    assert indices != list(range(8))


def test_rows_and_their_optional_columns(run, tmp_path):
    extras = (
        "log.timers=true",
        "log.batch_size=true",
        "log.perplexity=true",
        f"log.file={tmp_path}/logs/text",
    )
    board = ("log.tensorboard=true", f"log.tensorboard_dir={tmp_path}/board", "log.tensorboard_queue=1")
    result = run("moe", "duration.steps=7", "log.every=3", *extras, *board)
    assert result.steps_with("loss") == [1, 3, 6, 7]
    first = result.rows[0]
    assert first["tokens_per_second"] == pytest.approx(8 * 24 / first["step_seconds"])
    assert first["parameters_on_rank"] == sum(weight.numel() for weight in result.weights.values())
    assert [sum(layer) for layer in first["expert_load"]] == [8 * 24]
    assert result.column("val_perplexity") == pytest.approx([math.exp(result.column("val_loss")[0])])
    assert "step 3 | loss " in (tmp_path / "logs" / "text").read_text()
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    assert [event.value for event in events.Scalars("loss")] == pytest.approx(result.column("loss"))
    tags = {"step_seconds", "data_wait_seconds", "batch_size", "val_perplexity", "expert_load/layer_0_min"}
    assert tags <= set(events.Tags()["scalars"])


@pytest.mark.parametrize("shown", [True, False])
def test_progress_goes_to_stderr_and_results_to_stdout(configs, tmp_path, shown):
    result = megalith("train", configs["gpt"], f"run_dir={tmp_path}/[bold]run", f"log.progress={shown}")
    assert json.loads(result.stdout)["step"] == 4
    assert ("tokens/s" in result.stderr) == shown
    assert "[bold]run" in result.stderr


def test_a_terminal_gets_a_live_line(configs, tmp_path, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    stderr = megalith("train", configs["gpt"], f"run_dir={tmp_path}").stderr
    assert "\x1b[2K" in stderr
    assert "left" in stderr


def test_weights_and_biases_gets_the_rows(run, monkeypatch, tmp_path):
    import wandb

    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb"))
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    result = run("gpt", "log.wandb=true", "log.wandb_project=my-project", "log.wandb_name=my-run")
    wandb.teardown()
    (record,) = result.folder.glob("wandb/offline-run-*/*.wandb")
    assert all(word in record.read_bytes() for word in (b"my-project", b"my-run", b"grad_norm", b"val_loss"))
