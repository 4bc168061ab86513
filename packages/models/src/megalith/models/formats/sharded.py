"""Reads Megatron-Core's `torch_dist` and `zarr` checkpoints, which hold whole tensors cut into chunks."""

import itertools
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import ModelError
from ..tensors.lazy import LazyTensor, Shape, Tensors
from .byte_ranges import ByteRange, damaged
from .torch_files import read_raw, read_torch_file
from .unpickling import InertUnpickler

if TYPE_CHECKING:
    from torch import Tensor

INDEX = ".metadata"
COMMON = "common.pt"
_NO_WEIGHT = re.compile(r"^(optimizer|opt_param_scheduler|chained_\d+|rng_state)\b|_extra_state")
# Unless its layers differ, a model's tensors are stacked, with the layer as their first axis.
_STACKED = re.compile(r"\.layers\.(?!\d)")
_ZARR_DTYPES = {"<f4": ("float32", 4), "<f2": ("float16", 2), "bfloat16": ("bfloat16", 2)}


class _Chunk(NamedTuple):
    """Holds a part of a tensor, and the index at which it starts."""

    corner: Shape
    tensor: LazyTensor


def read_sharded(name: str, members: Mapping[str, ByteRange]) -> dict[str, Any]:
    """Returns the checkpoint as a run on a single rank would have saved it."""
    common = members.get(COMMON)
    if INDEX in members:
        tensors, among_chunks = _read_torch_dist(name, members)
        common = common or among_chunks
    elif not (tensors := _read_zarr(name, members)):
        raise ModelError(f"{name} has no {INDEX}, so its saving or copying was cut short; use another")
    match common and read_torch_file(common):
        case dict(state) | [dict(state)]:
            return {**state, "state_dict" if "state_dict" in state else "model": tensors}
    return {"model": tensors}


def _read_torch_dist(name: str, members: Mapping[str, ByteRange]) -> tuple[Tensors, ByteRange | None]:
    """Returns the weights, and the place where later versions keep what earlier ones put in common.pt."""
    with _reading_index(members[INDEX]), members[INDEX].open() as stream:
        index = InertUnpickler(stream).load().state
        places = {
            (key.state["fqn"], key.state.get("offset") or ()): place.state
            for key, place in index["storage_data"].items()
        }
        _require_files(name, (place["relative_path"] for place in places.values()), members)
        regions = {
            key: members[place["relative_path"]].part(place["offset"], place["length"])
            for key, place in places.items()
        }
        tensors: Tensors = {}
        for key, entry in index["state_dict_metadata"].items():
            if entry.state and "chunks" in entry.state and not _NO_WEIGHT.search(key):
                boxes = ((chunk.state["offsets"], chunk.state["sizes"]) for chunk in entry.state["chunks"])
                chunks = [
                    _Chunk(corner, LazyTensor(shape, partial(_read_saved, regions[key, corner], shape)))
                    for corner, shape in boxes
                ]
                tensors |= _tensors(key, entry.state["size"], chunks)
    return tensors, next(
        (region for (key, _), region in regions.items() if key.startswith("common_state")), None
    )


def _read_zarr(name: str, members: Mapping[str, ByteRange]) -> Tensors:
    """Returns the weights. Each is a folder of equal, uncompressed chunks, named by their place in the grid."""
    tensors: Tensors = {}
    for path, region in members.items():
        key = path.removesuffix("/.zarray")
        if key == path or _NO_WEIGHT.search(key):
            continue
        with _reading_index(region):
            array = json.loads(region.read())
            if array["compressor"] or array["order"] != "C" or array["dtype"] not in _ZARR_DTYPES:
                raise ModelError(
                    f"{region.name} describes a compressed or quantized tensor, which cannot be read"
                )
            (dtype, width), shape, sizes = (
                _ZARR_DTYPES[array["dtype"]],
                array["shape"],
                tuple(array["chunks"]),
            )
            grid = itertools.product(
                *(range(whole // part) for whole, part in zip(shape, sizes, strict=True))
            )
            files = {f"{key}/{'.'.join(map(str, place))}": place for place in grid}
            _require_files(name, files, members)
            chunks = []
            for file, place in files.items():
                read = partial(read_raw, members[file].part(0, math.prod(sizes) * width), dtype)
                corner = tuple(map(math.prod, zip(place, sizes, strict=True)))
                chunks.append(_Chunk(corner, LazyTensor(sizes, read)))
            tensors |= _tensors(key, tuple(shape), chunks)
    return tensors


@contextmanager
def _reading_index(region: ByteRange) -> Iterator[None]:
    """Reports any error in the block as damage to that file."""
    try:
        yield
    except (ModelError, PermissionError):
        raise
    except Exception as error:  # A broken pickle can raise anything.
        raise damaged(region.name, error) from None


def _require_files(name: str, wanted: Iterable[str], members: Mapping[str, ByteRange]) -> None:
    if missing := sorted(set(wanted) - members.keys()):
        raise ModelError(f"{name} lacks the shards {', '.join(missing)}; copy the checkpoint again")


def _read_saved(region: ByteRange, shape: Shape) -> "Tensor":
    """Reads one chunk, which is a file of `torch.save`, and checks its size."""
    chunk = read_torch_file(region)
    if not isinstance(chunk, LazyTensor) or math.prod(chunk.shape) != math.prod(shape):
        raise damaged(region.name, f"it does not hold what {INDEX} says")
    return chunk.read()


def _tensors(key: str, shape: Shape, chunks: list[_Chunk]) -> Tensors:
    """Returns the tensor that the chunks make up, or one for each layer if its first axis counts layers."""
    if sum(math.prod(chunk.tensor.shape) for chunk in chunks) != math.prod(shape):
        raise ValueError(f"the chunks of {key} do not add up to the whole tensor")
    if not _STACKED.search(key):
        return {key: LazyTensor(shape, partial(_assemble, shape, chunks))}
    layers = defaultdict(list)
    for (layer, *corner), tensor in chunks:
        chunk = _Chunk(tuple(corner), LazyTensor(tensor.shape[1:], tensor.read))
        layers[_STACKED.sub(f".layers.{layer}.", key)].append(chunk)
    return {
        name: LazyTensor(shape[1:], partial(_assemble, shape[1:], parts)) for name, parts in layers.items()
    }


def _assemble(shape: Shape, chunks: list[_Chunk]) -> "Tensor":
    """Reads the chunks into one tensor."""
    whole = None
    for corner, tensor in chunks:
        part = tensor.read().reshape(tensor.shape)
        whole = part.new_empty(shape) if whole is None else whole
        whole[tuple(slice(start, start + size) for start, size in zip(corner, part.shape, strict=True))] = (
            part
        )
    assert whole is not None
    return whole
