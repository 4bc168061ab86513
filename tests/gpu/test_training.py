"""Each GPU path against a plain fp32 run on the CPU. MEGALITH_TEST_DEVICE=cpu tries the tests without a GPU."""

import pytest
import torch

from megalith.train.model.transforms.apex import has_apex
from tests.gpu.test_parallel import ON_CPU, pytestmark  # noqa: F401
from tests.train.conftest import baseline, configs, corpus, run  # noqa: F401
from tests.train.runs import CALM_ADAM, DROPOUT, assert_same_run, scores_of

# Heads of 16 channels, which the flash kernels take.
COMMON = (CALM_ADAM, "model.hidden_size=64", "optimizer.lr=1e-3", "precision.initial_scale=256")
GPU = ("hardware.devices=1",) if ON_CPU else ("hardware.accelerator=gpu", "hardware.devices=1")
RELATIVE = ("model.positions=relative", "model.max_positions=512")
EAGER = "hardware.compile=false"
needs_real_gpu = pytest.mark.skipif(ON_CPU, reason="a CPU has no such path")


@pytest.fixture
def check(run, baseline):  # noqa: F811
    def compare(kind, *fast, shared=()):
        actual, expected = run(kind, *COMMON, *shared, *GPU, *fast), baseline(kind, *COMMON, *shared)
        if not any(setting.startswith("precision.dtype") for setting in fast):
            return assert_same_run(actual, expected, 1e-4, scores_of(kind))
        for name, tolerance in (("loss", 0.01), ("val_loss", 0.01), ("grad_norm", 0.08)):
            assert actual.column(name) == pytest.approx(expected.column(name), rel=tolerance), name
        return None

    torch.compiler.reset()
    return compare


@pytest.mark.parametrize("kind", ["bert", "hdf5", "gpt", "moe", "t5", "pairs"])
@pytest.mark.parametrize(
    "precision", ["", "precision.dtype=bf16", "precision.dtype=fp16 precision.half_weights=1"]
)
def test_eager(check, kind, precision):
    check(kind, EAGER, *precision.split())


@pytest.mark.parametrize(
    ("kind", "dtype", "shared"),
    [
        ("bert", "bf16", ()),
        ("bert", "fp16", ()),
        ("moe", "bf16", ("data.reset_attention_mask=true",)),
        ("pairs", "bf16", RELATIVE),
    ],
)
def test_compiled(check, kind, dtype, shared):
    check(kind, "hardware.compile=true", f"precision.dtype={dtype}", shared=shared)


@needs_real_gpu
@pytest.mark.parametrize(
    ("kind", "fast", "shared"),
    [
        ("pairs", "precision.dtype=bf16", RELATIVE),
        ("pairs", "precision.dtype=fp16 precision.half_weights=1 memory.recompute=selective", RELATIVE),
        ("gpt", "precision.dtype=bf16", ("model.positions=alibi", "data.reset_attention_mask=true")),
    ],
)
def test_position_biases(check, kind, fast, shared):
    check(kind, *fast.split(), shared=shared)


def test_compiled_with_half_weights_and_offloading(check):
    check(
        "gpt", "hardware.compile=true", "precision.dtype=bf16", "precision.half_weights=1", "memory.offload=1"
    )


@needs_real_gpu
@pytest.mark.parametrize("kind", ["bert", "gpt"])
@pytest.mark.parametrize("setting", ["cuda_graphs=false", "attention=cudnn", "attention=math"])
def test_other_kernels(check, kind, setting):
    check(kind, EAGER, f"hardware.{setting}", "precision.dtype=bf16")


@needs_real_gpu
def test_compiled_graphs(check):
    check("bert", "hardware.compile=true", "hardware.cuda_graphs=true", "precision.dtype=bf16")


@needs_real_gpu
def test_graphs_with_dropout_resume(run):  # noqa: F811
    settings = (*COMMON, *GPU, *DROPOUT, EAGER, "hardware.cuda_graphs=true")
    run("gpt", *settings, "duration.pause_every=3", name="broken")
    assert_same_run(run("gpt", *settings, name="broken"), run("gpt", *settings), 1e-5)


@pytest.mark.skipif(not has_apex(), reason="Apex is not installed")
@pytest.mark.parametrize("norm", ["layernorm", "rmsnorm"])
def test_apex(check, norm):
    check("bert", EAGER, "hardware.kernels=apex", shared=(f"model.norm={norm}",))
