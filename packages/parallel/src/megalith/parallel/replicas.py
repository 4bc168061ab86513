"""Data parallelism, and half-precision weights over fp32 masters, on FSDP2's engine."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed._composable.replicate_with_fsdp import replicate
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from megalith.parallel.world import World


def local_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a tensor, detached, sharing its memory."""
    with torch.no_grad():
        return tensor.to_local().detach() if isinstance(tensor, DTensor) else tensor.detach()


class Replicas:
    """One copy of a model on each rank, whose gradients are summed (not averaged) during backward.

    Every rank builds this from equal weights, and then calls the model as usual. Each backward must give
    every parameter a gradient, because the engine reduces them by position.

    `blocks` are the submodules whose gradients are reduced while backward goes on; tied weights must not span
    two of them. With `weight_dtype` the model computes with a copy in that type, while `parameters` and their
    gradients stay in fp32.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: Iterable[nn.Module],
        world: World,
        *,
        weight_dtype: torch.dtype | None = None,
    ) -> None:
        self._plain = copy.deepcopy(model, memo={id(p): p for p in model.parameters()})
        self._units: list[Any] = []
        if world.size > 1 or weight_dtype is not None:
            policy = MixedPrecisionPolicy(param_dtype=weight_dtype, reduce_dtype=torch.float32)
            mesh = world.mesh()
            self._units = [replicate(unit, mesh=mesh, mp_policy=policy) for unit in (*blocks, model)]
        for unit in self._units:
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        # Taken once: around a forward pass the engine swaps working copies into the modules.
        self.parameters: dict[str, nn.Parameter] = dict(model.named_parameters())
        """The master weights by name, to optimise and to save."""
        masters = {name: local_tensor(p) for name, p in model.named_parameters(remove_duplicate=False)}
        self._plain.load_state_dict(masters, assign=True, strict=False)

    def reduce_in_next_backward(self, reduce: bool) -> None:
        """Pass False before all but the last micro-batch of a step, to communicate once."""
        if self._units:
            self._units[-1].set_requires_gradient_sync(reduce)

    def gradient_norm(self) -> torch.Tensor:
        """The L2 norm of the summed gradients, as a scalar on the device. It is equal on all ranks."""
        gradients = [local_tensor(p.grad) for p in self.parameters.values() if p.grad is not None]
        return torch.nn.utils.get_total_norm(gradients)

    def drop_working_copies(self) -> None:
        """Call after forward passes with no backward, or a later change to `parameters` would go unseen."""
        for unit in self._units:
            unit.reshard()

    def plain(self) -> nn.Module:
        """An ordinary module over the master weights, which one rank can run or save alone."""
        return self._plain
