"""Settles the devices and the number format from the settings and the machine."""

import logging
from dataclasses import dataclass
from typing import Literal

import torch

from megalith.parallel import Node, launcher_ranks, this_node
from megalith.train.config.run import HardwareConfig
from megalith.train.errors import TrainError

logger = logging.getLogger("megalith.train")


@dataclass(frozen=True)
class Devices:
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


def choose_devices(config: HardwareConfig) -> Devices:
    available = torch.cuda.device_count() if config.accelerator != "cpu" and config.devices != 0 else 0
    indices = config.devices if isinstance(config.devices, list) else None
    if not available and config.devices != 0:
        if config.accelerator == "gpu":
            raise TrainError(
                "the settings ask for GPUs, but there is none; to train on the CPU, add `hardware.accelerator`=cpu."
            )
        if indices:
            raise TrainError(
                "`hardware.devices` lists GPUs, but this run is on the CPU; give a number of ranks."
            )
        if config.accelerator == "auto":
            logger.info("No GPU was found, so this runs on the CPU.")
    local_ranks = (
        len(config.devices) if isinstance(config.devices, list) else config.devices or available or 1
    )
    ranks = local_ranks * config.nodes

    node = None
    if launched := launcher_ranks():
        if launched.size != ranks and config.devices is not None:
            logger.warning(f"The launcher started {launched.size} ranks, which overrides `hardware.devices`.")
        ranks, local_ranks = launched.size, launched.local_size
    elif node := this_node(config.nodes):
        ranks = local_ranks * node.total
    elif config.nodes > 1:
        raise TrainError(
            f"`hardware.nodes` is {config.nodes}: start this on each node under srun or torchrun, "
            "or with NODE_RANK, MASTER_ADDR and MASTER_PORT set."
        )
    if indices and (max(indices) >= available or len(set(indices)) < max(local_ranks, len(indices))):
        raise TrainError(
            f"`hardware.devices` must list {local_ranks} different GPUs out of 0 to {available - 1}."
        )
    if 0 < available < local_ranks:
        raise TrainError(
            f"{local_ranks} ranks need as many GPUs, but there are {available}; lower `hardware.devices`."
        )
    return Devices("cuda" if available else "cpu", ranks, local_ranks, indices, node)


def choose_dtype(wanted: str, devices: Devices) -> str:
    """Resolves auto, and refuses what the hardware cannot do."""
    if devices.kind == "cuda":
        has_bf16 = torch.cuda.get_device_capability((devices.gpu_indices or [0])[0]) >= (8, 0)
        if wanted == "bf16" and not has_bf16:
            raise TrainError("this GPU has no bf16; change `precision.dtype` to fp16 or fp32.")
        return wanted if wanted != "auto" else "bf16" if has_bf16 else "fp16"
    return wanted if wanted != "auto" else "bf16" if cpu_is_fast_at("bf16") else "fp32"


def cpu_is_fast_at(dtype: str) -> bool:
    """Whether this processor has matrix instructions for bf16 or fp16."""
    if dtype == "bf16":
        return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return torch.cpu._is_amx_fp16_supported()
