"""Reads and writes safetensors files, one tensor at a time."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from ..errors import ModelError
from ..tensors.lazy import LazyTensor, Shape

if TYPE_CHECKING:
    from torch import Tensor

_DTYPES = {"torch.float64": "F64", "torch.float32": "F32", "torch.float16": "F16", "torch.bfloat16": "BF16"}
_BUFFER_DTYPES = {"torch.int64": "I64", "torch.int32": "I32", "torch.int16": "I16", "torch.int8": "I8"}
_BUFFER_DTYPES |= {"torch.uint8": "U8", "torch.bool": "BOOL", "torch.complex64": "C64"}
_ROOM_PER_ENTRY = 160


def read_safetensors(path: Path) -> dict[str, LazyTensor]:
    """Returns the file's tensors, each of which is read when it is asked for."""
    with _open(path, "numpy") as file:
        names = file.keys()
        return {
            name: LazyTensor(tuple(file.get_slice(name).get_shape()), partial(_read, path, name))
            for name in names
        }


def write_safetensors(
    weights: Mapping[str, "Tensor"], path: Path, *, has_buffers: bool = False
) -> dict[str, Shape]:
    """Writes the weights and returns their shapes. It asks for each tensor once, in the mapping's order.

    The library's own writer needs all the tensors at once. Here the header is filled in last.
    """
    room = sum(len(json.dumps(name)) + _ROOM_PER_ENTRY for name in [*weights, "__metadata__"]) // 8 * 8
    dtypes = _DTYPES | _BUFFER_DTYPES if has_buffers else _DTYPES
    entries: dict[str, dict[str, Any]] = {}
    with path.open("wb") as file:
        file.seek(8 + room)
        end = 0
        for name in weights:
            tensor = weights[name]
            if str(tensor.dtype) not in dtypes:
                raise ModelError(f"{name} is {tensor.dtype}; only unquantized weights can be saved")
            start, end = end, end + file.write(raw_bytes(tensor))
            dtype = dtypes[str(tensor.dtype)]
            entries[name] = {"dtype": dtype, "shape": tuple(tensor.shape), "data_offsets": [start, end]}
        header = json.dumps({"__metadata__": {"format": "pt"}, **entries}).encode()
        file.seek(0)
        file.write(room.to_bytes(8, "little") + header.ljust(room))
    return {name: entry["shape"] for name, entry in entries.items()}


def raw_bytes(tensor: "Tensor") -> memoryview:
    """Returns the tensor's values as bytes, in row-major order."""
    import torch

    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data


def _read(path: Path, name: str) -> "Tensor":
    # The file is mapped anew each time, so that its pages leave memory together with the tensor.
    with _open(path, "pt") as file:
        return file.get_tensor(name)


@contextmanager
def _open(path: Path, framework: str) -> Iterator[Any]:
    """Opens a safetensors file, and turns a failure into a message that names the cause."""
    try:
        with safe_open(path, framework) as file:
            yield file
    except (SafetensorError, OSError) as error:
        if path.is_file() and path.stat().st_size < 1024 and b"git-lfs" in path.read_bytes():
            raise ModelError(
                f"{path} is a Git LFS pointer; run `git lfs pull` to get the file itself"
            ) from None
        raise ModelError(f"{path} is not a whole safetensors file ({error}); copy it again") from None
