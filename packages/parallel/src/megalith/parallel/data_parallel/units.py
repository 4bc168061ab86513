"""Divides a model's parameters into units, each of which data-parallel ranks gather and reduce as one."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import nn

from megalith.parallel.communication.world import Axis


class Unit(NamedTuple):
    """Holds a module, the parameters in it that no inner unit has, and the ranks that have the same ones."""

    module: nn.Module
    names: list[str]
    """The parameters' names in the whole model."""
    shards: Axis
    """The ranks that each keep a part of the master weights."""
    copies: Axis
    """The ranks that keep the same part."""
    is_experts: bool = False

    @property
    def mesh_axes(self) -> tuple[Axis, ...]:
        """Returns the axes of the device mesh on which the master weights are DTensors."""
        return (self.copies, self.shards) if self.copies.size > 1 else (self.shards,)


def find_units(
    model: nn.Module,
    blocks: Sequence[nn.Module],
    experts: Collection[nn.Module],
    dense_axes: tuple[Axis, Axis],
    expert_axes: tuple[Axis, Axis],
) -> list[Unit]:
    """Returns the units in the order of a forward pass: the root, then the blocks, each after the experts in it.

    Each pair of axes is a unit's `shards` and `copies`. Blocks of other pipeline ranks are left out.
    """
    unclaimed = {parameter: name for name, parameter in model.named_parameters()}
    names = {
        module: [unclaimed.pop(parameter) for parameter in module.parameters() if parameter in unclaimed]
        for module in dict.fromkeys((*experts, *blocks, model))
    }
    in_blocks = {module for block in blocks for module in block.modules()}
    ordered = [module for module in experts if module not in in_blocks] + [model]
    for block in blocks:
        ordered += [module for module in block.modules() if module in experts] + [block]
    return [
        Unit(module, names[module], *(expert_axes if module in experts else dense_axes), module in experts)
        for module in dict.fromkeys(ordered)
        if module is model or any(True for _ in module.parameters())
    ]


def sharded_dimension(shape: Sequence[int], ranks: int) -> int:
    """Returns the dimension along which so many ranks divide a parameter.

    That is the first, which is padded to a multiple of the ranks. Padding would make 128 experts of a stack of 8, so a
    parameter of three or more dimensions is divided along one that needs none, if it has one.
    """
    even = (dim for dim, size in enumerate(shape) if size % ranks == 0)
    return next(even, 0) if len(shape) > 2 else 0
