"""Renames weights, and joins or splits the attention projections, in both directions."""

import re
from collections.abc import Sequence

from ...config import ModelConfig
from ...tensors.lazy import LazyTensor, Tensors
from ...tensors.renaming import concatenate, transpose_rows

Names = Sequence[tuple[str, str]]
"""Our path and theirs, with * for a number. The longest path that starts a name applies; of equals, the first."""

# A module, its fused projection, and the one-letter projections that `Names` has in its place.
_FUSED = [(".attention.", "qkv.", "qkv"), (".cross_attention.", "key_value.", "kv")]


def within(ours: str, theirs: str, *parts: tuple[str, str]) -> Names:
    """Returns the pair of paths of a module, and the pairs of its parts with those paths in front."""
    return [(ours, theirs), *((f"{ours}.{our}", f"{theirs}.{their}") for our, their in parts)]


def translate(name: str, names: Names) -> str:
    """Returns a weight's name on the other side. A name that no pair matches stays, so that loading reports it."""
    for source, target in sorted(names, key=lambda row: -row[0].count(".")):
        if match := re.match(re.escape(source).replace(r"\*", r"(\d+)") + r"(?=\.|$)", name):
            return target.replace("*", "{}").format(*match.groups()) + name[match.end() :]
    return name


def transpose_blocks(tensors: Tensors) -> Tensors:
    """Returns the tensors with every matrix inside a block transposed, as GPT-2's Conv1D needs."""
    matrices = [name for name in tensors if ".blocks." in name and len(tensors[name].shape) == 2]
    return tensors | {name: tensors[name].transposed() for name in matrices}


def regroup_qkv(tensors: Tensors, first: int, second: int) -> Tensors:
    """Returns the tensors with the rows of each `qkv` reordered from [first, second] to [second, first]."""
    fused = [name for name in tensors if ".qkv." in name]
    return tensors | {name: transpose_rows(tensors[name], 1, first, second) for name in fused}


def fuse(tensors: Tensors, groups: int) -> None:
    """Joins separate Q, K and V projections in place, by key-value group.

    Any that do not fit together stay, so that loading reports them.
    """
    for module, fused, letters in _FUSED:
        first = f"{module}{letters[0]}."
        for name in [name for name in tensors if first in name]:
            names = [name.replace(first, f"{module}{letter}.") for letter in letters]
            shapes = [tensors[part].shape if part in tensors else () for part in names]
            if all(shape and shape[0] % groups == 0 and shape[1:] == shapes[0][1:] for shape in shapes):
                parts = [tensors.pop(part) for part in names]
                tensors[name.replace(first, module + fused)] = concatenate(parts, groups=groups)


def split(config: ModelConfig, name: str, tensor: LazyTensor) -> list[tuple[str, LazyTensor]]:
    """Returns the separate projections in a fused one, with their names; any other tensor is returned as it is."""
    for module, fused, letters in _FUSED:
        if module + fused in name:
            return [(name.replace(fused, f"{letter}."), _part(config, tensor, letter)) for letter in letters]
    return [(name, tensor)]


def _part(config: ModelConfig, fused: LazyTensor, letter: str) -> LazyTensor:
    """Returns the rows of Q, K or V. Each key-value group has its query heads, if any, then its key and value."""
    groups, width = config.kv_heads, config.head_width
    first, count = {"q": (0, config.num_heads // groups), "k": (-2, 1), "v": (-1, 1)}[letter]
    return fused.then(
        lambda rows: rows.unflatten(0, (groups, -1, width)).narrow(1, first, count).flatten(0, 2),
        (groups * count * width, *fused.shape[1:]),
    )
