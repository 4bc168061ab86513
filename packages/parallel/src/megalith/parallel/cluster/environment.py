"""Reads this process's place in a job from torchrun's, Slurm's, MPI's or Kubeflow's environment variables."""

import os
import re
from typing import NamedTuple

from megalith.parallel._common.errors import raised_as
from megalith.parallel._common.launchers import Process, from_mpi, numbers_in, this_process
from megalith.parallel.errors import ClusterError

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Ranks(NamedTuple):
    """Holds a rank's number and the count of ranks, in the job and on this machine."""

    rank: int
    local_rank: int
    size: int
    local_size: int
    address: str
    """host:port, where the ranks meet."""


class Node(NamedTuple):
    """Describes one of several machines that each start their own ranks."""

    number: int
    total: int
    address: str
    ranks: int | None = None
    """How many, if the launcher says."""


def launcher_ranks() -> Ranks | None:
    """Returns this process's place if it is a rank, and otherwise None.

    It is one under torchrun or `launch`, and as one of several that srun or mpirun started on a node.
    """
    process = _this_process()
    if not process.is_rank:
        return None
    return Ranks(process.number, process.local_number, process.total, process.local_total, _address(process))


def this_node(total: int = 1) -> Node | None:
    """Returns this machine's place if srun, mpirun or Kubeflow started one process on each of several.

    Without a launcher, NODE_RANK counts among `total` machines.
    """
    process = _this_process(total)
    if process.is_rank or process.total == 1:
        return None
    ranks = os.environ.get("PET_NPROC_PER_NODE", "auto")
    return Node(process.number, process.total, _address(process), int(ranks) if ranks.isdecimal() else None)


def is_first_process() -> bool:
    """Returns whether this is a launcher's first process, which alone should print what all would."""
    process = _this_process()
    return process.number == 0 and (process.total > 1 or os.environ.get("NODE_RANK", "0") == "0")


def _this_process(nodes: int = 1) -> Process:
    """Returns this process's place, from the variables of whichever launcher started it."""
    with raised_as(ClusterError):
        return this_process(nodes)


@raised_as(ClusterError)
def _address(process: Process) -> str:
    """Returns the host:port at which the ranks meet."""
    env = os.environ
    host = env.get("MASTER_ADDR") or env.get("PET_MASTER_ADDR")
    if not host and process.local_total == process.total:
        host = "localhost"
    host = host or _first_host(env.get("SLURM_JOB_NODELIST" if from_mpi() else "SLURM_STEP_NODELIST", ""))
    if not host:
        raise ClusterError(
            "the job has several machines, but no place to meet; set MASTER_ADDR to the first one's name in every "
            "process, as in `mpirun -x MASTER_ADDR=HOST`."
        )
    if ":" in host and not host.startswith("["):
        host = f"[{host}]"  # IPv6
    # Jobs that share a node must not share a port.
    usual = 29500 + (numbers_in("SLURM_JOB_ID") or [0])[0] % 3000
    return f"{host}:{(numbers_in('MASTER_PORT') or numbers_in('PET_MASTER_PORT') or [usual])[0]}"


def _first_host(node_list: str) -> str:
    """Returns the first name in a Slurm node list, such as gpu03 for gpu[03-06,09],cpu1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]
