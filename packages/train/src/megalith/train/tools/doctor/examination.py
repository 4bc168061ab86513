"""Measures one rank's machine, device and links for `megalith doctor`."""

import math
import os
import platform
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

from megalith.models import find_compiler, missing_tool
from megalith.parallel import Axis, World, join_world
from megalith.train.devices import device_name
from megalith.train.engine.agreement import check_shared_folder
from megalith.train.errors import TrainError
from megalith.train.preflight.hardware import Devices, is_ampere_or_later
from megalith.train.tools.doctor.kernels import try_attention

# For each kind of device: the side of the matrices, and the fp32 numbers in an all-reduce.
_SIZES = {"cuda": (8192, 2**26), "cpu": (512, 2**20)}
_PRODUCT_SECONDS = 1.0
_SUMS = 5


class Findings(NamedTuple):
    """Holds what one rank has found out about its software, its device and its links."""

    host: str
    versions: str
    card: str
    cores: int
    compiler: str | None
    missing_tool: str | None
    attention: dict[str, str | None]
    flops: float
    sums: dict[str, float]
    """Bytes a second of an all-reduce, by the ranks that took part."""
    sums_are_right: bool


class Examination(NamedTuple):
    """Holds the findings of all ranks, and what concerns the job as a whole."""

    ranks: list[Findings]
    ranks_per_node: int
    idle_gpus: int
    folder_problem: str | None


def examine(devices: Devices, folder: Path | None, timeout: float) -> Examination:
    """Runs the checks on this rank, and returns the findings of all ranks. Every rank must call this."""
    with join_world(devices.kind, timeout_seconds=timeout) as world:
        folder_problem = _folder_problem(folder, world) if folder else None
        device, missing = world.device, missing_tool(devices.kind)
        half = torch.bfloat16 if is_ampere_or_later(devices) else torch.float16
        dtype = half if devices.kind == "cuda" else torch.float32
        groups = {"all ranks": world.everyone} if world.size > 1 else {}
        if 1 < world.ranks_per_node < world.size:
            groups["its node"] = world.split_data(world.ranks_per_node)[1]
        total = world.everyone.sum(torch.full((1024,), world.rank + 1, device=device))
        findings = Findings(
            host=socket.gethostname(),
            versions=describe_versions(devices.kind),
            card=_describe_card(device),
            cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
            compiler=find_compiler(devices.kind),
            missing_tool=missing,
            flops=_time_products(device, dtype),
            sums={name: _time_sums(axis, device) for name, axis in groups.items()},
            sums_are_right=bool((total == world.size * (world.size + 1) // 2).all()),
            attention=try_attention(device, dtype, compiles=not missing),
        )
        return Examination(
            world.side_channel.gather(findings), world.ranks_per_node, world.idle_gpus, folder_problem
        )


def describe_versions(device_type: str) -> str:
    """Returns the versions of Python and torch, and on a GPU those of CUDA, cuDNN and NCCL."""
    parts = [f"Python {platform.python_version()}", f"torch {torch.__version__}"]
    if device_type == "cuda":
        nccl = ".".join(map(str, torch.cuda.nccl.version()))
        parts += [f"CUDA {torch.version.cuda}", f"cuDNN {torch.backends.cudnn.version()}", f"NCCL {nccl}"]
    return ", ".join(parts)


def _describe_card(device: torch.device) -> str:
    if device.type != "cuda":
        return f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    capability = ".".join(map(str, torch.cuda.get_device_capability(device)))
    memory = torch.cuda.get_device_properties(device).total_memory / 2**30
    return f"{device_name(device)} ({memory:.0f} GiB, compute capability {capability})"


def _folder_problem(folder: Path, world: World) -> str | None:
    """Returns why the ranks cannot share the folder, or None if they can. Every rank must call this.

    A folder that does not exist yet is judged by its nearest parent that does, so that none is left behind.
    """
    places = (folder.absolute(), *folder.absolute().parents)
    depth = world.side_channel.from_first(lambda: next(n for n, place in enumerate(places) if place.exists()))
    try:
        check_shared_folder(places[min(depth, len(places) - 1)], world.side_channel)
    except TrainError as error:
        return str(error)
    except OSError as error:
        return f"rank 0 cannot write to {folder} ({error.strerror}); choose another folder, or mend its permissions."
    return None


def _time_products(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the FLOP/s of a matrix product: the best of many, so that a passing disturbance does not count."""
    side = _SIZES[device.type][0]
    matrix = torch.rand(side, side, device=device, dtype=dtype)
    best, deadline = math.inf, None
    while deadline is None or time.monotonic() < deadline:
        best = min(best, _seconds(lambda: matrix @ matrix, device))
        deadline = deadline or time.monotonic() + _PRODUCT_SECONDS  # The first also loads the library.
    return 2 * side**3 / best


def _time_sums(axis: Axis, device: torch.device) -> float:
    numbers = torch.zeros(_SIZES[device.type][1], device=device)
    return numbers.nbytes / min(_seconds(lambda: axis.sum(numbers), device) for _ in range(_SUMS))


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """Returns how long `work` takes, with the device synchronised before and after."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    began = time.perf_counter()
    work()
    synchronize(device)
    return time.perf_counter() - began
