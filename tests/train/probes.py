"""Watches a rank's engine from inside: the bytes that it holds and the collectives that it calls."""

import gc
import weakref
from collections import Counter
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megalith.parallel import ParallelModel, join_world
from megalith.train import load_settings
from megalith.train.engine.engine import Engine
from megalith.train.engine.loader import load_training
from megalith.train.preflight.job import prepare_job
from tests.ranks import on_ranks
from tests.train.runs import layout


def probe(function, config_file, text, *overrides):
    """Each rank's result of `function(job, world)` on that layout."""
    job = prepare_job(
        load_settings([config_file, "checkpoint.resume=never", *overrides, *layout(text)]).config
    )
    if job.devices.ranks == 1:
        return [_in_world(function, job)]
    return on_ranks(_in_world, job.devices.ranks, function, job)


def _in_world(function, job):
    sizes = job.config.parallel
    with join_world(
        job.devices.kind,
        tensor=sizes.tensor,
        pipeline=sizes.pipeline,
        context=sizes.context,
        timeout_seconds=321,
    ) as world:
        return function(job, world)


def take_step(engine, job, world, step=0):
    config = job.config
    indices = [np.arange(config.batch.global_size)]
    (batch,) = load_training(job, world, indices)
    return engine.step(batch, step, 0.01, 1.0)


class _Watch(TorchDispatchMode):
    """Sees every operator. A CPU stands in for a device: what is explicitly copied to the host has left it."""

    def __init__(self):
        super().__init__()
        self.storages, self.collectives, self.peak = weakref.WeakSet(), Counter(), None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back as operators on local tensors.
        result = operator(*args, **(kwargs or {}))
        name = operator.__name__.partition(".")[0].removesuffix("_base_").strip("_")
        if "c10d" in operator.namespace and name != "wait_tensor":
            self.collectives[_FUNCTIONAL.get(name, name)] += 1
        given = {id(x.untyped_storage()) for x in tree_leaves((args, kwargs)) if type(x) in _PLAIN}
        to_host = (
            operator is torch.ops.aten.empty_like.default
            and "device" in (kwargs or {})
            and not args[0].is_meta
        )
        for x in () if to_host else tree_leaves(result):
            if type(x) in _PLAIN and not x.is_meta and id(x.untyped_storage()) not in given:
                self.storages.add(x.untyped_storage())
        if self.peak is not None:
            self.peak = max(self.peak, self.held())
        return result

    def held(self):
        return sum(storage.nbytes() for storage in self.storages)


_FUNCTIONAL = {"all_reduce": "allreduce", "reduce_scatter_tensor": "reduce_scatter"}
_PLAIN = (torch.Tensor, torch.nn.Parameter)


@contextmanager
def _noting_before_backward(measure):
    notes, original = [], ParallelModel.before_backward

    def note(self, is_last):
        notes.append(measure())
        original(self, is_last)

    with patch.object(ParallelModel, "before_backward", note):
        yield notes


def bytes_held(job, world):
    """The peak while the model is built; what stays between steps; and what each backward pass finds on top."""
    if world.device.type == "cuda":
        take_step(Engine(job, world), job, world)  # The libraries' workspaces stay allocated.
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        engine = Engine(job, world)
        building, resting = torch.cuda.max_memory_allocated() - before, torch.cuda.memory_allocated() - before
        with _noting_before_backward(lambda: torch.cuda.memory_allocated() - before - resting) as extra:
            take_step(engine, job, world)
    else:
        with _Watch() as watch:
            watch.peak = 0
            engine = Engine(job, world)
            building, resting, watch.peak = watch.peak, watch.held(), None
            with _noting_before_backward(lambda: watch.held() - resting) as extra:
                take_step(engine, job, world)
    return {"building": building, "resting": resting, "extra": extra}


def collectives_of_a_step(job, world):
    engine = Engine(job, world)
    take_step(engine, job, world)  # A pipeline's ranks greet each other in the first.
    with _Watch() as watch:
        take_step(engine, job, world, 1)
    return dict(watch.collectives)
