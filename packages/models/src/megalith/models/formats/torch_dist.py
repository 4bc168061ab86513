"""Megatron-Core's `torch_dist` checkpoints: whole tensors, cut into chunks that lie in the ranks' files."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import ModelError
from ..lazy import LazyTensor, Shape, Tensors
from .spans import Span, damaged
from .torch_files import read_torch_file
from .unpickling import InertUnpickler

if TYPE_CHECKING:
    from torch import Tensor

INDEX = ".metadata"
_NO_WEIGHT = re.compile(r"^(optimizer|opt_param_scheduler|chained_\d+|rng_state)\b|_extra_state")
# Unless its layers differ, a model's tensors are stacked, with the layer as their first axis.
_STACKED = re.compile(r"\.layers\.(?!\d)")


class _Chunk(NamedTuple):
    corner: Shape
    shape: Shape
    span: Span


def read_torch_dist(name: str, members: Mapping[str, Span]) -> dict[str, Any]:
    """The checkpoint as one rank would have saved it, were there only one."""
    if INDEX not in members:
        raise ModelError(
            f"{name} has no {INDEX}. Either its saving was cut short, or it is a zarr checkpoint, "
            "which Megatron-Core must first save again as torch_dist"
        )
    try:
        with members[INDEX].open() as stream:
            index = InertUnpickler(stream).load().state
        places = _places(name, index["storage_data"], members)
        tensors: Tensors = {}
        for key, entry in index["state_dict_metadata"].items():
            if entry.state and "chunks" in entry.state and not _NO_WEIGHT.search(key):
                tensors |= _tensors(key, entry.state, places)
    except (ModelError, PermissionError):
        raise
    except Exception as error:  # A broken pickle can raise anything.
        raise damaged(members[INDEX].name, error) from None
    return {**_common_state(members, places), "model": tensors}


def _places(
    name: str, stored: Mapping[Any, Any], members: Mapping[str, Span]
) -> dict[tuple[str, Shape], Span]:
    """Where each chunk is, by its tensor's name and its corner."""
    if missing := sorted({place.state["relative_path"] for place in stored.values()} - members.keys()):
        raise ModelError(f"{name} lacks the shards {', '.join(missing)}; copy the checkpoint again")
    return {
        (key.state["fqn"], key.state.get("offset") or ()): members[place.state["relative_path"]].part(
            place.state["offset"], place.state["length"]
        )
        for key, place in stored.items()
    }


def _common_state(members: Mapping[str, Span], places: Mapping[tuple[str, Shape], Span]) -> dict[str, Any]:
    """The arguments and counters: a file of their own or, in later versions, a list of one among the chunks."""
    among_chunks = (span for (key, _), span in places.items() if key.startswith("common_state"))
    span = members.get("common.pt") or next(among_chunks, None)
    match span and read_torch_file(span):
        case dict(state) | [dict(state)]:
            return state
    return {}


def _tensors(key: str, entry: Mapping[str, Any], places: Mapping[tuple[str, Shape], Span]) -> Tensors:
    shape = entry["size"]
    chunks = [
        _Chunk(chunk.state["offsets"], chunk.state["sizes"], places[key, chunk.state["offsets"]])
        for chunk in entry["chunks"]
    ]
    if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
        raise ValueError(f"the chunks of {key} do not add up to the whole tensor")
    if not _STACKED.search(key):
        return {key: LazyTensor(shape, partial(_assemble, shape, chunks))}
    layers = defaultdict(list)
    for corner, sizes, span in chunks:
        layers[_STACKED.sub(f".layers.{corner[0]}.", key)].append(_Chunk(corner[1:], sizes[1:], span))
    return {
        name: LazyTensor(shape[1:], partial(_assemble, shape[1:], parts)) for name, parts in layers.items()
    }


def _assemble(shape: Shape, chunks: list[_Chunk]) -> "Tensor":
    whole = None
    for corner, sizes, span in chunks:
        part = read_torch_file(span).read().reshape(sizes)
        whole = part.new_empty(shape) if whole is None else whole
        whole[tuple(slice(start, start + size) for start, size in zip(corner, sizes, strict=True))] = part
    assert whole is not None
    return whole
