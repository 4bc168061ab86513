"""Memory savings and the sharded paths on one GPU. MEGALITH_TEST_DEVICE=cpu runs the same tests without one."""

import os

import pytest
import torch
import torch.distributed as dist

from megalith.train.engine.engine import Engine
from tests.train.conftest import baseline, configs, corpus, run  # noqa: F401
from tests.train.probes import bytes_held, probe, take_step
from tests.train.runs import CALM_ADAM, DROPOUT, assert_same_run

ON_CPU = os.environ.get("MEGALITH_TEST_DEVICE") == "cpu"
DEVICE = (
    f"hardware.accelerator={'cpu' if ON_CPU else 'gpu'}",
    "hardware.devices=1",
    "hardware.compile=false",
)

pytestmark = pytest.mark.skipif(not (ON_CPU or torch.cuda.is_available()), reason="there is no GPU")


@pytest.fixture
def activations(configs):  # noqa: F811
    """The bytes that the first backward pass finds on the device, beyond weights and optimizer state."""
    sizes = ("model.num_layers=8", "model.hidden_size=256", "batch.micro_size=32", "batch.global_size=32")

    def measure(*settings):
        (held,) = probe(bytes_held, configs["gpt"], "1", *DEVICE, *sizes, *DROPOUT, *settings)
        return held["extra"][0]

    return measure


def test_recomputation_spares_device_memory(activations):
    plain = activations()
    assert activations("memory.recompute=full") < 0.25 * plain
    half = activations("memory.recompute=full", "memory.recompute_method=block", "memory.recompute_layers=4")
    assert 0.4 * plain < half < 0.7 * plain
    assert activations("memory.recompute=selective") < plain  # Little, where attention is fused.


def test_offloading_spares_device_memory(activations):
    assert activations("memory.offload=true") < 0.3 * activations()
    half, only_weights = (
        "precision.dtype=fp16",
        ("memory.offload_activations=false", "memory.offload_weights=true"),
    )
    assert activations(half, "memory.offload=true", *only_weights) < 0.95 * activations(half)


@pytest.mark.parametrize("memory", ["recompute=full", "recompute=selective", "offload=true"])
def test_with_dropout_saving_memory_changes_nothing(run, baseline, memory):  # noqa: F811
    settings = (*DEVICE, CALM_ADAM, *DROPOUT)
    assert_same_run(run("gpt", *settings, f"memory.{memory}"), baseline("gpt", *settings), 1e-4)


@pytest.mark.parametrize("sharding", ["optimizer", "gradients", "full"])
@pytest.mark.parametrize("kind", ["bert", "moe", "pairs"])
def test_a_sharded_run_resumes_and_equals_a_plain_one(run, baseline, kind, sharding):  # noqa: F811
    settings = (*DEVICE, CALM_ADAM, f"parallel.sharding={sharding}")
    run(kind, *settings, "duration.pause_every=2", name="sharded")
    assert_same_run(run(kind, *settings, name="sharded"), baseline(kind, *DEVICE, CALM_ADAM), 1e-4)


def test_sharding_runs_on_the_devices_own_back_end(configs):  # noqa: F811
    def back_end(job, world):
        assert take_step(Engine(job, world), job, world).grad_norm > 0
        return dist.get_backend()

    assert probe(back_end, configs["gpt"], "1 sharding=full", *DEVICE) == ["gloo" if ON_CPU else "nccl"]
