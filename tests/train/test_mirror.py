"""Runs on data in S3, whose checkpoints are mirrored there."""

import shutil
import time

import fsspec
import pytest

from megalith.indexed_data import DataError, OutageError
from megalith.train import TrainError, check
from tests.object_store import SECRET, upload
from tests.support import megalith
from tests.train.runs import DROPOUT, Run, assert_same_run, before_step, contents

SAVING = (*DROPOUT, "checkpoint.every=1", "checkpoint.keep=1")


@pytest.fixture(autouse=True)
def impatient(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("megalith.train.checkpoint.uploader._FINAL_SECONDS", 0)


def complete(mirror):
    store, path = fsspec.core.url_to_fs(str(mirror))
    store.invalidate_cache()
    return sorted(name.split("/")[-2] for name in store.glob(f"{path}/checkpoints/*/checkpoint.json"))


def failing_uploads(monkeypatch, fails):
    """Makes the upload of each file for which `fails` is true break off halfway."""
    put = fsspec.get_filesystem_class("file").put_file

    def put_half(store, source, target):
        put(store, source, target)
        if fails(target):
            store.pipe_file(target, store.cat_file(target)[:20])
            raise ConnectionError("the link is down")

    monkeypatch.setattr(fsspec.get_filesystem_class("file"), "put_file", put_half)


def test_a_run_on_s3_data_resumes_from_its_mirror_on_a_fresh_machine(
    run, baseline, configs, corpus, bucket, tmp_path, caplog
):
    upload(corpus.glob("documents.*"), f"{bucket}/data")
    settings = [
        *DROPOUT,
        f"data.prefixes={bucket}/data",
        f"checkpoint.mirror={bucket}/first",
        "data.workers=1",
    ]
    settings += [f"data.object_cache={tmp_path}/cache", "data.object_cache_gb=0.001"]
    run("gpt", *settings, "duration.pause_every=2", name="run")
    assert 0 < (tmp_path / "cache" / "blocks-v1").stat().st_size <= 10**6
    for folder in ("run", "cache", "home"):
        shutil.rmtree(tmp_path / folder)
    assert "restores step 2 from it" in check([configs["gpt"], *settings, f"run_dir={tmp_path}/run"])
    resumed = run("gpt", *settings, name="run")
    assert_same_run(resumed, baseline("gpt", *DROPOUT))
    assert complete(f"{bucket}/first") == resumed.checkpoints == ["step=2", "step=4"]
    assert SECRET not in caplog.text and not any(
        SECRET.encode() in one for one in contents(tmp_path / "run").values()
    )

    upload((resumed.folder / "model").iterdir(), f"{bucket}/export")
    starts = [
        run("gpt", f"init_from={source}", "duration.steps=1")
        for source in (resumed.folder, f"{bucket}/first")
    ]
    assert_same_run(*starts)
    sources = (f"{bucket}/export", resumed.folder)
    there, here = (megalith("predict", source, "--text", "the", "--max-new-tokens", 3) for source in sources)
    assert (there.exit_code, there.stdout) == (0, here.stdout)


@pytest.mark.parametrize("broken", [".distcp", "checkpoint.json"])
def test_an_upload_that_was_cut_short_is_passed_over(run, baseline, tmp_path, monkeypatch, broken):
    settings = [*SAVING, f"checkpoint.mirror={tmp_path}/mirror"]
    run("gpt", *settings, "duration.pause_every=1", name="run")
    with (
        monkeypatch.context() as patch,
        pytest.raises(TrainError, match=r"step 2 is not in checkpoint\.mirror.*link is down"),
    ):
        failing_uploads(patch, lambda name: "step=2" in name and name.endswith(broken))
        run("gpt", *settings, "duration.pause_every=2", name="run")
    assert "step=2" in {path.name for path in tmp_path.glob("run/checkpoints/*")}
    shutil.rmtree(tmp_path / "run")
    resumed = run("gpt", *settings, name="run")
    assert_same_run(resumed, baseline("gpt", *DROPOUT))
    assert sorted(path.name for path in tmp_path.glob("mirror/checkpoints/*")) == resumed.checkpoints


def test_training_goes_on_through_an_outage_and_the_mirror_catches_up(run, tmp_path, monkeypatch, caplog):
    failures, is_down = [], [True]

    def fails(name):
        failures.extend([name] * is_down[0])
        return is_down[0]

    def recover():
        while not failures:
            time.sleep(0.01)
        is_down[0] = False

    failing_uploads(monkeypatch, fails)
    with before_step(4, recover):
        finished = run("gpt", *SAVING, "checkpoint.keep=-1", f"checkpoint.mirror={tmp_path}/mirror")
    assert complete(tmp_path / "mirror") == finished.checkpoints == [f"step={step}" for step in range(1, 5)]
    assert "is tried again" in caplog.text


def test_a_damaged_copy_is_passed_over_and_a_folder_that_is_behind_catches_up(run, baseline, tmp_path):
    settings = [*SAVING, "checkpoint.keep=-1", f"checkpoint.mirror={tmp_path}/mirror"]
    run("gpt", *settings, "duration.pause_every=1", name="run")
    run("gpt", *settings, "duration.pause_every=3", name="elsewhere")
    next(tmp_path.glob("mirror/checkpoints/step=3/*.distcp")).write_bytes(b"damaged")
    taken, unbroken = [], baseline("gpt", *DROPOUT)
    with before_step(3, lambda: taken.append(3)):
        assert_same_run(run("gpt", *settings, name="run"), unbroken)
    assert not taken  # It has resumed after step 2.


def test_another_runs_mirror_is_never_written_over(run, configs, tmp_path):
    mirror = f"checkpoint.mirror={tmp_path}/mirror"
    run("gpt", mirror, "duration.steps=1", name="first")
    run("gpt", "duration.steps=1", name="second")
    before = contents(tmp_path / "mirror")
    for name, more in (
        ("first", "checkpoint.resume=never"),
        ("second", "seed=1234"),
        ("third", "checkpoint.resume=never"),
    ):
        with pytest.raises(TrainError, match="holds the checkpoints of another run"):
            run("gpt", mirror, more, name=name)
    assert contents(tmp_path / "mirror") == before
    with pytest.raises(TrainError, match="is inside run_dir"):
        run("gpt", f"checkpoint.mirror={tmp_path}/run/copy", name="run")
    with pytest.raises(ValueError, match="set them in the environment") as caught:
        run("gpt", f"checkpoint.mirror=s3://key:{SECRET}@bucket/run", name="run")
    assert SECRET not in str(caught.value) and not (tmp_path / "run").exists()


def test_a_run_that_has_mirrored_only_its_initial_weights_starts_again(run, baseline, tmp_path):
    def kill():
        raise SystemError

    settings = [*DROPOUT, "validation.at_start=true", f"checkpoint.mirror={tmp_path}/mirror"]
    for name in ("run", "run", "elsewhere"):
        with before_step(1, kill), pytest.raises(SystemError):
            run("gpt", *settings, name=name)
        assert complete(tmp_path / "mirror") == ["step=0"]
    assert_same_run(run("gpt", *settings, name="run"), baseline("gpt", *DROPOUT))


def test_an_upload_goes_on_with_the_file_that_failed_and_takes_a_tasks_folders(run, tmp_path, monkeypatch):
    def save_state(_, folder):
        (folder / "own").mkdir()
        (folder / "own" / "state").write_text("kept")

    def fails(name):
        sent.append(name)
        return len(sent) == 3

    def refuse(*_):
        raise PermissionError("this bucket forbids deleting")

    sent = []
    failing_uploads(monkeypatch, fails)
    monkeypatch.setattr(fsspec.get_filesystem_class("file"), "rm_file", refuse)
    monkeypatch.setattr("megalith.train.checkpoint.uploader._FINAL_SECONDS", 60)
    monkeypatch.setattr("megalith.train.interfaces.task.Task.save_state", save_state)
    run("gpt", "duration.steps=1", f"checkpoint.mirror={tmp_path}/mirror")
    assert len(sent) == len(set(sent)) + 1 and sent[-1].endswith("checkpoint.json")
    assert (tmp_path / "mirror/checkpoints/step=1/own/state").read_text() == "kept"


def test_a_refusal_names_the_mirror_and_comes_before_the_folder_changes(run, refusal, baseline, tmp_path):
    mirror = f"checkpoint.mirror={tmp_path}/mirror"
    run("gpt", mirror, "duration.steps=1", name="run")
    assert "another run_dir and another checkpoint.mirror" in refusal("gpt", mirror, "model.hidden_size=8")
    assert "of another run" in refusal("gpt", mirror, f"checkpoint.resume_from={baseline('gpt').folder}")


def test_a_test_takes_a_datasets_url_and_check_finds_a_missing_bucket(baseline, configs, corpus, bucket):
    upload(corpus.glob("other.*"), bucket)
    there, here = (
        megalith("test", baseline("gpt").folder, "--input", f"{folder}/other") for folder in (bucket, corpus)
    )
    assert (there.exit_code, there.stdout) == (0, here.stdout)
    suite = f"validation.suites=[{{name: other, files: '{bucket}/other'}}]"
    assert "Contamination of the suite other" in check([configs["gpt"], suite])
    with pytest.raises(ValueError, match="its bucket does not exist"):
        check([configs["gpt"], "checkpoint.mirror=s3://missing/run"])


def test_a_url_is_refused_where_only_a_disk_will_do(baseline, configs, s3, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    url, model = "s3://bucket/name", baseline("gpt").folder
    fields = ("run_dir", "data.cache_dir", "data.object_cache", "log.file", "tokenizer.vocab_file")
    for command in (
        *(["train", configs["gpt"], f"{field}={url}"] for field in fields),
        ["train", configs["pairs"], f"data.train.sources={url}"],
        ["predict", model, "--text", "a", "--output", url],
        ["test", model, "--input", url],
        ["test", model, "--predictions", url],
        ["report", model, "--output", url],
        ["tokenizer", "encode", "--tokenizer", url, "a"],
    ):
        result = megalith(*command)
        assert (result.exit_code, "is a URL" in result.stderr) == (2, True), result.stderr
    assert not (tmp_path / "s3:").exists()
    flags = (
        "--num-layers 1 --hidden-size 8 --num-attention-heads 1 --micro-batch-size 1 --train-iters 1 --lr 1"
    )
    with pytest.raises(TrainError, match="--load is a URL"):
        check(
            f"{flags} --seq-length 8 --max-position-embeddings 8 --mock-data --save run --load {url}".split()
        )


def test_a_diverged_runs_checkpoints_leave_the_mirror(run, tmp_path):
    settings = ["checkpoint.every=1", "checkpoint.keep=1", f"checkpoint.mirror={tmp_path}/mirror"]
    run("gpt", *settings, "duration.pause_every=1", name="run")
    with pytest.raises(TrainError, match="not finite"):
        run("gpt", *settings, "optimizer.lr=1e30", "duration.steps=8", name="run")
    assert complete(tmp_path / "mirror") == Run(tmp_path / "run").checkpoints == ["step=1"]


def test_a_store_that_is_down_is_not_asked_for_every_prefix(configs, monkeypatch):
    def fail(prefix):
        asked.append(prefix)
        time.sleep(0.05)
        raise OutageError("the store cannot be reached")

    asked = []
    monkeypatch.setattr("megalith.train.tasks.pretraining.listing.find_datasets", fail)
    with pytest.raises(DataError, match=r"^the store cannot be reached$"):
        check([configs["gpt"], f"data.prefixes={[f'shard{number}' for number in range(2000)]}"])
    assert len(asked) < 2000
