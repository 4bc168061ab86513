"""Arranges the ranks of a job in a grid of pipeline x data x context x tensor."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from megalith.parallel.communication.peers import Peers
from megalith.parallel.devices import backend_for

T = TypeVar("T")

# Torch 2.13 renamed these two, and warns about their old names.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class Axis(Peers):
    """Holds a process group and this rank's place in it. All its ranks must call each method, in the same order."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums a tensor over the ranks in place (an all-reduce), and returns it."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        """Replaces each entry with the largest among the ranks, and returns the tensor."""
        if self.size > 1:
            dist.all_reduce(tensor, dist.ReduceOp.MAX, group=self.group)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """Returns the ranks' tensors stacked as [ranks, ...] (an all-gather)."""
        if self.size == 1:
            return tensor[None]
        stacked = tensor.new_empty(self.size * tensor.numel())
        _all_gather(stacked, tensor.contiguous().view(-1), group=self.group)
        return stacked.view(self.size, *tensor.shape)

    def sum_share(self, tensor: Tensor) -> Tensor:
        """Takes [ranks x rows, ...], and returns this rank's [rows, ...] of their sum (a reduce-scatter)."""
        if self.size == 1:
            return tensor
        share = tensor.new_empty(len(tensor) // self.size, *tensor.shape[1:])
        _reduce_scatter(share, tensor.contiguous(), group=self.group)
        return share

    def start_sum(self, tensor: Tensor) -> Any:
        """Starts an all-reduce in place, and returns a handle to `wait` on."""
        return dist.all_reduce(tensor, group=self.group, async_op=True)

    def start_sum_share(self, share: Tensor, tensor: Tensor) -> Any:
        """Starts a reduce-scatter of a flat tensor into this rank's `share`, and returns a handle to `wait` on."""
        return _reduce_scatter(share, tensor, group=self.group, async_op=True)

    def start_gather(self, gathered: Tensor, tensor: Tensor) -> Any:
        """Starts an all-gather of the ranks' flat tensors, end to end, and returns a handle to `wait` on."""
        return _all_gather(gathered, tensor, group=self.group, async_op=True)

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Overwrites every rank's tensor with that of the axis's rank `source`."""
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=source)
        return tensor

    def gather(self, value: T) -> list[T]:
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def _collect(self, value: T) -> list[T]:
        return self.gather(value)

    def _deal(self, values: list[Any]) -> Any:
        return self.gather(values)[0][self.rank]

    def part(self, length: int) -> range:
        """Returns this rank's share of so many rows. As with torch.chunk, the last shares may be short or empty."""
        step = -(-length // self.size)
        return range(min(length, self.rank * step), min(length, (self.rank + 1) * step))


class World:
    """Holds the `pipeline`, `data`, `context` and `tensor` axes through this rank, and the axis of `everyone`.

    Data peers have other samples, and context peers other tokens of the same ones. Together they are the `replicas`.
    Tensor peers are neighbours, so that they share a node. Every rank must call each method.
    """

    def __init__(
        self, device: torch.device, timeout: timedelta, tensor: int, pipeline: int, context: int = 1
    ) -> None:
        self.device, self._timeout = device, timeout
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if self.size % (tensor * pipeline * context):
            sizes = f"tensor {tensor} x pipeline {pipeline}" + f" x context {context}" * (context > 1)
            raise ValueError(f"{self.size} ranks do not divide into {sizes}")
        self._grid = torch.arange(self.size).view(pipeline, -1, tensor)
        self._groups: dict[str, Any] = {}
        self.everyone = self._axis(self._grid.view(-1))
        self.pipeline, self.replicas, self.tensor = (
            self._axis(self._grid.movedim(dim, -1)) for dim in range(3)
        )
        self.data, self.context = self.split_data(context) if context > 1 else (self.replicas, Axis())
        self.side_channel: Peers = self.everyone
        """All ranks, over connections that need no device and that one other thread may use."""
        self.ranks_per_node = 1
        """Every run of so many ranks, counted from rank 0, is on one machine."""
        self.idle_gpus = 0
        """The number of GPUs that some rank sees and none uses."""

    def barrier(self) -> None:
        """Waits until every rank has arrived."""
        self.everyone.sum(torch.zeros(1, device=self.device)).item()

    def split_data(self, inner: int) -> tuple[Axis, Axis]:
        """Returns the replicas as two axes: one across groups of `inner` neighbours, and one within a group."""
        runs = self._grid.movedim(1, -1).unflatten(-1, (-1, inner))
        return self._axis(runs.mT), self._axis(runs)

    def among_stages(self, stages: Sequence[int]) -> Axis:
        """Returns the axis of only those pipeline ranks. On the others it has the size 1."""
        return self._axis(self._grid[list(stages)].movedim(0, -1))

    def mesh(self, *axes: Axis) -> DeviceMesh:
        """Returns a device mesh of one axis, or of the two that `split_data` gives."""
        if not dist.is_initialized():  # A lone process gets its group here, since most never need one.
            dist.init_process_group(backend_for(self.device), store=dist.HashStore(), rank=0, world_size=1)
        groups = [axis.group or self._group(self._grid.view(-1, 1)) for axis in axes]
        if len(groups) == 1:
            return DeviceMesh.from_group(groups[0], self.device.type, mesh_dim_names=("data",))
        ranks = self._grid[self.pipeline.rank, :, self.tensor.rank].reshape([axis.size for axis in axes])
        return DeviceMesh.from_group(groups, self.device.type, ranks, mesh_dim_names=("copies", "data"))

    def _axis(self, groups: Tensor) -> Axis:
        """Returns this rank's axis among several groups. The last dimension of `groups` lists a group's ranks."""
        rows = groups.reshape(-1, groups.shape[-1])
        group = self._group(rows) if rows.shape[1] > 1 else None
        mine = [row for row in rows.tolist() if self.rank in row]
        return Axis(mine[0].index(self.rank), len(mine[0]), group) if mine else Axis()

    def _group(self, rows: Tensor) -> Any:
        """Returns this rank's process group, where each row lists the ranks of one. Each is made only once."""
        if rows.shape[1] == self.size:
            return dist.group.WORLD
        # Made here because the groups that a DeviceMesh makes would not get the job's timeout.
        if (key := str(rows.tolist())) not in self._groups:
            self._groups[key] = dist.new_subgroups_by_enumeration(rows.tolist(), timeout=self._timeout)[0]
        return self._groups[key]
