"""Settles the devices and the number format from the settings and the machine."""

import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

import torch

from megalith.parallel import Node, launch, launcher_ranks, this_node
from megalith.train.config.optimization import PrecisionConfig
from megalith.train.config.run import HardwareConfig
from megalith.train.errors import TrainError

logger = logging.getLogger("megalith.train")

T = TypeVar("T")

_FIRST_WITH_FP8 = (8, 9)


@dataclass(frozen=True)
class Devices:
    """Says which kind of device a job runs on, and how many ranks it has."""

    kind: Literal["cpu", "cuda"]
    ranks: int
    """In the whole job."""
    per_node: int
    gpu_indices: list[int] | None = None
    node: Node | None = None
    """Set if this process must start one node's ranks of several."""

    def describe(self) -> str:
        noun = "GPU" if self.kind == "cuda" else "CPU rank"
        return f"{self.ranks} {noun}{'s' * (self.ranks > 1)}"

    @property
    def starts_ranks(self) -> bool:
        """Returns whether this process must start the ranks, rather than being one of them."""
        return self.ranks > 1 and not launcher_ranks()

    def run(self, function: Callable[..., T], *arguments: Any, wait_seconds: float = 600) -> T:
        """Calls the function on each rank that this process runs or starts, and returns the first one's result."""
        if not self.starts_ranks:
            return function(*arguments)
        return launch(function, self.per_node, *arguments, node=self.node, wait_seconds=wait_seconds)[0]


def choose_devices(config: HardwareConfig) -> Devices:
    """Returns the job's devices, from the settings, the machine's GPUs and any launcher's variables."""
    available = _count_gpus(config) if config.devices != 0 else 0
    indices = config.devices if isinstance(config.devices, list) else None
    wanted = len(config.devices) if isinstance(config.devices, list) else config.devices
    launched, node = launcher_ranks(), this_node(config.nodes)
    if launched:
        if wanted is not None and launched.size != max(1, wanted) * config.nodes:
            logger.warning(f"The launcher started {launched.size} ranks, which overrides `hardware.devices`.")
        ranks, local_ranks = launched.size, launched.local_size
    elif node or config.nodes == 1:
        local_ranks = wanted or (node and wanted is None and node.ranks) or available or 1
        ranks = local_ranks * (node.total if node else 1)
        if node and config.nodes not in (1, node.total):
            logger.warning(f"The launcher started {node.total} nodes, which overrides `hardware.nodes`.")
    else:
        raise TrainError(
            f"`hardware.nodes` is {config.nodes}: start this on each node under srun, mpirun or torchrun, "
            "or with NODE_RANK, MASTER_ADDR and MASTER_PORT set."
        )
    if indices and (max(indices) >= available or len(set(indices)) < max(local_ranks, len(indices))):
        raise TrainError(
            f"`hardware.devices` must list {local_ranks} different GPUs out of 0 to {available - 1}."
        )
    # A scheduler may show each of its tasks only its own GPU. The ranks find out whether they have one each.
    if 0 < available < local_ranks and not launched:
        raise TrainError(
            f"{local_ranks} ranks need as many GPUs, but there are {available}; lower `hardware.devices`."
        )
    for index in indices or range(min(available, local_ranks)):
        _check_gpu(index)
    return Devices("cuda" if available else "cpu", ranks, local_ranks, indices, node)


def _count_gpus(config: HardwareConfig) -> int:
    """Returns how many GPUs the run may use. Raises if it has none, but the settings or Slurm expect some."""
    if config.accelerator != "cpu" and (available := torch.cuda.device_count()):
        return available
    cause = (
        "check `nvidia-smi` and CUDA_VISIBLE_DEVICES"
        if torch.version.cuda
        else "this torch is built without CUDA"
    )
    on_cpu = "to train on the CPU, add `hardware.accelerator`=cpu"
    if config.accelerator == "gpu":
        raise TrainError(f"the settings ask for GPUs, but there is none; {on_cpu}.")
    if isinstance(config.devices, list):
        raise TrainError("`hardware.devices` lists GPUs, but this run is on the CPU; give a number of ranks.")
    if config.accelerator == "auto":
        if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
            raise TrainError(f"Slurm gave this node GPUs, but torch sees none ({cause}); {on_cpu}.")
        logger.info("No GPU was found, so this runs on the CPU.")
    return 0


def _check_gpu(index: int) -> None:
    """Raises if CUDA does not start, or if this build of torch has no kernels for the card."""
    try:
        card = torch.cuda.get_device_properties(index)
    except RuntimeError as error:
        raise TrainError(
            f"CUDA does not start ({str(error).splitlines()[0]}). Check `nvidia-smi`; this torch needs a driver for "
            f"CUDA {torch.version.cuda}, so update the driver, or install a torch that is built for it."
        ) from error
    # Machine code serves the later cards of its generation, and PTX all later ones.
    builds = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if builds and not any(
        (int(major), int(minor)) <= (card.major, card.minor)
        and (form == "compute" or int(major) == card.major)
        for form, major, minor in builds
    ):
        raise TrainError(
            f"torch {torch.__version__} has no kernels for the {card.name} (compute capability {card.major}."
            f"{card.minor}); install a build that has, from pytorch.org. A V100 needs one for CUDA 12.6."
        )


def choose_dtype(precision: PrecisionConfig, devices: Devices) -> str:
    """Resolves auto, and refuses what the hardware cannot do."""
    wanted = precision.dtype
    if devices.kind == "cuda":
        if precision.fp8 and (card := _capability(devices)) < _FIRST_WITH_FP8:
            raise TrainError(
                f"this GPU (compute capability {card[0]}.{card[1]}) has no FP8, which needs 8.9 or later, such as an "
                "L40S or an H100; turn `precision.fp8` off."
            )
        has_bf16 = is_ampere_or_later(devices)
        if precision.tf32 and not has_bf16:
            raise TrainError("this GPU has no TF32; remove `precision.tf32`.")
        if wanted == "bf16" and not has_bf16:
            raise TrainError("this GPU has no bf16; change `precision.dtype` to fp16 or fp32.")
        return wanted if wanted != "auto" else "bf16" if has_bf16 else "fp16"
    return wanted if wanted != "auto" else "bf16" if precision.fp8 or cpu_is_fast_at_bf16() else "fp32"


def is_ampere_or_later(devices: Devices) -> bool:
    return devices.kind == "cuda" and _capability(devices) >= (8, 0)


def _capability(devices: Devices) -> tuple[int, int]:
    return torch.cuda.get_device_capability((devices.gpu_indices or [0])[0])


def cpu_is_fast_at_bf16() -> bool:
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_tile"))
