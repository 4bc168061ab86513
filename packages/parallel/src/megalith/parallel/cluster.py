"""What the environment says about this process's place: torchrun's variables, or Slurm's."""

import os
import re
from typing import NamedTuple

RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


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


def launcher_ranks() -> Ranks | None:
    """None unless torchrun, `launch` or srun (with several tasks on a node) started this process as a rank."""
    env = os.environ
    if all(name in env for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR")):
        local_rank, local_size = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Ranks(int(env["RANK"]), local_rank, int(env["WORLD_SIZE"]), local_size, _address())
    # Only srun sets the step's variables; the job's own are there in a batch script too.
    tasks, nodes = (int(env.get(f"SLURM_STEP_NUM_{what}", 1)) for what in ("TASKS", "NODES"))
    if tasks > nodes:
        return Ranks(
            int(env["SLURM_PROCID"]), int(env["SLURM_LOCALID"]), tasks, -(-tasks // nodes), _address()
        )
    return None


def this_node(total: int = 1) -> Node | None:
    """From srun with one task on each node, or else from NODE_RANK, MASTER_ADDR and MASTER_PORT."""
    env = os.environ
    if (nodes := int(env.get("SLURM_STEP_NUM_NODES", 1))) > 1:
        return Node(int(env["SLURM_NODEID"]), nodes, _address())
    if total > 1 and "NODE_RANK" in env and "MASTER_ADDR" in env:
        return Node(int(env["NODE_RANK"]), total, _address())
    return None


def _address() -> str:
    env = os.environ
    host = env.get("MASTER_ADDR") or _first_host(env["SLURM_STEP_NODELIST"])
    if ":" in host and not host.startswith("["):
        host = f"[{host}]"  # IPv6
    # Jobs that share a node must not share a port.
    return f"{host}:{env.get('MASTER_PORT') or 29500 + int(env.get('SLURM_JOB_ID', 0)) % 3000}"


def _first_host(node_list: str) -> str:
    """gpu[03-06,09],cpu1 begins with gpu03."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list).partition(",")[0]
