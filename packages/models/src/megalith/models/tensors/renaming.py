"""Renames, joins and reorders lazy tensors for the converters."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, TypeVar

from .accounting import derived
from .lazy import LazyTensor

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")
Rules = Sequence[tuple[str, str | None]]
"""Regular expressions with their replacements, applied in turn. A match with None drops the tensor."""


def rename(weights: Mapping[str, T], rules: Rules) -> dict[str, T]:
    """Returns the weights renamed by the rules. A name that none matches stays, so that loading reports it."""
    renamed = {}
    for name, tensor in weights.items():
        for pattern, replacement in rules:
            if replacement is not None:
                name = re.sub(pattern, replacement, name)
            elif re.search(pattern, name):
                break
        else:
            renamed[name] = tensor
    return renamed


def concatenate(parts: Sequence[LazyTensor], axis: int = 0, groups: int = 1) -> LazyTensor:
    """Joins tensors along an axis. With `groups`, it takes the first group of each part, then the second, and so on."""
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)

    def read() -> "Tensor":
        import torch

        grouped = [part.read().unflatten(axis, (groups, -1)) for part in parts]
        return torch.cat(grouped, dim=axis + 1).flatten(axis, axis + 1)

    return parts[0] if len(parts) == 1 else derived(LazyTensor(tuple(shape), read), *parts)


def transpose_rows(tensor: LazyTensor, outer: int, first: int, second: int) -> LazyTensor:
    """Reorders the rows from [outer, first, second, rest] to [outer, second, first, rest]."""
    return tensor.then(
        lambda rows: rows.unflatten(0, (outer, first, second, -1)).transpose(1, 2).flatten(0, 3)
    )


def with_mean_rows(tensor: LazyTensor, rows: int) -> LazyTensor:
    """Extends a tensor that has fewer rows than that with the mean of its rows."""
    shape = (rows - tensor.shape[0], *tensor.shape[1:])
    if shape[0] <= 0:
        return tensor
    means = tensor.then(lambda known: known.float().mean(0).to(known.dtype).expand(shape), shape)
    return concatenate([tensor, means])


def zeros(*shape: int) -> LazyTensor:
    """Returns a lazy tensor of zeros."""

    def read() -> "Tensor":
        import torch

        return torch.zeros(shape)

    return LazyTensor(shape, read)
