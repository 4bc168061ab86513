"""The real engine, as one rank of a job whose other ranks do not exist."""

import json
import tempfile
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks.dry_run import JOBS, alone_as, even_load, large_job
from megalith.parallel import ParallelModel, accumulation
from megalith.train import load_settings
from megalith.train.loop.engine import Engine
from megalith.train.loop.loader import load_training
from megalith.train.preflight.hardware import Devices
from megalith.train.preflight.job import prepare_job
from tests.rehearsal.cases import CASES, COMMON, LARGE
from tests.rehearsal.fake_gpu import FakeGpu, install
from tests.train.runs import layout


def _job(case, configs):
    if case.kind in JOBS:
        return large_job(Path(tempfile.mkdtemp(dir=configs)), case.layout.split(), case.kind, "cuda")
    settings = [Path(configs, f"{case.kind}.yaml"), *COMMON.split(), *layout(case.layout)]
    config = load_settings(settings).config
    return prepare_job(config, Devices("cuda", config.hardware.devices, config.hardware.devices))


def rehearse(case, configs):
    job = _job(case, configs)
    config = job.config
    with FakeGpu() as gpu, alone_as(case.rank, job) as world:
        indices = [np.arange(config.batch.global_size)]
        (batch,) = load_training(job, world, indices)
        gpu.reading = even_load(job, batch)
        # Drawing billions of initial values on the host would take minutes.
        with patch.object(ParallelModel, "load") if case.kind in JOBS else nullcontext():
            engine = Engine(job, world)
        if config.parallel.pipeline > 1:
            engine.step(batch, 0, 0.01, 1.0)  # A pipeline's ranks greet each other in the first.
        gpu.waits, gpu.calls, gpu.precisions = [], [], set()
        engine.step(batch, 1, 0.01, 1.0)
        seen = {"waits": [*gpu.waits], "calls": [*gpu.calls], "precisions": sorted(gpu.precisions)}
        if not config.hardware.compile:
            engine.losses([batch])
    return seen


def _refusals():
    """That the rehearsal can fail."""
    with FakeGpu() as gpu:
        torch.distributed.init_process_group(
            "fake", store=torch.distributed.HashStore(), rank=0, world_size=2
        )
        try:
            torch.ones(2, device="cuda").sum().item()
            torch.ones(2).to("cuda").tolist()
            torch.distributed.all_reduce(torch.ones(1))
        except AssertionError as error:
            return {"waits": gpu.waits, "error": str(error)}
        finally:
            torch.distributed.destroy_process_group()
    return None


def main(configs, output, *names):
    install()
    accumulation.SMALLEST_EXPERT = 0  # The cases' experts stand for large ones.
    results = {"mistakes": _refusals()}
    for name in names or CASES:
        try:
            results[name] = rehearse((CASES | LARGE)[name], configs)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    Path(output).write_text(json.dumps(results))
