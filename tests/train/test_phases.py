"""Blends with phases and with many shards, runs that are counted in tokens, and fill-in-the-middle."""

import re
import resource
import subprocess
import sys

import numpy as np
import pytest

from megalith.indexed_data import IndexedDataset, IndexedDatasetWriter
from megalith.tokenize import load_tokenizer
from megalith.train import TrainError, check, load_settings, show_batch
from megalith.train.preflight.job import prepare_job
from tests.support import FIXTURES, megalith
from tests.train.runs import CALM_ADAM, assert_other_losses, assert_same_run, before_step, layout

LENGTH, BATCH = 24, 8
STEP = LENGTH * BATCH


def write_numbered(prefix, corpus, count):
    """Each document is one sample long, and its first three tokens tell its corpus and its number."""
    with IndexedDatasetWriter(prefix, vocab_size=64) as writer:
        for number in range(count):
            writer.add_document([[10 + corpus, 10 + number // 40, 10 + number % 40, *range(10, 7 + LENGTH)]])


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    folder = tmp_path_factory.mktemp("three")
    for corpus, (name, count) in enumerate({"web": 100, "code": 21, "math": 60}.items()):
        write_numbered(folder / name, corpus, count)
    return [
        f"data.prefixes=[{folder}/web,{folder}/code,{folder}/math]",
        CALM_ADAM,
        "validation.test_batches=0",
    ]


def phases(*weights, steps=3):
    tokens = [f"tokens: {steps * STEP}, "] * (len(weights) - 1) + [""]
    return (
        "data.phases=["
        + ", ".join(f"{{{t}weights: {w}}}" for t, w in zip(tokens, weights, strict=True))
        + "]"
    )


PHASES = [phases([1, 3, 0], [1, 0, 1], [0, 3, 1]), "duration.steps=null", f"duration.tokens={8.5 * STEP:e}"]


def drawn(settings):
    """The corpus and the number of each sample of the run."""
    job = prepare_job(load_settings(settings).config)
    tokens = job.samples.batch(np.arange(job.timeline.total_samples))["tokens"] - 10
    return [(corpus, 40 * high + low) for corpus, high, low in tokens[:, :3].tolist()]


@pytest.mark.parametrize("order", ["single", "cyclic"])
def test_phases_draw_by_their_weights_and_repeat_nothing_early(configs, three, tmp_path, order):
    settings = [configs["gpt"], *three, *PHASES, f"data.order={order}", f"run_dir={tmp_path}"]
    samples = drawn(settings)
    counts = [
        np.bincount([corpus for corpus, _ in samples[n : n + 24]], minlength=3).tolist() for n in (0, 24, 48)
    ]
    assert (len(samples), counts[1:]) == (9 * BATCH, [[12, 0, 12], [0, 18, 6]])
    assert counts[0] == pytest.approx([6, 18, 0], abs=1)
    # The last document of a pass has no token to follow it, so it gives no sample.
    for corpus, size in enumerate([79, 16, 47]):
        own = [number for one, number in samples if one == corpus]
        for start in range(0, len(own), size):
            assert len(set(own[start : start + size])) == len(own[start : start + size])

    rows = re.findall(r"^ +(\d) +\d+ to \d+ +\S+/(\w+) +\S+% +(\d+)", check(settings), re.MULTILINE)
    names = ["web", "code", "math"]
    assert rows == [(str(n + 1), names[c], str(k)) for n in range(3) for c, k in enumerate(counts[n]) if k]
    tokenizer = prepare_job(load_settings(settings).config).task.tokenizer
    shown = show_batch(settings, 8)
    for corpus, number in samples[7 * BATCH : 8 * BATCH]:
        assert tokenizer.decode([10 + corpus, 10 + number // 40, 10 + number % 40]) in shown


def test_a_run_with_phases_is_killed_and_resumed_on_another_layout(run, baseline, three):
    def kill():
        raise SystemError

    unbroken = baseline("gpt", *three, *PHASES)
    assert unbroken.column("consumed_tokens") == [STEP * step for step in range(1, 10)]
    with before_step(6, kill), pytest.raises(SystemError):
        run("gpt", *three, *PHASES, "checkpoint.every=2", name="run")
    resumed = run("gpt", *three, *PHASES, *layout("2"), name="run")
    assert_same_run(
        resumed, unbroken, 1e-5, scores=("val_loss", "val_loss_web", "val_loss_code", "val_loss_math")
    )
    assert resumed.column("consumed_tokens") == unbroken.column("consumed_tokens")


def test_a_resumed_run_takes_new_phases_as_if_it_had_always_had_them(run, baseline, three):
    first = [phases([1, 3, 0], [1, 0, 1], [1, 1, 1]), *PHASES[1:], "duration.pause_every=5"]
    run("gpt", *three, *first, name="run")
    assert_same_run(run("gpt", *three, *PHASES, name="run"), baseline("gpt", *three, *PHASES))


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("data.phases=[{weights: [1]}, {weights: [1]}]", "phase 1 of data.phases needs tokens"),
        ("data.phases=[{weights: [1, 1]}]", "phase 1 of data.phases needs one weight for each dataset"),
        ("data.phases=[{tokens: 5}]", "runs to the end, so remove its tokens"),
        (
            "data.fim.split_token=nothing-like-it",
            "data.fim.split_token is nothing-like-it, which is no token",
        ),
    ],
)
def test_mistakes_are_named(configs, setting, message):
    with pytest.raises(TrainError, match=message):
        check([configs["gpt"], setting])


def test_tokens_cannot_end_a_run_whose_samples_differ_in_length(configs):
    with pytest.raises(TrainError, match=r"duration\.tokens is for pretraining"):
        check([configs["pairs"], "duration.tokens=100"])


def test_a_folder_or_a_pattern_stands_for_its_datasets(configs, tmp_path):
    for corpus, (name, count) in enumerate({"web/0": 90, "web/1": 30, "code": 60}.items()):
        write_numbered(tmp_path / name, corpus, count)
    common = [configs["gpt"], f"run_dir={tmp_path}/run"]
    listed = drawn(
        [
            *common,
            f"data.prefixes=[{tmp_path}/web/0,{tmp_path}/web/1,{tmp_path}/code]",
            "data.weights=[3,1,4]",
        ]
    )
    for name in ("web", "web/*", "w*/?.bin"):
        assert (
            drawn([*common, f"data.prefixes=['{tmp_path}/{name}',{tmp_path}/code]", "data.weights=[1,1]"])
            == listed
        )


def test_many_shards_stay_within_the_limit_on_open_files(configs, tmp_path):
    for shard in range(150):
        write_numbered(tmp_path / "web" / f"{shard:03}", shard % 50, 3 + shard // 20)
    command = [sys.executable, "-m", "megalith", "check", configs["gpt"], f"data.prefixes={tmp_path}/web"]
    command += ["data.allow_overlap=true", "data.mmap=true", "--build-indices"]

    def lower_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (290, 290))

    process = subprocess.run(command, capture_output=True, text=True, preexec_fn=lower_limit)
    assert process.returncode == 0, process.stderr
    assert len(re.findall(r"^ +training .*/web +\d+ ", process.stdout, re.MULTILINE)) == 1


@pytest.fixture(scope="module")
def code(tmp_path_factory):
    """Settings for a GPT on byte-level BPE, whose tokenizer lacks the markers of fill-in-the-middle."""
    folder, corpus = tmp_path_factory.mktemp("code"), ["--input", FIXTURES / "text" / "corpus.jsonl"]
    megalith(
        "tokenizer",
        "train",
        *corpus,
        "--tokenizer-type",
        "GPT2BPETokenizer",
        "--vocab-size",
        500,
        "--output",
        folder,
    )
    megalith("preprocess", *corpus, "--tokenizer", folder, "--append-eod", "--output-prefix", folder / "c")
    tokenizer = ["tokenizer.type=null", "tokenizer.vocab_file=null", f"tokenizer.source={folder}"]
    return [*tokenizer, f"data.prefixes={folder}/c_text_document"]


def test_a_run_with_fim_adds_its_markers_and_resumes_exactly(run, baseline, code):
    unbroken = baseline("gpt", *code, "data.fim.rate=0.9")
    assert_other_losses(unbroken, baseline("gpt", *code, "data.fim.rate=0"))
    run("gpt", *code, "data.fim.rate=0.9", "duration.pause_every=2", name="run")
    assert_same_run(run("gpt", *code, "data.fim.rate=0.9", name="run"), unbroken)
    assert megalith("test", unbroken.folder, "--input", code[3].partition("=")[2]).exit_code == 0
    tokenizer = load_tokenizer(unbroken.folder / "model")
    size = load_tokenizer(code[2].partition("=")[2]).vocab_size
    assert [tokenizer.token_to_id(f"<fim_{name}>") - size for name in ("prefix", "middle", "suffix")] == [
        0,
        1,
        2,
    ]


def test_fim_follows_megatrons_flags_and_keeps_every_text(code, tmp_path):
    folder = code[2].partition("=")[2]
    flags = (
        "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --micro-batch-size 1 --train-iters 1 --lr 1"
    )
    flags += f" --seq-length 1500 --max-position-embeddings 1500 --split 1,0,0 --data-path {folder}/c_text_document"
    flags += f" --save {tmp_path} megalith.tokenizer.source={folder} --fim-middle-token <m>"
    dataset, tokenizer = IndexedDataset(f"{folder}/c_text_document"), load_tokenizer(folder)
    originals = {tokenizer.decode(dataset[number]) for number in range(len(dataset))}

    def documents(more):
        job = prepare_job(load_settings(f"{flags} {more}".split()).config)
        text = job.task.tokenizer.decode(job.samples.batch(np.arange(1))["tokens"][0], skip_special=False)
        return text.split("<|endoftext|>")[1:-1]

    assert set(documents("--fim-rate 0")) <= originals
    for spm_rate in (0, 1):
        found = documents(f"--fim-rate 1 --fim-spm-rate {spm_rate}")
        parts = [re.fullmatch("(?s)<fim_prefix>(.*)<fim_suffix>(.*)<m>(.*)", text).groups() for text in found]
        assert {prefix + middle + suffix for prefix, suffix, middle in parts} <= originals
        assert any(prefix for prefix, _, _ in parts) != spm_rate
    halved = documents("--fim-data")
    assert 0 < sum("<m>" in text for text in halved) < len(halved)
    start = documents("--fim-rate 0")[0].split()[0]
    assert all(
        text.startswith((start, "<fim_prefix>"))
        for text in documents(f"--fim-rate 1 --fim-no-prefix {start}")
    )
    assert any(text.startswith(start) for text in documents(f"--fim-rate 1 --fim-no-prefix {start}"))
    for text in documents("--fim-rate 1 --fim-split-sample . --fim-fragment-rate 1"):
        assert [piece.count("<m>") for piece in text.split(".") if piece] == [1] * len(
            [*filter(None, text.split("."))]
        )
    assert not any(
        "<m>" in text
        for text in documents("--fim-rate 1 --fim-split-sample . --fim-fragment-rate 0")
        if "." in text
    )


def test_fim_follows_nemos_keys():
    def fim_of(*keys):
        config = FIXTURES / "settings" / "megatron_gpt.yaml"
        return load_settings(
            [config, "model.data.data_prefix=[1,web]", *(f"++model.data.{key}" for key in keys)]
        ).config.data.fim

    keys = ["fim.rate=0.9", "fim.extra_tokens.middle=<m>", "fim.extra_tokens.pad=<p>", "fim.no_prefix=null"]
    assert fim_of("add_fim=false", *keys) is None
    assert fim_of("add_fim=true").rate == 0.5
    fim = fim_of("add_fim=true", *keys, "fim.split_sample=<file>", "fim.fragment_rate=0.25")
    assert (fim.rate, fim.middle_token, fim.split_token, fim.fragment_rate) == (0.9, "<m>", "<file>", 0.25)
    assert fim_of("add_fim=true", "fim.split_sample=null", "fim.fragment_rate=0.25").split_token is None
