"""Moves a batch or a result between devices, whichever containers a user's code has put its tensors in."""

import copy
from collections.abc import MutableMapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from megalith.train.torch_internals import map_leaves

HOST = torch.device("cpu")


def move_to(device: torch.device, nest: Any) -> Any:
    """Returns `nest` with its tensors on the device. A copy to the host is complete when this returns.

    It looks into mappings, lists, tuples, dataclasses and namespaces. An object with a `to` method moves itself, as a
    PackedSequence must, since its batch sizes stay on the host.
    """

    def move(leaf: Any) -> Any:
        """Moves a tensor, or the tensors in a container that pytree does not open. Other values pass unchanged."""
        if isinstance(leaf, Tensor):
            return leaf.to(device, non_blocking=device != HOST)
        if _moves_itself(leaf):
            return leaf.to(device)
        if isinstance(leaf, SimpleNamespace):
            return SimpleNamespace(**move_to(device, vars(leaf)))
        if isinstance(leaf, MutableMapping):
            mapping = copy.copy(leaf)
            mapping.update(move_to(device, dict(leaf)))
            return mapping
        if is_dataclass(leaf) and not isinstance(leaf, type):
            record = copy.copy(leaf)
            for field in fields(leaf):  # It may be frozen.
                object.__setattr__(record, field.name, move_to(device, getattr(leaf, field.name)))
            return record
        return leaf

    return map_leaves(move, nest, is_leaf=_moves_itself)


def _moves_itself(value: Any) -> bool:
    return callable(getattr(type(value), "to", None))
