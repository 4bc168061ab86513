"""A resumed run may change its blend, and each corpus goes on from where it stood. Validation data is held out."""

import json
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest

from megalith.indexed_data import IndexedDataset, IndexedDatasetWriter
from megalith.train import TrainError, check, load_settings, show_batch, train
from megalith.train.engine import loader
from megalith.train.preflight.job import prepare_job
from tests.support import FIXTURES, megalith
from tests.train.conftest import WORDS
from tests.train.runs import CALM_ADAM, VOCAB, Run, assert_same_run, before_step

QUICK = ("model.num_layers=1", "validation.test_batches=0", "batch.micro_size=8", "checkpoint.keep=0")


@pytest.fixture
def trained(monkeypatch):
    """The tokens of each sample that this process trains on."""
    samples, load = [], loader.load_batches

    def noting(job, world, source, batches, *rest, **options):
        def batch_by_batch():
            for indices in batches:
                if len(samples) < job.timeline.total_samples:
                    samples.extend(source.batch(indices)["tokens"].tolist())
                yield indices

        del samples[job.progress.consumed_samples :]  # The loader of a paused run has read ahead.
        return load(job, world, source, batch_by_batch(), *rest, **options)

    monkeypatch.setattr(loader, "load_batches", noting)
    return samples


def blend(corpus, **weights):
    prefixes = ",".join(str(corpus / name) for name in weights)
    return [f"data.prefixes=[{prefixes}]", f"data.weights={[*weights.values()]}"]


def drawn_by_check(settings):
    rows = (line.split() for line in check(settings).splitlines() if line.strip().startswith("training"))
    return {Path(row[1]).name: int(row[-2]) for row in rows}


@pytest.mark.parametrize(("kind", "order"), [("gpt", "single"), ("bert", "cyclic"), ("t5", "single")])
def test_each_corpus_goes_on_from_its_own_position(configs, corpus, tmp_path, trained, kind, order):
    common = [configs[kind], *QUICK, f"data.order={order}", "duration.pause_every=1", "validation.batches=0"]
    phases = [
        [*blend(corpus, sentences=3, other=1), "duration.steps=3"],
        [*blend(corpus, other=1), "duration.steps=3"],
        [*blend(corpus, other=1, sentences=7), "duration.steps=4", "data.restart=true"],
        [*blend(corpus, sentences=1, other=1), "duration.steps=4"],
    ]
    for phase in phases:
        settings = [*common, *phase, f"run_dir={tmp_path}/run"]
        foretold = drawn_by_check(settings)
        train(settings)

    # A run on one corpus alone tells that corpus's samples, in their order.
    places = {}
    for name in ("sentences", "other"):
        alone = [*common, *blend(corpus, **{name: 1}), "data.order=single", f"run_dir={tmp_path}/new"]
        job = prepare_job(load_settings([*alone, "duration.steps=5"]).config)
        own = job.data._builder.build(*job.data._chosen[0][1:3], "training")
        samples = own.batch(np.arange(len(own)))["tokens"].tolist()
        places[name] = [samples.index(sample) for sample in trained if sample in samples]
        assert len(set(places[name])) == len(places[name]) == foretold[name]
        assert order == "cyclic" or places[name] == list(range(foretold[name]))
    assert sum(foretold.values()) == len(trained) == 32
    assert order == "cyclic" or foretold == {"sentences": 6 + 0 + 7 + 4, "other": 2 + 8 + 1 + 4}
    if kind == "gpt":
        spell = job.task.tokenizer.decode
        shown = [re.findall(r"input: +(.*)", show_batch(settings, step)) for step in range(1, 5)]
        for text, sample in zip(np.ravel(shown), trained, strict=True):
            assert text.startswith(spell(sample, skip_special=False))


def test_new_weights_resume_exactly_and_on_any_layout(run, corpus, tmp_path):
    common = (*QUICK, "batch.micro_size=4", CALM_ADAM, "duration.steps=5")
    first = run("gpt", *common, *blend(corpus, documents=1), "duration.pause_every=2", name="unbroken")
    shutil.copytree(first.folder, tmp_path / "broken")
    second = blend(corpus, documents=1, other=3)
    unbroken = run("gpt", *common, *second, name="unbroken")
    run("gpt", *common, *second, "duration.pause_every=3", name="broken")
    # The same blend in another order and other units is no new one.
    broken = run(
        "gpt", *common, *blend(corpus, other=0.75, documents=0.25), "hardware.devices=2", name="broken"
    )
    assert broken.column("loss")[:3] == unbroken.column("loss")[:3]
    assert broken.column("loss") == pytest.approx(unbroken.column("loss"), rel=1e-5)


def test_a_longer_run_goes_on_as_one_that_was_always_so_long(run, corpus, baseline):
    settings = (*QUICK, *blend(corpus, documents=3, other=1))
    run("gpt", *settings, "duration.steps=2", name="run")
    assert_same_run(run("gpt", *settings, name="run"), baseline("gpt", *settings))


def test_a_corpus_that_was_written_over_is_no_new_blend(run, refusal, corpus, tmp_path):
    def copy(name, new):
        for ending in ("bin", "idx"):
            shutil.copy(corpus / f"{name}.{ending}", tmp_path / f"{new}.{ending}")

    copy("documents", "one"), copy("other", "two")
    settings = (*QUICK, *blend(tmp_path, one=1, two=1))
    run("gpt", *settings, "duration.pause_every=2", name="run")
    copy("sentences", "two")
    assert re.search(r"two \(.*\) in data.prefixes is not what the run trained on", refusal("gpt", *settings))


def test_other_probabilities_give_each_files_unseen_rows_first(run, configs, tmp_path, trained):
    for name, words in (("a", WORDS[:16]), ("b", WORDS[16:32])):
        (tmp_path / f"{name}.txt").write_text("\n".join(words))
    files = [f"data.train.{side}=[{tmp_path}/a.txt,{tmp_path}/b.txt]" for side in ("sources", "targets")]
    settings = (*QUICK, *files, "data.validation=null", "data.restart=true", "duration.pause_every=1")
    for probabilities in ("[1,0]", "[1,3]", "[1,1]"):
        folder = run("pairs", *settings, f"data.probabilities={probabilities}", name="run").folder
    words = [VOCAB.read_text().splitlines()[sample[0]] for sample in trained[:24]]
    for own in (WORDS[:16], WORDS[16:32]):
        seen = [word for word in words if word in own][:16]
        assert len(set(seen)) == len(seen) > 4
    table = check([configs["pairs"], *settings, "data.probabilities=[1,1]", f"run_dir={folder}"])
    assert "leave out the 16 samples" in table and table.count("50.0%      8") == 2


def test_validating_on_the_training_text_needs_consent(configs, corpus, tmp_path):
    dataset = IndexedDataset(corpus / "documents")
    for ending in ("bin", "idx"):
        (tmp_path / f"link.{ending}").symlink_to(f"{dataset.prefix}.{ending}")
    with IndexedDatasetWriter(tmp_path / "wider", dtype=np.int32) as writer:
        writer.add_documents(dataset.read(0, dataset.num_tokens), dataset.lengths, [1] * len(dataset))
    for part, name in (
        ("validation", dataset.prefix),
        ("validation", tmp_path / "link"),
        ("test", tmp_path / "wider"),
    ):
        settings = [configs["gpt"], "data.split=1", f"data.{part}_prefixes=[{corpus}/other,{name}]"]
        with pytest.raises(TrainError, match=rf"{name} in data.{part}_prefixes .* data.allow_overlap=true"):
            check(settings)
    check([*settings, "data.allow_overlap=true"])
    check([*settings, "validation.test_batches=0"])

    flags = (
        "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --seq-length 8 --micro-batch-size 2 --lr 0.1 "
        f"--train-iters 2 --tokenizer-type BertWordPieceCase --vocab-file {VOCAB} "
        f"--train-data-path {dataset.prefix} --valid-data-path {tmp_path}/link"
    )
    with pytest.raises(
        TrainError, match=r"in --valid-data-path .* in --train-data-path.* megalith.data.allow_overlap"
    ):
        check(flags.split())


def test_a_corpus_that_has_left_the_blend_is_still_no_validation_data(run, refusal, corpus):
    run(
        "gpt",
        *QUICK,
        *blend(corpus, documents=1, other=1),
        "data.split=1",
        "duration.pause_every=2",
        name="run",
    )
    message = refusal("gpt", *QUICK, "data.split=1", f"data.validation_prefixes={corpus}/other")
    assert "has been trained on earlier in this run" in message


@pytest.fixture
def released(tmp_path, monkeypatch):
    """The results of release c52f3ea, whose paused runs are in the current folder."""
    with tarfile.open(FIXTURES / "released/c52f3ea-data.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_text())


@pytest.mark.parametrize("name", ["extended", "overlap", "continued", "mixture"])
def test_an_earlier_releases_runs_go_on_as_they_would_have(released, name):
    train([f"{name}.yaml", "duration.pause_every=4"])
    train([f"{name}.yaml"])
    for column, values in released[name].items():
        assert Run(Path("runs", name)).column(column) == pytest.approx(values, rel=1e-5), column


def test_an_earlier_releases_runs_take_new_weights(released):
    def inputs(steps, *settings):
        return [text for step in steps for text in re.findall(r"input: .*", show_batch(settings, step))]

    before = inputs([1, 2], "blend.yaml", "run_dir=new")
    assert inputs([1, 2], "blend.yaml", "data.weights=[1,5]") == before
    assert not {*before} & {*inputs([3, 4, 5, 6], "blend.yaml", "data.weights=[1,5]")}
    # Validation follows the weights, so its scores are ranked against the earlier ones only while those stay.
    jobs = [prepare_job(load_settings(["blend.yaml", *more]).config) for more in ([], ["data.weights=[1,5]"])]
    assert [job.evaluations["validation"][0].digest == job.resumed.validation for job in jobs] == [
        True,
        False,
    ]
    before = inputs([1, 2], "mixture.yaml", "run_dir=new")
    assert not {*before} & {
        *inputs([3, 4], "mixture.yaml", "data.probabilities=[1,1.1]", "data.restart=true")
    }


def test_an_earlier_releases_sweep_without_checkpoints_is_not_trained_again(released):
    command = "train blend.yaml run_dir=runs/sweep checkpoint.enabled=false --multirun seed=range(1,2)"
    with before_step(1, pytest.fail):
        assert "finished" in megalith(*command.split()).stdout
