"""What the converters of foreign weights share."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Rules = Sequence[tuple[str, str | None]]
"""Regular expressions with their replacements, applied in turn. A match with None drops the tensor."""


def rename(weights: Mapping[str, T], rules: Rules) -> dict[str, T]:
    """A name that no rule matches stays as it is, so that loading reports it."""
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


def interleave(parts: Sequence[Tensor], groups: int) -> Tensor:
    """Fuses projections along their rows: the first group of each part, then the second, and so on."""
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)
