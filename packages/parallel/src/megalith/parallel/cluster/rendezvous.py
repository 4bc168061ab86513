"""Connects a process to the other ranks of its job, and says why that failed or broke off."""

import re
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from megalith.parallel.cluster.environment import Ranks, launcher_ranks, this_node
from megalith.parallel.cluster.roll_call import call_roll, first_difference
from megalith.parallel.cluster.side_channel import SideChannel
from megalith.parallel.communication.world import World
from megalith.parallel.devices import backend_for, select_device, usable_gpus
from megalith.parallel.errors import ClusterError, PeerError

_GLOO_CANNOT_CONNECT = "gloo.*(connectFullMesh|connection refused|unable to find (address|interface))"
_GLOO_LOSS = "gloo.*(by peer|timed? ?out|broken pipe)"


@contextmanager
def join_world(
    device_type: str = "cpu",
    *,
    tensor: int = 1,
    pipeline: int = 1,
    context: int = 1,
    gpu_indices: Sequence[int] | None = None,
    timeout_seconds: float = 1800,
    alike: Mapping[str, Any] | None = None,
) -> Iterator[World]:
    """Joins the launcher's ranks, over gloo for "cpu" and NCCL for "cuda"; without a launcher, stands alone.

    Local rank i takes GPU `gpu_indices[i]`, or GPU i, or the one that its scheduler shows it. The ranks must all
    have a GPU of their own or all have none, and give the same values in `alike`; otherwise each raises a
    ClusterError. A dead peer, or one that keeps any group waiting past the timeout, raises a PeerError; a process
    that is stuck in a collective when a peer dies is ended. A process group that exists already is used, and left open.
    """
    ranks, gpus = _own_place(), usable_gpus(device_type, gpu_indices)
    device = select_device(gpus, ranks.local_rank)
    timeout, borrowed = timedelta(seconds=timeout_seconds), dist.is_initialized()
    store, channel = (
        _meet(ranks, timeout) if ranks.size > 1 else (None, SideChannel(0, 1, {}, timeout_seconds))
    )
    failure: BaseException | None = None
    try:
        census = call_roll(channel, ranks.local_rank, device, gpus)
        if device.type != device_type:
            raise ClusterError(
                f"torch sees no {device_type} device; check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
            )
        if alike and (difference := first_difference(channel, alike)):
            raise ClusterError(f"{difference}; they must be the same.")
        if store and not borrowed:
            dist.init_process_group(
                backend_for(device), store=store, rank=ranks.rank, world_size=ranks.size, timeout=timeout
            )
        world = World(device, timeout, tensor, pipeline, context)
        world.ranks_per_node, world.idle_gpus = census
        if channel.size == world.size:  # A borrowed group may have come about without a launcher.
            world.side_channel = channel
        yield world
        world.barrier()
    except BaseException as error:
        failure = _explained(error, ranks, timeout_seconds, channel.loss) or error
        if failure is error:
            raise
        raise failure from error
    finally:
        channel.close(failure)
        # A failed rank leaves its group open: closing could block, or fail its peers before it has reported.
        if dist.is_initialized() and not borrowed and (failure is None or ranks.size == 1):
            dist.destroy_process_group()


def _own_place() -> Ranks:
    """Returns this process's place in the job. One that has a machine to itself is that machine's only rank."""
    if node := this_node():
        return Ranks(node.number, 0, node.total, 1, node.address)
    return launcher_ranks() or Ranks(0, 0, 1, 1, "")


def _meet(ranks: Ranks, timeout: timedelta) -> tuple[dist.Store, SideChannel]:
    """Returns the store through which the ranks find each other, and their side channel."""
    rank, size = ranks.rank, ranks.size
    try:
        store, _, _ = next(dist.rendezvous(f"tcp://{ranks.address}", rank, size, timeout=timeout))
        fresh = dist.PrefixStore(
            _agree_on_name(dist.PrefixStore("megalith", store), rank, size, timeout), store
        )
        host = ranks.address.rpartition(":")[0].strip("[]")
        return fresh, SideChannel.connect(fresh, host, rank, size, timeout.total_seconds())
    except (dist.DistNetworkError, dist.DistStoreError, OSError) as error:
        raise no_meeting(f"{size} ranks", ranks.address, error) from error


def no_meeting(who: str, address: str, error: Exception) -> PeerError:
    """Returns the error for ranks or nodes that did not find each other at this address."""
    reason = str(error).partition("\n")[0]
    return PeerError(
        f"the {who} did not meet at {address} ({reason}); check MASTER_ADDR and MASTER_PORT, that all have "
        "started, and that no firewall stands between them."
    )


def _agree_on_name(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """Returns a name that all ranks of this attempt share, and no earlier attempt had.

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


def _explained(
    error: BaseException, ranks: Ranks, timeout_seconds: float, loss: str | None
) -> Exception | None:
    """Returns an error that explains a failure of the network without a traceback, or None for any other."""
    if not isinstance(error, RuntimeError) or getattr(error, "is_user_error", False):
        return None
    text, flags = str(error), re.IGNORECASE | re.DOTALL
    if re.search(_GLOO_CANNOT_CONNECT, text, flags):
        return ClusterError(
            f"rank {ranks.rank} cannot connect to the others over Gloo, which takes the address that each "
            "machine's own name resolves to, often a loopback one. Set GLOO_SOCKET_IFNAME to the network interface "
            f"that joins the machines, such as eth0. Gloo said: {text.splitlines()[0]}"
        )
    is_lost = isinstance(error, dist.DistNetworkError | dist.DistStoreError) or re.search(
        _GLOO_LOSS, text, flags
    )
    if loss and (is_lost or isinstance(error, dist.DistBackendError)):
        return PeerError(loss)
    if is_lost:
        stalled = re.search("timed? ?out", text, flags)
        what = f"waited {timeout_seconds:g} s for another rank" if stalled else "lost another rank"
        return PeerError(f"rank {ranks.rank} {what}; the cause is in that rank's output, if any.")
    if not isinstance(error, dist.DistBackendError):
        return None
    advice = "NCCL_SOCKET_IFNAME names the network to use, and a container needs a large /dev/shm."
    if ranks.local_size > len(usable_gpus("cuda", None)):
        advice = "NCCL may be unable to reach GPUs that are hidden from a task; give srun --gpu-bind=none."
    return ClusterError(
        f"NCCL failed on rank {ranks.rank} ({' '.join(text.split())}). {advice} With NCCL_DEBUG=WARN it says more, "
        "and `megalith doctor` tries the links."
    )
