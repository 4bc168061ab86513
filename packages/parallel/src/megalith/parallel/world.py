"""The ranks of one job, and the few collectives that a training loop needs."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    """This process's place in the job. Every rank must call each method, in the same order."""

    rank: int
    size: int
    device: torch.device

    def sum(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums a tensor on `device` over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        """Every rank's picklable value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def barrier(self) -> None:
        """Returns once every rank has arrived."""
        self.sum(torch.zeros(1, device=self.device)).item()

    def mesh(self) -> DeviceMesh:
        """All ranks on one axis. A lone process gets its process group here, since most never need one."""
        if not dist.is_initialized():
            dist.init_process_group(_backend(self.device), store=dist.HashStore(), rank=0, world_size=1)
        assert dist.group.WORLD is not None
        # A group that the mesh made for itself would not inherit the job's timeout.
        return DeviceMesh.from_group(dist.group.WORLD, self.device.type, mesh_dim_names=("data",))


def launcher_world_size() -> int | None:
    """The number of ranks that torchrun or `launch` started, or None in a process that stands alone."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ and "MASTER_ADDR" in os.environ:
        return int(os.environ["WORLD_SIZE"])
    return None


@contextmanager
def join_world(
    device_type: str = "cpu", *, gpu_indices: Sequence[int] | None = None, timeout_seconds: float = 1800
) -> Iterator[World]:
    """Joins the launcher's ranks, over gloo for "cpu" and NCCL for "cuda"; without a launcher, stands alone.

    Local rank i takes GPU `gpu_indices[i]`, or GPU i. A collective that waits past the timeout raises.
    """
    size = launcher_world_size() or 1
    rank, local_rank = (int(os.environ.get(name, 0)) if size > 1 else 0 for name in ("RANK", "LOCAL_RANK"))
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", gpu_indices[local_rank] if gpu_indices else local_rank)
        torch.cuda.set_device(device)
    borrowed = dist.is_initialized()
    if size > 1 and not borrowed:
        dist.init_process_group(_backend(device), timeout=timedelta(seconds=timeout_seconds))
    world = World(rank, size, device)
    finished = False
    try:
        yield world
        world.barrier()
        finished = True
    finally:
        # A failed rank leaves its group open: closing could block, or fail its peers before it has reported.
        if dist.is_initialized() and not borrowed and (finished or size == 1):
            dist.destroy_process_group()


def _backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"
