"""Shards gradients (ZeRO-2), or gradients and weights (ZeRO-3), with FSDP2."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from megalith.parallel.communication.world import World
from megalith.parallel.data_parallel.arguments import keeping_arguments
from megalith.parallel.data_parallel.store import WeightStore
from megalith.parallel.data_parallel.units import Unit, sharded_dimension
from megalith.parallel.layers.placement import move_to_device
from megalith.parallel.torch_internals import make_root, map_tensors, reduce_unused_too


class FullySharded(WeightStore):
    """Wraps each unit with FSDP2, which reduces its gradients in every backward pass.

    With `shards_weights`, a block's working copy exists only while the block runs.
    """

    def __init__(
        self,
        model: nn.Module,
        units: Sequence[Unit],
        world: World,
        *,
        shards_weights: bool,
        weight_dtype: torch.dtype | None,
        reduce_dtype: torch.dtype,
        find_unused: bool,
    ) -> None:
        if world.pipeline.size > 1 and not all(parameter.requires_grad for parameter in model.parameters()):
            model.register_forward_hook(_require_gradients)
        policy = MixedPrecisionPolicy(weight_dtype, reduce_dtype, cast_forward_inputs=False)
        meshes = {axes: world.mesh(*axes) for axes in dict.fromkeys(unit.mesh_axes for unit in units)}
        self._shards_weights = shards_weights
        self._wrapped: list[Any] = []
        for unit in sorted(units, key=lambda unit: unit.module is model):  # FSDP2 takes the root last.
            if not unit.names and unit.module is not model:
                continue
            # Experts take only tensors, and their hooks run inside a block that may be compiled.
            with nullcontext() if unit.is_experts else keeping_arguments(unit.module):
                wrapped: Any = fully_shard(
                    unit.module,
                    mesh=meshes[unit.mesh_axes],
                    mp_policy=policy,
                    reshard_after_forward=shards_weights and unit.module is not model,
                    shard_placement_fn=partial(_placement, unit.shards.size),
                )
            wrapped.set_gradient_divide_factor(1.0)
            wrapped.set_force_sum_reduction_for_comms(True)
            if find_unused:
                reduce_unused_too(wrapped)
            self._wrapped.append(wrapped)
        move_to_device(model, world.device)
        super().__init__(model, find_unused)

    def prepare_step(self) -> None:
        make_root(self._wrapped[-1])
        for wrapped in self._wrapped[-1:] if self._shards_weights else self._wrapped:
            wrapped.unshard()

    def before_backward(self, is_last: bool) -> None:
        self._wrapped[-1].set_reshard_after_backward(is_last or self._shards_weights)

    def drop_working_copies(self) -> None:
        for wrapped in self._wrapped:
            wrapped.reshard()


def _placement(ranks: int, parameter: Tensor) -> Shard:
    return Shard(sharded_dimension(parameter.shape, ranks))


def _require_gradients(_: nn.Module, __: Any, outputs: Any) -> Any:
    """Makes a frozen stage's outputs need gradients, since FSDP2 ends a backward pass only if it reaches the root."""

    def mark(x: Tensor) -> Tensor:
        return x.detach().requires_grad_() if x.is_floating_point() and not x.requires_grad else x

    return map_tensors(mark, outputs) if torch.is_grad_enabled() else outputs
