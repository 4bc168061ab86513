"""Reads a process's place in its job from the variables that torchrun, Slurm, MPI or Kubeflow set."""

import os
import re
from typing import NamedTuple

from .errors import FormatError

# In the order of Process's fields: Open MPI's, those of MPICH and Intel MPI, and MVAPICH's.
_MPI_VARIABLES = (
    "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE",
    "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_RANK MV2_COMM_WORLD_SIZE MV2_COMM_WORLD_LOCAL_RANK MV2_COMM_WORLD_LOCAL_SIZE",
)


class Process(NamedTuple):
    """A process's place among those that a launcher started: in the whole job, and on its machine."""

    number: int = 0
    total: int = 1
    local_number: int = 0
    local_total: int = 1
    is_rank: bool = False
    """Whether it is one rank of a job. Otherwise it has a machine to itself."""


def this_process(nodes: int = 1) -> Process:
    """Returns this process's place. Without a launcher, NODE_RANK counts among `nodes` machines."""
    # Within a Slurm job, mpirun's processes inherit the variables of the step that started its daemons.
    started = from_mpi() or _from_slurm()
    if numbers := numbers_in("RANK WORLD_SIZE LOCAL_RANK"):
        local_total = numbers_in("LOCAL_WORLD_SIZE")
        # NVIDIA's containers, and many scripts, copy the scheduler's numbers to these names.
        if local_total or not started or numbers[1] != started.total:
            return _placed(numbers + (local_total or [numbers[2] + 1]), is_rank=True)
    if started and started.total > 1:
        return started
    if "PET_RDZV_ENDPOINT" in os.environ and "PET_NODE_RANK" not in os.environ:
        raise FormatError("this is an elastic PyTorchJob; make its command `torchrun -m megalith ...`.")
    by_hand = numbers_in("NODE_RANK") if nodes > 1 else None
    # Kubeflow's RANK counts pods. Its WORLD_SIZE did too, until the PET_ variables came.
    numbers = (
        numbers_in("PET_NODE_RANK PET_NNODES")
        or (by_hand and [*by_hand, nodes])
        or numbers_in("RANK WORLD_SIZE")
    )
    return _placed(numbers) if numbers else Process()


def from_mpi() -> Process | None:
    """Returns this process's place if mpirun started it."""
    for names in _MPI_VARIABLES:
        if numbers := numbers_in(names):
            return _placed(numbers, is_rank=numbers[3] > 1)
    return None


def _from_slurm() -> Process | None:
    """Returns this process's place if srun started it. A batch script has the job's variables, but not a step's."""
    if not (sizes := numbers_in("SLURM_STEP_NUM_TASKS SLURM_STEP_NUM_NODES")):
        return None
    (tasks, nodes), env = sizes, os.environ
    if tasks == nodes:
        return Process(int(env.get("SLURM_NODEID", 0)), nodes)
    # 2(x3),1 means two tasks on each of three nodes, and one on the fourth.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    here = counts[int(env["SLURM_NODEID"])] if counts else -(-tasks // nodes)
    return Process(int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]), here, is_rank=True)


def _placed(numbers: list[int], *, is_rank: bool = False) -> Process:
    """Returns the `Process` with these numbers, and raises if its number is not below the total."""
    process = Process(**dict(zip(Process._fields, numbers, strict=False)), is_rank=is_rank)
    if process.number >= process.total:
        raise FormatError(
            f"the environment makes this process number {process.number} of {process.total}, but they count "
            "from 0; check RANK, WORLD_SIZE and NODE_RANK."
        )
    return process


def numbers_in(names: str) -> list[int] | None:
    """Returns the values of these environment variables, or None unless all are set."""
    values = {name: os.environ.get(name, "").strip() for name in names.split()}
    if not all(values.values()):
        return None
    for name, value in values.items():
        if not value.isdecimal():
            raise FormatError(f"{name} is {value!r} in the environment, but should be a whole number.")
    return [int(value) for value in values.values()]
