"""A mistake gets one message, with status 2, before anything is written."""

import shutil

import pytest

from megalith.indexed_data import IndexedDatasetWriter
from tests.support import megalith

MISTAKES = [
    ("bert", "data.split=999,1,0", "leaves the validation part"),
    ("bert", "data.prefixes={corpus}/documents", "--split-sentences"),
    ("bert", "data.prefixes={corpus}/absent", "absent"),
    ("bert", "data.prefixes=???", "data.prefixes is still ???"),
    ("bert", "data.format=lazy", "lazy"),
    ("bert", "batch.global_size=6", "such as 4 or 8"),
    ("bert", "batch.micro_size=0", "batch.micro_size cannot be 0"),
    ("bert", "batch.accumulation=2", "batch.accumulation must be 1"),
    ("bert", "optimizer.wieght_decay=0", "Did you mean optimizer.weight_decay?"),
    ("bert", "optimiser.lr=0", "Did you mean optimizer?"),
    ("bert", "optimizer.lr=fast", "optimizer.lr cannot be 'fast'"),
    ("bert", "optimizer.lr=[1", "cannot read the override"),
    ("bert", "optimizer.lr=${{nowhere}}", "cannot be resolved"),
    ("bert", "--lr", "key=value"),
    ("bert", "data.seq_length=64", "above model.max_positions"),
    ("bert", "data.eod_mask_loss=true", "means nothing to a bert model"),
    ("bert", "model.moe.num_experts=2", "means nothing to a bert model"),
    ("bert", "model.num_heads=5", "not a multiple"),
    ("bert", "model.vocab_size=10", "the tokenizer has"),
    ("bert", "tokenizer=null", "there is no tokenizer"),
    ("bert", "duration.steps=null", "the run has no end"),
    ("bert", "schedule.min_lr=1", "above optimizer.lr"),
    ("bert", "hardware.devices=[0]", "lists GPUs"),
    ("bert", "hardware.nodes=2", "torchrun"),
    ("bert", "checkpoint.monitor=val_los", "never logged"),
    ("bert", "checkpoint.resume=required", "no checkpoint to resume"),
    ("bert", "checkpoint.resume_from=nowhere", "no checkpoint and no run"),
    ("bert", "version=4", "upgrade Megalith"),
    ("gpt", "batch.ramp=[2,2,10]", "multiple of batch.micro_size"),
    ("t5", "tokenizer.extra_ids=0", "tokenizer.extra_ids"),
    ("t5", "data.decoder_length=3", "decoder"),
    ("hdf5", "model.vocab_size=100", "vocabulary"),
    ("hdf5", "model.max_positions=4", "model.max_positions"),
    ("pairs", "data.train.targets={corpus}/dev.tgt", "50"),
    ("pairs", "batch.global_size=64", "fewer than one batch"),
    ("pairs", "data.validation.names=[a,b]", "one for each source file"),
    ("pairs", "data.validation.metric.name=meteor", "must be one of"),
    (
        "pairs",
        "data.validation.metric.name=accuracy data.validation.metric.class_labels=[yes_,no_]",
        "line 1",
    ),
    ("pairs", "data.validation.pad_as_bos=true", "one start token"),
    ("pairs", "model.family=gpt", "trains a t5 model"),
]


@pytest.mark.parametrize(("kind", "settings", "expected"), MISTAKES)
def test_mistakes_are_named(configs, corpus, tmp_path, kind, settings, expected):
    result = megalith(
        "train", configs[kind], f"run_dir={tmp_path}/run", *settings.format(corpus=corpus).split()
    )
    assert (result.exit_code, result.stdout) == (2, "")
    assert expected in result.stderr
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "holds no settings"),
        (b"- a\n- b\n", "holds no settings"),
        (b"model:\n\tfamily: gpt\n", "line 2"),
        (b"model:\n  family: gpt\n  family: bert\n", "duplicate key"),
        (b"\xff\x00\x01", "not valid YAML"),
        (b"model: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
    ],
)
def test_unreadable_files_are_named(tmp_path, content, expected):
    (tmp_path / "run.yaml").write_bytes(content)
    result = megalith("train", tmp_path / "run.yaml")
    assert result.exit_code == 2
    assert expected in result.stderr


def test_a_truncated_bin_file(configs, corpus, tmp_path):
    shutil.copy(corpus / "documents.idx", tmp_path)
    (tmp_path / "documents.bin").write_bytes((corpus / "documents.bin").read_bytes()[:-10])
    result = megalith("train", configs["gpt"], f"data.prefixes={tmp_path}/documents")
    assert result.exit_code == 2
    assert "documents.bin" in result.stderr


@pytest.mark.parametrize("extra", ["data.workers=0", "data.workers=1", "hardware.devices=2"])
def test_a_bad_id_that_the_first_check_misses_is_named_when_its_batch_is_built(
    configs, tmp_path, monkeypatch, extra
):
    with IndexedDatasetWriter(tmp_path / "bad", vocab_size=1000) as writer:
        for number in range(20):
            writer.add_document([[999 if number == 3 else 9] * 24])
    monkeypatch.setattr("megalith.indexed_data.samples.gpt.check_ids", lambda *_, **__: None)
    result = megalith(
        "train", configs["gpt"], f"run_dir={tmp_path}/run", f"data.prefixes={tmp_path}/bad", extra
    )
    assert result.exit_code == 2
    assert "999" in result.stderr
    assert "Traceback" not in result.stderr
    assert (tmp_path / "run" / "config.yaml").exists()


@pytest.mark.parametrize("sanity_batches", [0, 1])
def test_a_model_that_overflows_in_fp16(configs, tmp_path, sanity_batches):
    settings = ("precision.dtype=fp16", "model.init_std=300", f"validation.sanity_batches={sanity_batches}")
    result = megalith("train", configs["pairs"], f"run_dir={tmp_path}", *settings)
    assert result.exit_code == 2
    assert "change precision.dtype to bf16" in result.stderr
    assert len((tmp_path / "metrics.jsonl").read_text().splitlines()) == 1 - sanity_batches


def test_a_long_streak_of_skipped_steps_ends_the_run(configs, tmp_path):
    result = megalith(
        "train", configs["gpt"], f"run_dir={tmp_path}", "optimizer.lr=1e30", "duration.steps=80"
    )
    assert result.exit_code == 2
    assert "not finite in 50 steps in a row" in result.stderr
