"""The real engine, as one rank of a job whose other ranks do not exist."""

import json
import tempfile
import traceback
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed as dist

from benchmarks.dry_run import JOBS, alone_as, even_load, large_job
from megalith.parallel import Axis, ParallelModel
from megalith.train import load_settings
from megalith.train.engine.engine import Engine
from megalith.train.engine.evaluation import Evaluator
from megalith.train.engine.loader import load_training
from megalith.train.preflight.hardware import Devices
from megalith.train.preflight.job import prepare_job
from tests.rehearsal.cases import (
    CASES,
    COMMANDS,
    COMMON,
    LARGE,
    MORE_CASES,
    MORE_COMMANDS,
    MORE_REPLAYS,
    REPLAYS,
)
from tests.rehearsal.commands import rehearse_commands
from tests.rehearsal.fake_gpu import FakeGpu, install
from tests.rehearsal.replays import rehearse_replays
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
        if case.decodes:
            seen["decoded"] = _decode(Evaluator(job, engine, world), world, gpu)
    return seen


def _decode(evaluator, world, gpu):
    """Returns the tokens for a batch of this rank's. Its two prompts differ in length."""
    gpu.reading, prompts = 1, [[5, 6, 7]] * (2 * world.data.size - 1) + [[5]]
    absent = dict.fromkeys(range(len(prompts)))
    with patch.object(Axis, "gather", lambda _, own: [absent, own]):
        decoded = evaluator.generate(prompts, eos_id=None, max_new_tokens=3, batch_size=2)
    return [ids for ids in decoded if ids][:2]


def _recorded(call):
    with torch.cuda.graph(None, None, None, "thread_local"):
        call()


def _refusals():
    """Makes each mistake that the fake GPU should notice, which shows that the rehearsal can fail."""
    errors = []
    with FakeGpu() as gpu:
        dist.init_process_group("fake", store=dist.HashStore(), rank=0, world_size=2)
        ones = torch.ones(2, 2, device="cuda")
        ones.sum().item()
        torch.ones(2).to("cuda").tolist()
        for mistake in (
            lambda: dist.all_reduce(torch.ones(1)),
            lambda: dist.all_reduce(ones[:, 0]),
            lambda: ones.normal_(generator=torch.Generator()),
            lambda: ones @ ones.half(),
            lambda: ones + torch.ones(2),
            ones.numpy,
            lambda: _recorded(lambda: torch.ones(2).to("cuda", non_blocking=True)),
            lambda: _recorded(lambda: dist.all_reduce(ones)),
        ):
            try:
                mistake()
                errors.append(None)
            except (AssertionError, RuntimeError, TypeError) as error:
                errors.append(str(error))
        dist.destroy_process_group()
    return {"waits": gpu.waits, "errors": errors}


def main(configs, output, *names):
    install()
    results = {"mistakes": _refusals()}
    cases, commands = CASES | MORE_CASES | LARGE, COMMANDS | MORE_COMMANDS
    for name in names:
        try:
            if name in cases:
                results[name] = rehearse(cases[name], configs)
            elif name in commands:
                results[name] = rehearse_commands(commands[name], Path(output).with_name(name), configs)
            else:
                results[name] = rehearse_replays((REPLAYS | MORE_REPLAYS)[name], configs)
        except Exception:
            results[name] = {"error": traceback.format_exc()}
    Path(output).write_text(json.dumps(results))
