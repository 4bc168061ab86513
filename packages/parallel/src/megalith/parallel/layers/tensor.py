"""Tensor and sequence parallelism: the styles that a plan gives to modules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from megalith.parallel.communication.collectives import Operation, exchange
from megalith.parallel.communication.world import Axis
from megalith.parallel.layers.linear import ParallelLinear, is_plain_linear, project


class Style:
    """Says how one module behaves on the tensor axis. It never changes a parameter's name."""

    def split_dims(self) -> Mapping[str, int]:
        """Returns the dimension along which each of the module's own parameters is split, if it has them."""
        return {}

    def partial_gradients(self) -> tuple[str, ...]:
        """Returns the unsplit parameters for which each rank computes only a part of the gradient."""
        return ()

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        """Returns the module, changed or replaced. Its parameters are still whole."""
        return module


class Split(Style):
    """Splits a module's parameters and adds no communication, as in Split(weight=0, bias=0)."""

    def __init__(self, **dims: int) -> None:
        self._dims = dims

    def split_dims(self) -> Mapping[str, int]:
        return self._dims


@dataclass(frozen=True)
class Exchange(Style):
    """Communicates the module's first argument, its first result, or both.

    The operations are copy, sum, gather, scatter, gather_copy and sum_scatter.
    """

    before: Operation | None = None
    after: Operation | None = None

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        if self.before:
            module.register_forward_pre_hook(partial(_exchange_input, self.before, axis))
        if self.after:
            module.register_forward_hook(partial(_exchange_output, self.after, axis))
        return module


def _exchange_input(operation: Operation, axis: Axis, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return exchange(args[0], operation, axis), *args[1:]


def _exchange_output(operation: Operation, axis: Axis, module: nn.Module, _: Any, output: Any) -> Any:
    """Applies the collective to a module's output. It is a forward hook."""
    if isinstance(output, tuple):
        return _exchange_input(operation, axis, module, output)
    return exchange(output, operation, axis)


@dataclass(frozen=True)
class Column(Style):
    """Splits a linear layer by its outputs. With `sequence`, each rank passes it only its own rows."""

    sequence: bool = False

    def split_dims(self) -> Mapping[str, int]:
        return {"weight": 0, "bias": 0}

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        before: Operation = "gather_copy" if self.sequence else "copy"
        if not is_plain_linear(module):
            return Exchange(before=before).apply(module, axis)
        layer = ParallelLinear.of(module)
        layer.before, layer.axis = before, axis
        return layer


@dataclass(frozen=True)
class SharedInput(Style):
    """Replaces a module `f(x, layers)` that applies several layers to x, so that x is exchanged only once.

    The layers are split by output, with `Split`. `sequence` is as for `Column`.
    """

    sequence: bool = False

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        return _SharedInput("gather_copy" if self.sequence else "copy", axis)


class _SharedInput(nn.Module):
    """Feeds one input to several column-parallel layers, with a single collective for all of them."""

    def __init__(self, before: Operation, axis: Axis) -> None:
        super().__init__()
        self.before, self.axis = before, axis

    def forward(self, x: Tensor, layers: Sequence[nn.Module]) -> Sequence[Tensor]:
        if all(isinstance(layer, ParallelLinear) or type(layer) is nn.Linear for layer in layers):
            return project(x, layers, self.before, self.axis)
        x = exchange(x, self.before, self.axis)
        return [layer(x) for layer in layers]


@dataclass(frozen=True)
class Row(Style):
    """Splits a linear layer by its inputs. With `sequence`, each rank gets only its own rows of the result."""

    sequence: bool = False

    def split_dims(self) -> Mapping[str, int]:
        return {"weight": 1}

    def partial_gradients(self) -> tuple[str, ...]:
        return ("bias",) if self.sequence else ()

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        if not is_plain_linear(module):
            raise ValueError(
                f"Row is for nn.Linear, and would discard the forward of this {type(module).__name__}; split its "
                "parameters with Split, and sum its result with Exchange"
            )
        layer = ParallelLinear.of(module)
        layer.after, layer.axis = "sum_scatter" if self.sequence else "sum", axis
        return layer


class PartialGradients(Style):
    """Marks a norm that sees only this rank's rows under sequence parallelism, so its gradients are summed."""

    def partial_gradients(self) -> tuple[str, ...]:
        return "weight", "bias"


class SharedDropout(Style):
    """Makes all ranks drop the same entries, for an nn.Dropout on a tensor that each of them has whole.

    The ranks can then have seeds of their own, as dropout inside split work needs.
    """

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        assert isinstance(module, nn.Dropout), "SharedDropout is for nn.Dropout"
        return _SharedDropout(module.p, axis).train(module.training)


class _SharedDropout(nn.Module):
    """Draws one mask on all ranks without changing their seeds, which would break a compiled graph.

    The ranks agree on an odd number for each row and each column. Their product, wrapped to 32 bits, is the entry's
    random number.
    """

    def __init__(self, rate: float, axis: Axis) -> None:
        super().__init__()
        self.rate, self.axis = rate, axis

    def forward(self, x: Tensor) -> Tensor:
        """Applies a dropout mask that is the same on all ranks, made from random numbers that they all-reduce."""
        if not (self.training and self.rate):
            return x
        if self.rate == 1:
            return x * 0
        columns = x.shape[-1]
        own = torch.randint(2**32, (x.numel() // columns + columns,), device=x.device)
        odd = self.axis.sum(own).int() | 1
        is_kept = odd[columns:, None] * odd[:columns] >= int(self.rate * 2**32) - 2**31
        return x * is_kept.view(x.shape) / (1 - self.rate)
