"""Context parallelism: each rank holds a slice of the tokens, and for attention all the tokens of some heads.

Each style takes the place of an nn.Identity, unless it says otherwise. Where all ranks have a whole tensor, each has
only its own part of the gradient, as data-parallel ranks have.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from megalith.parallel.communication.collectives import all_to_all, exchange
from megalith.parallel.communication.world import Axis
from megalith.parallel.layers.tensor import Style


def _before(module: nn.Module, change: Callable[[Tensor], Tensor]) -> nn.Module:
    """Makes a module apply `change` to its first argument, and returns the module."""
    module.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))
    return module


def _slices(x: Tensor, axis: Axis, multiple: int) -> Tensor:
    """Reshapes [rows, ...] to [ranks, rows of one rank, ...], padding the end with zeros."""
    padded = F.pad(x, (0, 0) * (x.dim() - 1) + (0, -x.shape[0] % (axis.size * multiple)))
    return padded.unflatten(0, (axis.size, -1))


def _trade(parts: Tensor, axis: Axis) -> Tensor:
    """Sends entry i to rank i, and returns the entries that the ranks sent to this one (an all-to-all)."""
    return all_to_all(parts.contiguous(), [1] * axis.size, [1] * axis.size, axis)


@dataclass(frozen=True)
class OwnRows(Style):
    """Keeps this rank's slice of the rows. All slices are equally long, and a multiple of `multiple`."""

    multiple: int = 1

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        # A copy, so that the whole can be freed.
        return _before(module, lambda x: _slices(x, axis, self.multiple)[axis.rank].clone())


class AllRows(Style):
    """Gathers the ranks' slices of the module's result, with their padding at the end."""

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        module.register_forward_hook(lambda _, __, x: exchange(x, "gather_copy", axis))
        return module


class OwnHeads(Style):
    """Keeps this rank's share of dimension 1. Fewer key-value heads than ranks are repeated."""

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        return _before(module, lambda x: _heads(x, axis)[:, axis.rank])


def _heads(x: Tensor, axis: Axis) -> Tensor:
    """Reshapes [rows, heads, ...] to [rows, ranks, heads of one rank, ...]."""
    if x.shape[1] < axis.size:
        x = x.repeat_interleave(axis.size // x.shape[1], dim=1)
    return x.unflatten(1, (axis.size, -1))


class RowsForHeads(Style):
    """Exchanges queries, keys or values of [own rows, heads, ...] for [all rows and padding, own heads, ...]."""

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        return _before(module, lambda x: _trade(_heads(x, axis).transpose(0, 1), axis).flatten(0, 1))


@dataclass(frozen=True)
class HeadsForRows(Style):
    """Undoes `RowsForHeads`, for attention's result. `multiple` is that of `OwnRows`."""

    multiple: int = 1

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        return _before(
            module, lambda x: _trade(_slices(x, axis, self.multiple), axis).transpose(0, 1).flatten(1, 2)
        )


@dataclass(frozen=True)
class DealtSum(Style):
    """Divides the rows among the ranks, for a module that sums over rows which every rank has.

    The mean of the ranks' results is the whole sum. `arguments` are the positions of the arguments that have rows. A
    call that lacks one of them is left alone.
    """

    arguments: tuple[int, ...]

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        module.forward = partial(self._dealt, module.forward, axis)
        return module

    def _dealt(self, forward: Callable[..., Tensor], axis: Axis, *args: Any) -> Tensor:
        """Runs `forward` on every n-th row, and scales it by n so that the ranks' mean is the whole sum."""
        if max(self.arguments) >= len(args) or any(args[place] is None for place in self.arguments):
            return forward(*args)
        own = (
            x[axis.rank :: axis.size].contiguous() if place in self.arguments else x
            for place, x in enumerate(args)
        )
        return forward(*own) * axis.size
