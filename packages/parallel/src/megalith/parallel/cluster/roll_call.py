"""Compares the ranks' devices and settings before they use a device together."""

import math
import os
import socket
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from megalith.parallel.communication.peers import Peers
from megalith.parallel.devices import gpu_id
from megalith.parallel.errors import ClusterError


class Census(NamedTuple):
    """Holds what `World.ranks_per_node` and `World.idle_gpus` are set to."""

    ranks_per_node: int
    idle_gpus: int


class _Member(NamedTuple):
    """Holds what one rank reports about itself."""

    host: str
    local_rank: int
    gpu: str | None
    visible_gpus: list[str]


def call_roll(ranks: Peers, local_rank: int, device: torch.device, gpu_indices: Sequence[int]) -> Census:
    """Counts the ranks on a node and the idle GPUs. Raises on every rank if only some have a GPU, or two share one.

    `gpu_indices` are the GPUs that this rank could use.
    """
    own = gpu_id(device.index) if gpu_indices else None
    # NCCL tells hosts apart by this variable too, and lets ranks that differ in it share a GPU.
    host = os.environ.get("NCCL_HOSTID") or socket.gethostname()
    member = _Member(host, local_rank, own, [*map(gpu_id, gpu_indices)])
    return ranks.decide(member, lambda members: [_count(members)] * ranks.size)


def first_difference(ranks: Peers, values: Mapping[str, Any]) -> str | None:
    """Describes the first value in which the ranks differ, if any. All must call this, and get one answer.

    An example is "seed is 1 on rank 0 (a), but 2 on rank 8 (b)".
    """

    def compare(entries: list[tuple[str, dict[str, Any]]]) -> str | None:
        """Describes the first value in which a rank differs from rank 0, or returns None."""
        first_host, first = entries[0]
        differences = (
            f"{name} is {first.get(name)} on rank 0 ({first_host}), but {own.get(name)} on rank {rank} ({host})"
            for rank, (host, own) in enumerate(entries)
            for name in {**first, **own}
            if first.get(name) != own.get(name)
        )
        return next(differences, None)

    return ranks.decide((socket.gethostname(), dict(values)), lambda entries: [compare(entries)] * ranks.size)


def _count(members: list[_Member]) -> Census:
    """Checks the ranks' reports on rank 0, and returns their census."""
    without = [rank for rank, member in enumerate(members) if member.gpu is None]
    if 0 < len(without) < len(members):
        raise ClusterError(
            f"rank {without[0]} on {members[without[0]].host} sees no GPU, but other ranks have one. Check "
            "`nvidia-smi` and CUDA_VISIBLE_DEVICES there, or leave that machine out."
        )
    users: dict[tuple[str, str], int] = {}
    for rank, (host, _, gpu, _) in enumerate(members):
        if gpu and (other := users.setdefault((host, gpu), rank)) != rank:
            raise ClusterError(
                f"ranks {other} and {rank} would share a GPU on {host}; start at most one rank for each GPU."
            )
    visible = {(member.host, gpu) for member in members for gpu in member.visible_gpus}
    node_starts = [rank for rank, member in enumerate(members) if member.local_rank == 0]
    return Census(math.gcd(len(members), *node_starts), len(visible - users.keys()))
