"""Decides whether a run's passes are recorded as CUDA graphs."""

from collections.abc import Iterator

import torch
from torch import nn

from megalith.train.config.run import RunConfig
from megalith.train.devices import groups_products_on_device, is_gpu
from megalith.train.model.blueprint import Blueprint


def uses_graphs(config: RunConfig, blueprint: Blueprint, device: torch.device) -> bool:
    """Returns `hardware.cuda_graphs` if it is set, and otherwise whether a GPU can record the run."""
    if not blueprint.trained_count:
        return False  # A frozen model runs inside the graphs of the trained one.
    if config.hardware.cuda_graphs is not None:
        return config.hardware.cuda_graphs
    if not is_gpu(device) or any(graph_obstacles(config, blueprint)):
        return False
    has_experts = any(one.layout.experts for one in (blueprint, *blueprint.frozen_models.values()))
    return not has_experts or groups_products_on_device(device, config.precision.dtype)


def graph_obstacles(config: RunConfig, blueprint: Blueprint) -> Iterator[str]:
    """Yields the name of each thing that keeps this run's passes from being recorded."""
    layout, memory = config.parallel, config.memory
    # A user's code may read values on the host, or count its calls, and a replay would skip that without an error.
    if "data" in config.plugins or not blueprint.spec.recordable:
        yield "a task that is a plug-in"
    # Ranks record at different times, so a graph holds no collective.
    for name in ("tensor", "context", "pipeline", "expert"):
        if getattr(layout, name) > 1:
            yield f"`parallel.{name}`"
    if layout.sharding in ("gradients", "full"):
        yield f"`parallel.sharding`={layout.sharding}"
    if memory.offload:
        yield "`memory.offload`"
    # Recomputation rewinds the generator to repeat the dropout masks, which a replay does not do faithfully.
    if memory.recompute != "none" and has_dropout(blueprint.model):
        yield "`memory.recompute` together with dropout"


def has_dropout(model: nn.Module) -> bool:
    return any(isinstance(module, nn.Dropout) and module.p for module in model.modules())
