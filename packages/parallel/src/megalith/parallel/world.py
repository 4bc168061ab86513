"""The ranks of one job, arranged in a grid of pipeline x data x tensor."""

import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from megalith.parallel.cluster import launcher_ranks
from megalith.parallel.errors import PeerError

T = TypeVar("T")

# Torch 2.13 renamed these two, and warns about their old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Axis:
    """A group of ranks, as one of them sees it. All of them must call each method, in the same order."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """[...] from each rank to [ranks, ...]."""
        if self.size == 1:
            return tensor[None]
        stacked = tensor.new_empty(self.size * tensor.numel())
        _all_gather(stacked, tensor.contiguous().view(-1), group=self.group)
        return stacked.view(self.size, *tensor.shape)

    def sum_share(self, tensor: Tensor) -> Tensor:
        """[ranks x rows, ...] from each rank to this rank's [rows, ...] of their sum."""
        if self.size == 1:
            return tensor
        share = tensor.new_empty(len(tensor) // self.size, *tensor.shape[1:])
        _reduce_scatter(share, tensor.contiguous(), group=self.group)
        return share

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Overwrites every rank's tensor with that of the axis's rank `source`."""
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=source)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's picklable value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def part(self, length: int) -> range:
        """This rank's share of so many rows, by torch.chunk's rule: the last shares may be short or empty."""
        step = -(-length // self.size)
        return range(min(length, self.rank * step), min(length, (self.rank + 1) * step))


class World:
    """`everyone`, and the `pipeline`, `data` and `tensor` axes through this rank.

    Tensor peers are neighbours, so that they share a node. Every rank must call each method.
    """

    def __init__(self, device: torch.device, timeout: timedelta, tensor: int, pipeline: int) -> None:
        self.device, self._timeout = device, timeout
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if self.size % (tensor * pipeline):
            raise ValueError(f"{self.size} ranks do not divide into tensor {tensor} x pipeline {pipeline}")
        self._grid = torch.arange(self.size).view(pipeline, -1, tensor)
        self._groups: dict[str, Any] = {}
        self.everyone = self._axis(self._grid.view(-1))
        self.pipeline, self.data, self.tensor = (self._axis(self._grid.movedim(dim, -1)) for dim in range(3))

    def barrier(self) -> None:
        self.everyone.sum(torch.zeros(1, device=self.device)).item()

    def side_channel(self) -> Axis:
        """All ranks over a gloo group of their own, for the host or another thread."""
        group = dist.new_group(timeout=self._timeout, backend="gloo") if self.size > 1 else None
        return Axis(self.rank, self.size, group)

    def split_data(self, inner: int) -> tuple[Axis, Axis]:
        """The data axis as two: across runs of `inner` ranks, and within one."""
        runs = self._grid.movedim(1, -1).unflatten(-1, (-1, inner))
        return self._axis(runs.mT), self._axis(runs)

    def among_stages(self, stages: Sequence[int]) -> Axis:
        """Only those ranks of the pipeline axis. On the others, the result is an axis of one."""
        return self._axis(self._grid[list(stages)].movedim(0, -1))

    def mesh(self, *axes: Axis) -> DeviceMesh:
        """One axis, or the two of `split_data`."""
        if not dist.is_initialized():  # A lone process gets its group here, since most never need one.
            dist.init_process_group(_backend(self.device), store=dist.HashStore(), rank=0, world_size=1)
        groups = [axis.group or self._group(self._grid.view(-1, 1)) for axis in axes]
        if len(groups) == 1:
            return DeviceMesh.from_group(groups[0], self.device.type, mesh_dim_names=("data",))
        ranks = self._grid[self.pipeline.rank, :, self.tensor.rank].reshape([axis.size for axis in axes])
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=("copies", "data"))

    def _axis(self, groups: Tensor) -> Axis:
        """The last dimension lists the members of each group."""
        rows = groups.reshape(-1, groups.shape[-1])
        group = self._group(rows) if rows.shape[1] > 1 else None
        mine = [row for row in rows.tolist() if self.rank in row]
        return Axis(mine[0].index(self.rank), len(mine[0]), group) if mine else Axis()

    def _group(self, rows: Tensor) -> Any:
        if rows.shape[1] == self.size:
            return dist.group.WORLD
        # Made here because the groups that a DeviceMesh makes would not get the job's timeout.
        if (key := str(rows.tolist())) not in self._groups:
            self._groups[key] = dist.new_subgroups_by_enumeration(rows.tolist(), timeout=self._timeout)[0]
        return self._groups[key]


@contextmanager
def join_world(
    device_type: str = "cpu",
    *,
    tensor: int = 1,
    pipeline: int = 1,
    gpu_indices: Sequence[int] | None = None,
    timeout_seconds: float = 1800,
) -> Iterator[World]:
    """Joins the launcher's ranks, over gloo for "cpu" and NCCL for "cuda"; without a launcher, stands alone.

    Local rank i takes GPU `gpu_indices[i]`, or GPU i. A dead peer, or one that keeps any group waiting past
    the timeout, raises a PeerError. A process group that exists already is used, and left open.
    """
    ranks = launcher_ranks()
    device = torch.device("cpu")
    if device_type == "cuda":
        local_rank = ranks.local_rank if ranks else 0
        device = torch.device("cuda", gpu_indices[local_rank] if gpu_indices else local_rank)
        torch.cuda.set_device(device)
    timeout, borrowed = timedelta(seconds=timeout_seconds), dist.is_initialized()
    alone = ranks is None or ranks.size == 1
    finished = False
    try:
        if ranks and not alone and not borrowed:
            _connect(ranks.address, ranks.rank, ranks.size, device, timeout)
        world = World(device, timeout, tensor, pipeline)
        yield world
        world.barrier()
        finished = True
    except RuntimeError as error:
        if ranks and (isinstance(error, dist.DistNetworkError | dist.DistStoreError) or _is_gloo_loss(error)):
            stalled = re.search("timed? ?out", str(error), re.IGNORECASE)
            what = f"waited {timeout_seconds:g} s for another rank" if stalled else "lost another rank"
            raise PeerError(
                f"rank {ranks.rank} {what}; the cause is in that rank's output, if any."
            ) from error
        raise
    finally:
        # A failed rank leaves its group open: closing could block, or fail its peers before it has reported.
        if dist.is_initialized() and not borrowed and (finished or alone):
            dist.destroy_process_group()


def _connect(address: str, rank: int, size: int, device: torch.device, timeout: timedelta) -> None:
    store, _, _ = next(dist.rendezvous(f"tcp://{address}", rank, size, timeout=timeout))
    fresh = dist.PrefixStore(_agree_on_name(dist.PrefixStore("megalith", store), rank, size, timeout), store)
    dist.init_process_group(_backend(device), store=fresh, rank=rank, world_size=size, timeout=timeout)


def _agree_on_name(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """A name for this attempt alone.

    torchrun keeps one store across restarts, where the dead ranks' addresses would still be found, and its
    count of restarts can differ between nodes. So each rank draws a ticket, which only a live rank 0 answers.
    """
    if rank:
        name = store.get(f"answer{store.add('tickets', 1)}").decode()
        store.add(name, 1)
        return name
    name, answered, deadline = uuid.uuid4().hex, 0, time.monotonic() + timeout.total_seconds()
    while store.add(name, 0) < size - 1:
        if time.monotonic() > deadline:
            raise dist.DistStoreError("timed out waiting for the other ranks")
        for ticket in range(answered + 1, store.add("tickets", 0) + 1):
            store.set(f"answer{ticket}", name)
            answered = ticket
        time.sleep(0.005)
    return name


def _is_gloo_loss(error: RuntimeError) -> bool:
    return bool(re.search("gloo.*(by peer|timed? ?out|broken pipe)", str(error), re.IGNORECASE | re.DOTALL))


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"
