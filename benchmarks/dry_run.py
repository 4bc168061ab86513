"""Runs the trainer's own step for a large model as one rank of its job, on fake tensors and a fake process group.

No weight is allocated and nothing is sent. The bytes that would be are printed beside `megalith plan`'s estimates.
"""

import tempfile
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import click
import numpy as np
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megalith.indexed_data import IndexedDatasetWriter
from megalith.parallel import Axis, World, join_world
from megalith.train import load_settings
from megalith.train.engine.engine import Engine
from megalith.train.engine.loader import load_training
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.partition import stage_blocks
from megalith.train.preflight.hardware import Devices
from megalith.train.preflight.job import Job, prepare_job
from megalith.train.tools.plan.memory import rank_memory
from megalith.train.tools.plan.search import own_placement, workload
from megalith.train.tools.plan.speed import rank_traffic

CONFIGS = Path(__file__).parent.parent / "configs"
GPT, RANKS, PER_NODE = "gpt-6.7b", 512, 8
JOBS = {GPT: RANKS, "llama3-8b-32k": 64, "mixtral-8x7b": 128}
ZERO_1 = "parallel.sharding=optimizer"
SPLIT = f"parallel.tensor=2 parallel.sequence=true parallel.pipeline=4 {ZERO_1} batch.micro_size=4"
# name -> (overrides, rank). A case that is not named after a config runs the GPT.
CASES = {
    "ZeRO-1": (f"{ZERO_1} batch.micro_size=2", 0),
    "ZeRO-2 within nodes": ("parallel.sharding=gradients parallel.shard_within_node=true", 0),
    "ZeRO-3, recompute": ("parallel.sharding=full memory.recompute=full batch.micro_size=2", 0),
    "tensor 8": ("parallel.tensor=8 parallel.sequence=true parallel.sharding=none batch.micro_size=8", 0),
    "tensor 2, pipeline 4, first": (SPLIT, 0),
    "tensor 2, pipeline 4, last": (SPLIT, RANKS - 1),
    "pipeline 2x4, ZeRO-1": (f"parallel.pipeline=2 parallel.virtual_stages=4 {ZERO_1} batch.micro_size=2", 0),
    "llama3-8b-32k": ("batch.global_size=8 data.reset_attention_mask=false", 0),
    "mixtral-8x7b": ("batch.global_size=128", 0),
}

# collective -> (which argument is counted, how many times ring collectives send its share for the other ranks)
_RINGS = {"allreduce_": (0, 2), "_allgather_base_": (0, 1), "_reduce_scatter_base_": (1, 1)}
_RINGS |= {
    "all_reduce_": (0, 2),
    "reduce_scatter_tensor": (0, 1),
    "alltoall_base_": (1, 1),
    "all_to_all_single": (0, 1),
}


class Meter(TorchDispatchMode):
    """Counts the bytes of live tensors, and of collectives. With `fake`, floating-point tensors have no data.

    Integers stay real, since the layout and the pipeline's schedule are computed with them.
    """

    def __init__(self, fake: FakeTensorMode | None = None) -> None:
        super().__init__()
        self._fake, self._sizes = fake, {}
        self.live = self.peak = self.sent = 0
        self.calls: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented
        kwargs = kwargs or {}
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_fake = any(isinstance(tensor, FakeTensor) for tensor in inputs)
        if is_fake and func is torch.ops.aten._local_scalar_dense.default:
            return 0.0 if args[0].is_floating_point() else 0
        if all(tensor.is_meta for tensor in inputs) and str(kwargs.get("device")) == "cpu":
            is_fake = (
                func is not torch.ops.aten.arange.default
                and (kwargs.get("dtype") or torch.float32).is_floating_point
            )
        self.calls[func._opname] += 1
        if func.namespace == "c10d" or func._opname in _RINGS:
            self._count_sent(func._opname, args)
            if func._opname == "recv_" and not is_fake:
                inputs[0].fill_(1)  # The other stages' vote that the shapes they pass on are fixed.
        with self._fake if self._fake and is_fake else nullcontext():
            result = func(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and not leaf.is_meta:
                self.note(leaf.untyped_storage())
        return result

    def note(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._forget, id(storage))
        self.live += storage.nbytes() - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)], self.peak = storage.nbytes(), max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self._sizes.pop(key)

    def _count_sent(self, name: str, args: Sequence[Any]) -> None:
        place, times = _RINGS.get(name, (0, 0))
        boxed = next((arg for arg in args if isinstance(arg, torch.ScriptObject)), None)
        ranks = (_resolve_process_group(args[-1]) if boxed is None else dist.ProcessGroup.unbox(boxed)).size()
        size = sum(tensor.nbytes for tensor in tree_leaves(args[place]))
        self.sent += size if name == "send" else times * size * (ranks - 1) // ranks


class Outcome(NamedTuple):
    meter: Meter
    parameters_on_rank: int
    estimated_peak: float
    estimated_sent: float


def large_job(folder: Path, overrides: Sequence[str], name: str = GPT, device: str = "cpu") -> Job:
    """The shipped config, with a few random documents for its corpus."""
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    with IndexedDatasetWriter(folder / "data", vocab_size=5) as writer:
        for document in np.random.default_rng(0).choice([1, 4], (200, 4000)):
            writer.add_document([[*document, 3]])
    settings = [
        *(f"run_dir={folder}/run", f"data.prefixes={folder}/data", "data.split=1,0,0", "duration.steps=1"),
        *("precision.dtype=bf16", "schedule.warmup=0", "hardware.compile=false"),
    ]
    if name == GPT:
        settings += [
            "tokenizer.type=BertWordPieceCase",
            f"tokenizer.vocab_file={folder}/vocab.txt",
            "model.vocab_size=50257",
        ]
    else:
        settings.append(f"tokenizer.source={folder}/vocab.txt")
    config = load_settings([CONFIGS / f"{name}.yaml", *settings, *overrides]).config
    return prepare_job(config, Devices(device, JOBS[name], PER_NODE))


def even_load(job: Job, batch: Any) -> int:
    """What stands in for the rows that a router would give each expert."""
    moe = getattr(job.config.model, "moe", None)
    return (
        len(batch.micro_batches[0]["tokens"]) * (moe.top_k if moe else 1) // (moe.num_experts if moe else 1)
    )


def metered_step(job: Job, rank: int = 0, *, fake: bool = True) -> Outcome:
    """Builds the engine and takes one step, as that rank. The other ranks do not exist."""
    config, devices = job.config, job.devices
    place = own_placement(config, workload(config), devices.ranks, devices.per_node, on_gpu=False)
    meter = Meter(FakeTensorMode(allow_non_fake_inputs=True) if fake else None)
    resize = torch.UntypedStorage.resize_

    def resize_and_note(
        storage: torch.UntypedStorage, size: int
    ) -> None:  # How FSDP2 frees and regains memory.
        resize(storage, size)
        meter.note(storage)

    with ExitStack() as stack:
        world = stack.enter_context(alone_as(rank, job))
        indices = job.order.take(0, job.timeline.sizes.final)[0]
        (batch,) = load_training(job, world, [indices])
        stack.enter_context(mock.patch.object(torch.UntypedStorage, "resize_", resize_and_note))
        if fake:  # Tiles are for a cache, and thousands of them would take minutes here.
            stack.enter_context(mock.patch("megalith.models.ops.logit_chunks.CPU_TILE_COLUMNS", 2**20))
        load = even_load(job, batch)
        stack.enter_context(
            mock.patch.object(FakeTensor, "tolist", lambda counts: np.full(counts.shape, load).tolist())
        )
        with meter:
            engine = Engine(job, world)
            meter.peak, meter.sent = meter.live, 0
            meter.calls.clear()
            engine.step(batch, 0, config.optimizer.lr, 1.0)
    stage = world.pipeline.rank
    return Outcome(
        meter, engine.parameters_on_rank, rank_memory(place, stage).total, sum(rank_traffic(place, stage))
    )


@contextmanager
def alone_as(rank: int, job: Job) -> Iterator[World]:
    """That rank's world, on a process group whose collectives do nothing."""
    layout, devices = job.config.parallel, job.devices
    parts = Blueprint(job.spec).layout
    stages = stage_blocks(parts, layout)
    held = [
        set().union(*(parts.stages.holds(stage) for stage in stages[first :: layout.pipeline]))
        for first in range(layout.pipeline)
    ]
    with ExitStack() as stack:
        dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=devices.ranks)
        stack.callback(dist.destroy_process_group)
        world = stack.enter_context(
            join_world(devices.kind, tensor=layout.tensor, pipeline=layout.pipeline, context=layout.context)
        )
        world.ranks_per_node = devices.per_node
        stack.enter_context(
            mock.patch.object(
                Axis,
                "gather",
                lambda axis, own: held if axis is world.pipeline and axis.size > 1 else [own] * axis.size,
            )
        )
        yield world


@click.command(help=__doc__)
@click.option("--only", default="", help="Run the cases whose names contain this.")
def main(only: str) -> None:
    print(f"{'GiB':<30}{'peak':>8}{'plan':>8}{'error':>8}{'sent':>8}{'plan':>8}{'error':>8}")
    for name, (overrides, rank) in CASES.items():
        if only in name:
            with tempfile.TemporaryDirectory() as folder:
                meter, _, peak, sent = metered_step(
                    large_job(Path(folder), overrides.split(), name if name in JOBS else GPT), rank
                )
            pairs = ((meter.peak, peak), (meter.sent, sent))
            cells = (f"{seen / 2**30:8.2f}{plan / 2**30:8.2f}{plan / seen - 1:+8.1%}" for seen, plan in pairs)
            print(f"{name:<30}{''.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
