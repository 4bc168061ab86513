"""Refuses a fast path that cannot serve a run."""

from megalith.models import missing_tool
from megalith.train.config.run import HardwareConfig, RunConfig
from megalith.train.errors import TrainError, raise_all
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.recordable import graph_obstacles
from megalith.train.model.transforms.apex import HOW_TO_INSTALL, has_apex
from megalith.train.preflight.hardware import Devices


def check_compiler(hardware: HardwareConfig, devices: Devices) -> None:
    """Raises if the settings insist on compiling, and this machine lacks a tool for it."""
    if (
        hardware.compile
        and hardware.compile_backend == "inductor"
        and (missing := missing_tool(devices.kind))
    ):
        raise TrainError(f"the model cannot be compiled, since {missing}; or set `hardware.compile`=false.")


def check_fast_paths(config: RunConfig, devices: Devices) -> None:
    """Raises if the settings ask for kernels or profiles that these devices cannot have."""
    hardware = config.hardware
    problems = []
    if hardware.kernels == "apex" and not has_apex():
        problems.append(f"`hardware.kernels` is apex, but NVIDIA Apex is not installed. {HOW_TO_INSTALL}.")
    needs_gpu = {
        "precision.tf32": config.precision.tf32,
        "hardware.kernels": hardware.kernels == "apex" and has_apex(),
        "hardware.attention": hardware.attention == "cudnn",
        "hardware.cuda_graphs": hardware.cuda_graphs,
    }
    if devices.kind != "cuda":
        problems += [
            f"`{name}`, as it is set, needs a GPU; remove it." for name, does in needs_gpu.items() if does
        ]
    if config.log.profile_steps and max(config.log.profile_ranks) >= devices.ranks:
        problems.append(f"`log.profile_ranks` must lie between 0 and {devices.ranks - 1}.")
    raise_all(problems)


def check_graphs(config: RunConfig, blueprint: Blueprint) -> None:
    """Raises if the settings insist on CUDA graphs for a run that cannot be recorded."""
    if config.hardware.cuda_graphs and (found := [*graph_obstacles(config, blueprint)]):
        raise TrainError(f"`hardware.cuda_graphs` cannot be used with {' or '.join(found)}; leave it out.")
