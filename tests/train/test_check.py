"""`megalith check` and `megalith data batch` say what `megalith train` does."""

import re
import shutil

import numpy as np
import pytest

from megalith.indexed_data import IndexedDataset, IndexedDatasetWriter
from megalith.train import TrainError, check, load_settings, show_batch
from megalith.train.engine import stepping
from megalith.train.preflight.job import prepare_job
from megalith.train.tools.check.batches import step_indices
from tests.support import FIXTURES, megalith
from tests.train.runs import VOCAB

QUICK = ("validation.batches=0", "validation.test_batches=0", "model.num_layers=1")


def numbers(text, start):
    """Those on the first line that starts so."""
    line = next(line for line in text.splitlines() if line.strip().startswith(start))
    return [
        float(word.replace(",", "")) for word in re.findall(r"(?<= )[\d,.]+(?:e-\d+|e\+\d+)?(?=[ %]|$)", line)
    ]


def preprocess(prefix, tokenizer_type, *flags):
    corpus = FIXTURES / "text" / "corpus.jsonl"
    tokenizer = ("--tokenizer-type", tokenizer_type, "--vocab-file", VOCAB)
    assert (
        megalith("preprocess", "--input", corpus, "--output-prefix", prefix, *tokenizer, *flags).exit_code
        == 0
    )
    return f"data.prefixes={prefix}_text_document"


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("bert", "schedule.kind=cosine schedule.warmup=1"),
        ("gpt", "batch.ramp=[4,4,8] schedule.kind=linear schedule.unit=samples"),
        ("pairs", "schedule.kind=linear"),
        ("hdf5", "model.hidden_size=4"),
    ],
)
def test_it_foretells_the_run(configs, run, kind, overrides):
    settings = [*overrides.split(), *QUICK, "checkpoint.enabled=false"]
    text, trained = check([configs[kind], *settings]), run(kind, *settings)
    assert numbers(text, "Model") == [sum(weight.numel() for weight in trained.weights.values())]
    assert numbers(text, "Length")[:2] == [4, trained.column("consumed_samples")[-1]]
    assert numbers(text, "rate") == pytest.approx(trained.column("lr"), rel=0.01)


def test_each_corpus_of_a_blend(configs, corpus):
    blend = (f"data.prefixes=[{corpus}/documents,{corpus}/other]", "data.weights=[3,1]", "duration.steps=100")
    text = check([configs["gpt"], *blend])
    documents = IndexedDataset(corpus / "documents")
    tokens = sum(len(documents[n]) for n in range(96))
    samples = (tokens - 1) // 24
    assert numbers(text, "training") == [96, tokens, samples, 75, 600, round(600 / samples, 2)]
    assert numbers(text, "Length") == [100, 800, 800 * 24]
    assert [line.split()[0] for line in text.splitlines() if "/other" in line] == [
        "training",
        "validation",
        "test",
    ]


@pytest.mark.parametrize("command", ["check", "train"])
@pytest.mark.parametrize(
    ("kind", "overrides", "expected"),
    [
        (
            "gpt",
            "data.prefixes=[first,second] data.seq_length=99 batch.global_size=6 run_dir=/dev/null/run data.split=a",
            ["at first", "at second", "model.max_positions", "such as 4 or 8", "not a folder", "split 'a'"],
        ),
        (
            "pairs",
            "data.train.sources=first data.validation.targets=second checkpoint.resume=required",
            ["first cannot be read", "second cannot be read", "no checkpoint"],
        ),
        (
            "bert",
            "data.prefixes=??? optimizer.lr=fast optimizer.clpi=1",
            ["still ???", "'fast'", "optimizer.clip?"],
        ),
    ],
)
def test_all_problems_come_at_once(configs, tmp_path, command, kind, overrides, expected):
    result = megalith(command, configs[kind], f"run_dir={tmp_path}/run", *overrides.split())
    assert (result.exit_code, result.stdout) == (2, "")
    assert f"{len(expected)} problems" in result.stderr
    assert [text for text in expected if text not in result.stderr] == []


@pytest.mark.parametrize("kind", ["gpt", "bert"])
def test_it_writes_only_indices_and_only_on_request(configs, corpus, tmp_path, kind):
    for path in corpus.glob("sentences.*"):
        shutil.copy(path, tmp_path)
    settings = [configs[kind], f"data.prefixes={tmp_path}/sentences", f"run_dir={tmp_path}/run"]
    assert megalith("check", *settings).exit_code == 0
    assert len(list(tmp_path.iterdir())) == 2
    assert "indices are built" in megalith("check", *settings, "--build-indices").stdout
    built = sorted(tmp_path.rglob("*"))
    prepare_job(load_settings(settings).config)
    assert sorted(tmp_path.rglob("*")) == built
    assert not (tmp_path / "run").exists()


def test_a_clusters_settings_need_no_gpu(corpus, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    flags = (
        "--num-layers 2 --hidden-size 16 --num-attention-heads 4 --seq-length 24 --micro-batch-size 2 --lr 0.1 "
        "--global-batch-size 64 --train-iters 5 --tensor-model-parallel-size 2 --use-flash-attn --split 9,1 "
        f"--tokenizer-type BertWordPieceCase --vocab-file {VOCAB} --data-path {corpus}/documents"
    ).split()
    assumed = megalith("check", *flags)
    assert "2 GPUs elsewhere are assumed" in assumed.stderr
    assert re.search(r"--use-flash-attn\n +Kernels are chosen", assumed.stdout)
    assert numbers(megalith("check", *flags, "--gpus", 16).stdout, "Batch") == [64, 2, 4, 8]
    assert "--global-batch-size (64) must be" in megalith("check", *flags, "--gpus", 6).stderr


@pytest.mark.parametrize(
    ("overrides", "warning"),
    [
        ("schedule.warmup=1", ""),
        ("schedule.warmup=50 schedule.length=1000", "never reaches its peak"),
        (
            "schedule.warmup_fraction=0.1 schedule.length=1000",
            "schedule.warmup_fraction warms up for 100 steps",
        ),
        ("schedule.tail=50", "schedule.tail (50) leaves no time to decay"),
        ("schedule.tail=15", "at its minimum for 75% of the run"),
    ],
)
def test_a_schedule_that_swallows_the_run(configs, overrides, warning):
    result = megalith(
        "check", configs["gpt"], "duration.steps=20", "schedule.kind=linear", *overrides.split()
    )
    assert warning in result.stderr if warning else not result.stderr


def test_the_tokenizer_is_compared_with_the_data(configs, tmp_path):
    same = megalith("check", configs["gpt"], preprocess(tmp_path / "same", "BertWordPieceLowerCase"))
    assert "it made the data" in same.stdout
    assert "without --append-eod" in same.stderr
    cased = preprocess(tmp_path / "cased", "BertWordPieceCase", "--append-eod")
    result = megalith("train", configs["gpt"], cased, f"run_dir={tmp_path}/run")
    assert result.exit_code == 2
    assert "made with another tokenizer" in result.stderr


def test_unrecorded_data_that_leaves_much_of_the_vocabulary_unused(configs, tmp_path):
    with IndexedDatasetWriter(tmp_path / "low") as writer:
        writer.add_document([np.arange(1 << 20) % 20])
    command = ("check", configs["gpt"], f"data.prefixes={tmp_path}/low", "data.split=1")
    result = megalith(*command)
    assert (result.exit_code, "reach only 19" in result.stderr) == (2, True)
    assert "does not record its own" in megalith(*command, "data.trust_tokenizer=true").stdout


@pytest.fixture
def seen(monkeypatch):
    """The sample indices of each step that the trainer takes."""
    steps, load = [], stepping.load_training

    def noting(job, world, batches, rounds):
        return load(job, world, (steps.append(indices.tolist()) or indices for indices in batches), rounds)

    monkeypatch.setattr(stepping, "load_training", noting)
    return steps


@pytest.mark.parametrize(
    ("kind", "overrides"),
    [
        ("gpt", "batch.ramp=[4,4,8] data.order=cyclic"),
        ("pairs", "data.drop_last=true"),
        ("pairs", "data.drop_last=false"),
    ],
)
def test_each_steps_samples_are_found_after_a_run_was_extended(configs, run, seen, kind, overrides):
    overrides = [*overrides.split(), *QUICK, "batch.global_size=12"]
    run(kind, *overrides, "duration.steps=3", name="run")
    settings = [*overrides, "duration.steps=11"]
    folder = run(kind, *settings, name="run").folder
    finished = prepare_job(load_settings([configs[kind], f"run_dir={folder}", *settings]).config)
    assert [step_indices(finished, step).tolist() for step in range(1, 12)] == seen


def test_steps_before_a_change_of_batch_size_are_refused_and_later_ones_found(configs, run, seen):
    folder = run("pairs", *QUICK, name="run").folder
    settings = [*QUICK, "batch.global_size=12", "duration.steps=10"]
    job = prepare_job(load_settings([configs["pairs"], f"run_dir={folder}", *settings]).config)
    run("pairs", *settings, name="run")
    assert [step_indices(job, step).tolist() for step in range(5, 11)] == seen[4:]
    with pytest.raises(TrainError, match="batch size or the data changed"):
        step_indices(job, 2)


def test_a_batch_is_decoded(configs, corpus):
    result = megalith("data", "batch", configs["pairs"], "data.shuffle=false", "--step", 2, "--rows", 3)
    sources, targets = ((corpus / f"train.{side}").read_text().splitlines()[8:11] for side in ("src", "tgt"))
    assert re.findall(r"input: +(.*) \[SEP\]", result.stdout) == sources
    assert re.findall(r"target: (.*) \[SEP\]", result.stdout) == targets
    masked = show_batch([configs["bert"], "run_dir=/dev/null/unwritable"], 1)
    assert masked.count("input:  [CLS]") == masked.count("second part:") == 8
    assert "[MASK]" in masked
    assert "input:  101 " in show_batch([configs["hdf5"]], 1)
    assert "steps 1 to 4" in megalith("data", "batch", configs["gpt"], "--step", 5).stderr
