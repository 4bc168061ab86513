"""Reads and writes the format of `torch.save`, one tensor at a time."""

import io
import pickle
import struct
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from ..errors import ModelError
from ..tensors.lazy import LazyTensor, Shape, Tensors
from .byte_ranges import ByteRange, damaged
from .safetensors_files import raw_bytes
from .unpickling import Inert, InertUnpickler

if TYPE_CHECKING:
    from torch import Tensor


class _Dtype(NamedTuple):
    """A dtype's name, and the bytes of one element."""

    name: str
    width: int


class _Storage(NamedTuple):
    """A reference to a storage in the archive, by its key, with the dtype of its elements."""

    key: str
    dtype: _Dtype


_STORAGES = {
    "DoubleStorage": _Dtype("float64", 8),
    "FloatStorage": _Dtype("float32", 4),
    "HalfStorage": _Dtype("float16", 2),
    "BFloat16Storage": _Dtype("bfloat16", 2),
    "LongStorage": _Dtype("int64", 8),
    "IntStorage": _Dtype("int32", 4),
    "ShortStorage": _Dtype("int16", 2),
    "CharStorage": _Dtype("int8", 1),
    "ByteStorage": _Dtype("uint8", 1),
    "BoolStorage": _Dtype("bool", 1),
}
_OLD_MAGIC = 0x1950A86A20F9469CFC6C


def read_torch_file(region: ByteRange) -> Any:
    """Returns the saved object, with a `LazyTensor` for each tensor and an `Inert` for any other object."""
    try:
        with region.open() as stream:
            opening = stream.peek(32)
            if opening.startswith(b"version https://git-lfs"):
                raise ModelError(
                    f"{region.name} is a Git LFS pointer; run `git lfs pull` to get the file itself"
                )
            return (
                _read_zip(region, stream) if opening.startswith(b"PK") else _read_old_format(region, stream)
            )
    except (ModelError, PermissionError):
        raise
    except Exception as error:  # A broken pickle can raise anything.
        raise damaged(region.name, f"as a PyTorch file: {error}") from None


def read_raw(region: ByteRange, dtype: str) -> "Tensor":
    """Reads the bytes as a vector of that dtype."""
    import torch

    raw = torch.empty(region.size, dtype=torch.uint8, device="cpu")
    region.read_into(raw.numpy())
    return raw.view(getattr(torch, dtype))


def tensors_in(tree: Any, prefix: str = "") -> Tensors:
    """Returns the tensors in nested dicts, under dotted names."""
    if isinstance(tree, LazyTensor):
        return {prefix.removesuffix("."): tree}
    entries = tree.entries if isinstance(tree, Inert) else tree if isinstance(tree, dict) else {}
    return {
        name: found for key in entries for name, found in tensors_in(entries[key], f"{prefix}{key}.").items()
    }


def write_torch_file(weights: Mapping[str, "Tensor"], stream: IO[bytes]) -> None:
    """Writes a state dict that `torch.load` reads. `torch.save` would need all the tensors at once."""
    records = OrderedDict()
    with zipfile.ZipFile(stream, "w") as archive:
        for key, name in enumerate(weights):
            tensor = weights[name].contiguous()
            archive.writestr(f"archive/data/{key}", raw_bytes(tensor))
            records[name] = _Record(str(key), tensor)
        with archive.open("archive/data.pkl", "w") as file:
            _RecordPickler(file, protocol=2).dump(records)
        archive.writestr("archive/version", "3\n")


def _read_zip(region: ByteRange, stream: IO[bytes]) -> Any:
    """Reads the zip format of PyTorch 1.6 and later."""
    storages = {}
    with zipfile.ZipFile(stream) as archive:
        records = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "data.pkl" not in records or any(entry.compress_type for entry in records.values()):
            raise ModelError(
                f"{region.name} is a zip archive, but not one that PyTorch saved; unzip it first"
            )
        for name, entry in records.items():
            # A record's data follows its 30-byte header, its name and its extra field.
            lengths = struct.unpack("<HH", region.part(entry.header_offset + 26, 4).read())
            start = entry.header_offset + 30 + sum(lengths)
            storages[name.removeprefix("data/")] = region.part(start, entry.file_size)
        with archive.open(records["data.pkl"]) as file:
            unpickler = _TensorUnpickler(file, storages)
            content = unpickler.load()
    if lost := unpickler.dtypes.keys() - storages.keys():
        raise ValueError(f"it lacks {len(lost)} of its tensors")
    return content


def _read_old_format(region: ByteRange, stream: io.BufferedReader) -> Any:
    """Reads the format before PyTorch 1.6: three pickles of preamble, the object, storage keys, and their data."""
    if not stream.peek(1).startswith(pickle.PROTO) or InertUnpickler(stream).load() != _OLD_MAGIC:
        raise ValueError("it does not begin like one")
    for _ in range(2):
        InertUnpickler(stream).load()
    storages: dict[str, ByteRange] = {}
    unpickler = _TensorUnpickler(stream, storages)
    content = unpickler.load()
    keys = InertUnpickler(stream).load()
    position = stream.tell()
    for key in keys:
        size = int.from_bytes(region.part(position, 8).read(), "little") * unpickler.dtypes[key].width
        storages[key] = region.part(position + 8, size)
        position += 8 + size
    return content


class _TensorUnpickler(InertUnpickler):
    """Unpickles tensors as `LazyTensor`s that point into the file."""

    def __init__(self, stream: IO[bytes], storages: Mapping[str, ByteRange]) -> None:
        known = {
            **{f"torch.{name}": dtype for name, dtype in _STORAGES.items()},
            "torch._utils._rebuild_tensor_v2": lambda *args: _lazy_tensor(storages, *args[:4]),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, args, state: rebuild(*args),
        }
        super().__init__(stream, known)
        self.dtypes: dict[str, _Dtype] = {}

    def persistent_load(self, reference: Any) -> _Storage:
        """Returns a reference to a storage without reading it, and records its dtype."""
        _, dtype, key, *_ = reference
        self.dtypes[key] = dtype if isinstance(dtype, _Dtype) else _STORAGES["ByteStorage"]
        return _Storage(key, self.dtypes[key])


def _lazy_tensor(
    storages: Mapping[str, ByteRange], storage: _Storage, offset: int, shape: Shape, strides: Shape
) -> LazyTensor:
    """Returns a strided view of a storage, which reads only the bytes that it covers."""
    extent = (
        0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    )
    name, width = storage.dtype

    def read() -> "Tensor":
        region = storages[storage.key].part(offset * width, extent * width)
        return read_raw(region, name).as_strided(shape, strides)

    return LazyTensor(tuple(shape), read)


class _Record:
    """Pickles as the tensor would, without holding on to it."""

    def __init__(self, key: str, tensor: "Tensor") -> None:
        import torch

        from ..ops.torch_internals import tensor_rebuilder

        kind = next(name for name, dtype in _STORAGES.items() if f"torch.{dtype.name}" == str(tensor.dtype))
        storage = _Reference(("storage", getattr(torch, kind), key, "cpu", tensor.numel()))
        hooks: OrderedDict[int, Any] = OrderedDict()
        arguments = (storage, 0, tuple(tensor.shape), tensor.stride(), False, hooks)
        self._recipe = tensor_rebuilder(), arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._recipe


class _Reference(tuple[Any, ...]):
    """Points at a storage in the zip archive."""


class _RecordPickler(pickle.Pickler):
    """Pickles a `_Reference` as a persistent id, which is how `torch.save` refers to a storage."""

    def persistent_id(self, value: Any) -> tuple[Any, ...] | None:
        return tuple(value) if isinstance(value, _Reference) else None
