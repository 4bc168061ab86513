"""Finds the weights that a conversion leaves out, by following each stored tensor through it.

A converter needs no list of what it drops. One that makes a tensor from several says so with `derived`.
"""

import logging
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from .lazy import LazyTensor, Tensors

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

# Masks, index tables and frequencies, which every model computes from its settings.
_CONSTANTS = re.compile(
    r"(position|token_type)_ids$|\.(attn|attention)\.(masked_)?bias$|\.inv_freq$|\.embed_positions\.|_extra_state"
)
# Our names for the tensors that formats repeat. Any other two that are equal, such as new biases, are so by chance.
_STORED_TWICE = re.compile(r"embedding\.weight$|^token_head\.(vocabulary\.)?(weight|bias)")


@dataclass(frozen=True, eq=False)
class Origin:
    """Identifies a tensor as it is stored.

    The shards of several ranks have one name, so origins compare by identity.
    """

    name: str
    tensor: LazyTensor
    is_cut_off: bool = False
    """Whether this is a part of a stored tensor that its converter has removed."""


@dataclass(frozen=True)
class TrackedTensor(LazyTensor):
    """A tensor that knows which stored tensors it is made from."""

    origins: frozenset[Origin]

    def then(self, change: Callable[["Tensor"], "Tensor"], shape: Sequence[int] | None = None) -> LazyTensor:
        return derived(super().then(change, shape), self)


def tracked(stored: Mapping[str, LazyTensor]) -> Tensors:
    """Returns the weights among these tensors, each as its own origin."""
    return {
        name: TrackedTensor(tensor.shape, tensor.read, frozenset([Origin(name, tensor)]))
        for name, tensor in stored.items()
        if not _CONSTANTS.search(name)
    }


def derived(tensor: LazyTensor, *sources: LazyTensor) -> LazyTensor:
    """Returns the tensor, marked as carrying on what the sources hold."""
    return TrackedTensor(tensor.shape, tensor.read, frozenset(_origins([tensor, *sources])))


def without_first_rows(tensor: LazyTensor, count: int) -> LazyTensor:
    """Returns the other rows. Those that are cut off count as left out, unless they are zeros."""
    rest, first = tensor.rows(count, tensor.shape[0]), tensor.rows(0, count)
    lost = [Origin(f"the first {count} rows of {one.name}", first, True) for one in _origins([tensor])]
    return TrackedTensor(rest.shape, rest.read, frozenset([*_origins([rest]), *lost]))


def made_from(tensors: Tensors, sources: Iterable[LazyTensor]) -> Tensors:
    """Returns those of the tensors that carry on any of the sources."""
    origins = set(_origins(sources))
    return {name: tensor for name, tensor in tensors.items() if not origins.isdisjoint(_origins([tensor]))}


def left_out(stored: Iterable[LazyTensor], kept: Mapping[str, LazyTensor]) -> list[str]:
    """Names the `tracked` tensors that none of those kept is made from.

    An exact copy of a kept tensor, such as a tied head or a pipeline stage's embeddings, is not among them.
    """
    used = set(_origins(kept.values()))
    shared = _origins(tensor for name, tensor in kept.items() if _STORED_TWICE.search(name))
    lost = [
        origin
        for origin in _origins(stored)
        if origin not in used and not any(are_equal(origin.tensor, other.tensor) for other in shared)
    ]
    lost += [origin for origin in used if origin.is_cut_off and origin.tensor.read().any()]
    return sorted({re.sub(r"(?<=\.experts\.)\d+", "*", origin.name) for origin in lost})


def warn_if_left_out(stored: Tensors, written: Tensors, target: str) -> None:
    """Warns of the `tracked` tensors in `stored` that a format's writer has not written."""
    if names := left_out(stored.values(), written):
        logger.warning(f"{target} has no place for these weights, so they are left out: {', '.join(names)}.")


def are_equal(one: LazyTensor, other: LazyTensor) -> bool:
    """Returns whether two tensors have the same values. It reads both, unless they are one or differ in shape."""
    return one is other or (one.shape == other.shape and one.read().equal(other.read()))


def _origins(tensors: Iterable[LazyTensor]) -> list[Origin]:
    return [origin for tensor in tensors if isinstance(tensor, TrackedTensor) for origin in tensor.origins]
