"""A GPU run compiles only if it is long, and a resume keeps the choice."""

import pytest

from megalith.train import TrainError, load_settings
from megalith.train.config.run import HardwareConfig
from megalith.train.preflight import compiling
from megalith.train.preflight.fast_paths import check_compiler
from megalith.train.preflight.hardware import Devices
from megalith.train.preflight.job import Job
from megalith.train.preflight.review import review_run
from tests.support import ROOT
from tests.train.runs import VOCAB

GPU = Devices("cuda", 1, 1)
LARGE = (
    "model.num_layers=12 model.hidden_size=768 model.num_heads=12 batch.micro_size=32 batch.global_size=32"
)


@pytest.fixture
def compiles(configs, tmp_path, monkeypatch):
    """compiles("gpt", "seed=1") is the `hardware.compile` that such a run would store, on a GPU that can compile."""
    monkeypatch.setattr(compiling, "missing_tool", lambda _: None)

    def choose(kind, settings="", devices=GPU):
        config = load_settings([configs[kind], f"run_dir={tmp_path}/run", *settings.split()]).config
        return Job.of(review_run(config, devices, runs_here=False)).config.hardware.compile

    return choose


def test_only_a_long_run_on_a_gpu_compiles_unless_told(compiles):
    assert compiles("pairs", f"{LARGE} duration.steps=2000") is False
    assert compiles("pairs", f"{LARGE} duration.steps=200000") is True
    assert compiles("pairs", f"{LARGE} duration.steps=200000", Devices("cpu", 1, 1)) is False
    assert compiles("pairs", f"{LARGE} duration.steps=200000 hardware.compile=false") is False
    assert compiles("pairs", "hardware.compile=true") is True


def test_the_rows_lengths_count_and_not_their_limit(compiles):
    short = f"{LARGE} duration.steps=10000 model.max_positions=8192 data.train.max_source_length=8192"
    assert compiles("pairs", short) is False


def test_the_demo_of_bert_does_not_compile(compiles, corpus):
    config = load_settings(
        [
            ROOT / "configs/bert-small-fast.yaml",
            f"data.prefixes={corpus}/sentences",
            f"tokenizer.source={VOCAB}",
            f"run_dir={corpus}/no-run",
        ]
    ).config
    assert Job.of(review_run(config, GPU, runs_here=False)).config.hardware.compile is False


@pytest.mark.parametrize("first", [False, True])
def test_a_resume_keeps_the_choice(compiles, run, monkeypatch, first):
    monkeypatch.setattr("torch.compile", lambda function, **_: function)
    backend = "hardware.compile_backend=eager"
    run("pairs", f"hardware.compile={first}", backend, "duration.pause_every=1", name="run")
    monkeypatch.setattr(compiling, "SHORTEST_COMPILED_SECONDS", 1e9 if first else 0)
    assert compiles("pairs", backend) is first


@pytest.mark.parametrize(
    ("absent", "named"),
    [
        ("shutil.which", "no C compiler"),
        ("importlib.util.find_spec", "Triton"),
        ("pathlib.Path.is_file", "Python.h"),
    ],
)
def test_a_gpu_that_cannot_compile_trains_eagerly_unless_told_to_compile(
    configs, tmp_path, monkeypatch, caplog, absent, named
):
    config = load_settings([configs["pairs"], f"run_dir={tmp_path}"]).config
    review = review_run(config, GPU, runs_here=False)
    data = review.data.samples([])
    monkeypatch.setattr(compiling, "SHORTEST_COMPILED_SECONDS", 0)
    for tool in ("shutil.which", "importlib.util.find_spec", "pathlib.Path.is_file"):
        monkeypatch.setattr(tool, lambda *_: "there")
    assert compiling.choose_compile(review, *data)
    monkeypatch.setattr(absent, lambda *_: None)
    assert not compiling.choose_compile(review, *data) and named in caplog.text
    with pytest.raises(TrainError, match=f"{named}.*`hardware.compile`=false"):
        check_compiler(HardwareConfig(compile=True), GPU)
