"""What the environment says about this process's place: torchrun's, Slurm's, MPI's or Kubeflow's variables."""

import os
import re
from typing import NamedTuple

from megalith.parallel.errors import ClusterError

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

# In the order of _Process's fields: Open MPI's, those of MPICH and Intel MPI, and MVAPICH's.
_MPI_VARIABLES = (
    "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_COMM_WORLD_LOCAL_RANK OMPI_COMM_WORLD_LOCAL_SIZE",
    "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_RANK MV2_COMM_WORLD_SIZE MV2_COMM_WORLD_LOCAL_RANK MV2_COMM_WORLD_LOCAL_SIZE",
)


class Ranks(NamedTuple):
    rank: int
    local_rank: int
    size: int
    local_size: int
    address: str
    """host:port, where the ranks meet."""


class Node(NamedTuple):
    """One of several machines that each start their own ranks."""

    number: int
    total: int
    address: str
    ranks: int | None = None
    """How many, if the launcher says."""


class _Process(NamedTuple):
    """One of those that a launcher started."""

    number: int = 0
    total: int = 1
    local_number: int = 0
    local_total: int = 1
    is_rank: bool = False
    """Otherwise it has a machine to itself."""


def launcher_ranks() -> Ranks | None:
    """None unless this process is a rank: of torchrun or `launch`, or one of srun's or mpirun's several on a node."""
    process = _this_process()
    if not process.is_rank:
        return None
    return Ranks(process.number, process.local_number, process.total, process.local_total, _address(process))


def this_node(total: int = 1) -> Node | None:
    """None unless srun, mpirun or Kubeflow started one process on each of several machines.

    Without a launcher, NODE_RANK counts among `total` machines.
    """
    process = _this_process(total)
    if process.is_rank or process.total == 1:
        return None
    ranks = os.environ.get("PET_NPROC_PER_NODE", "auto")
    return Node(process.number, process.total, _address(process), int(ranks) if ranks.isdecimal() else None)


def is_first_process() -> bool:
    """Under a launcher every process would say the same, so only this one should speak."""
    process = _this_process()
    return process.number == 0 and (process.total > 1 or os.environ.get("NODE_RANK", "0") == "0")


def _this_process(nodes: int = 1) -> _Process:
    # Within a Slurm job, mpirun's processes inherit the variables of the step that started its daemons.
    started = _from_mpi() or _from_slurm()
    if numbers := _numbers("RANK WORLD_SIZE LOCAL_RANK"):
        local_total = _numbers("LOCAL_WORLD_SIZE")
        # NVIDIA's containers, and many scripts, copy the scheduler's numbers to these names.
        if local_total or not started or numbers[1] != started.total:
            return _placed(numbers + (local_total or [numbers[2] + 1]), is_rank=True)
    if started and started.total > 1:
        return started
    if "PET_RDZV_ENDPOINT" in os.environ and "PET_NODE_RANK" not in os.environ:
        raise ClusterError("this is an elastic PyTorchJob; make its command `torchrun -m megalith ...`.")
    by_hand = _numbers("NODE_RANK") if nodes > 1 else None
    # Kubeflow's RANK counts pods. Its WORLD_SIZE did too, until the PET_ variables came.
    numbers = (
        _numbers("PET_NODE_RANK PET_NNODES") or (by_hand and [*by_hand, nodes]) or _numbers("RANK WORLD_SIZE")
    )
    return _placed(numbers) if numbers else _Process()


def _from_mpi() -> _Process | None:
    for names in _MPI_VARIABLES:
        if numbers := _numbers(names):
            return _placed(numbers, is_rank=numbers[3] > 1)
    return None


def _from_slurm() -> _Process | None:
    """Only srun sets the step's variables; the job's own are there in a batch script too."""
    if not (sizes := _numbers("SLURM_STEP_NUM_TASKS SLURM_STEP_NUM_NODES")):
        return None
    (tasks, nodes), env = sizes, os.environ
    if tasks == nodes:
        return _Process(int(env.get("SLURM_NODEID", 0)), nodes)
    # 2(x3),1 means two tasks on each of three nodes, and one on the fourth.
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    here = counts[int(env["SLURM_NODEID"])] if counts else -(-tasks // nodes)
    return _Process(int(env["SLURM_PROCID"]), tasks, int(env["SLURM_LOCALID"]), here, is_rank=True)


def _placed(numbers: list[int], *, is_rank: bool = False) -> _Process:
    process = _Process(**dict(zip(_Process._fields, numbers, strict=False)), is_rank=is_rank)
    if process.number >= process.total:
        raise ClusterError(
            f"the environment makes this process number {process.number} of {process.total}, but they count "
            "from 0; check RANK, WORLD_SIZE and NODE_RANK."
        )
    return process


def _numbers(names: str) -> list[int] | None:
    """The values of these variables, if all are set."""
    values = {name: os.environ.get(name, "").strip() for name in names.split()}
    if not all(values.values()):
        return None
    for name, value in values.items():
        if not value.isdecimal():
            raise ClusterError(f"{name} is {value!r} in the environment, but should be a whole number.")
    return [int(value) for value in values.values()]


def _address(process: _Process) -> str:
    env = os.environ
    host = env.get("MASTER_ADDR") or env.get("PET_MASTER_ADDR")
    if not host and process.local_total == process.total:
        host = "localhost"
    host = host or _first_host(env.get("SLURM_JOB_NODELIST" if _from_mpi() else "SLURM_STEP_NODELIST", ""))
    if not host:
        raise ClusterError(
            "the job has several machines, but no place to meet; set MASTER_ADDR to the first one's name in every "
            "process, as in `mpirun -x MASTER_ADDR=HOST`."
        )
    if ":" in host and not host.startswith("["):
        host = f"[{host}]"  # IPv6
    # Jobs that share a node must not share a port.
    usual = 29500 + (_numbers("SLURM_JOB_ID") or [0])[0] % 3000
    return f"{host}:{(_numbers('MASTER_PORT') or _numbers('PET_MASTER_PORT') or [usual])[0]}"


def _first_host(node_list: str) -> str:
    """gpu[03-06,09],cpu1 begins with gpu03."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]
