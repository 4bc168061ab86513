"""Tensors in PyTorch's distributed checkpoint format: written in parts on one layout, and read on any other."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from megalith.parallel.errors import CheckpointError
from megalith.parallel.world import Axis

_METADATA_PARTS = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch": ("Size",),
    "torch.serialization": ("_get_layout",),
}


class Shard(NamedTuple):
    """A box within a larger tensor."""

    tensor: Tensor
    offsets: tuple[int, ...]
    whole_shape: tuple[int, ...]


def save_shards(shards: Mapping[str, Shard], folder: Path, ranks: Axis) -> None:
    """All of `ranks` must call this. A box that several of them hold is written once."""
    # Copying ahead uses the thread's current GPU, which in a background thread is GPU 0 on every rank.
    writer = dcp.FileSystemWriter(folder, overwrite=False, per_thread_copy_ahead=0)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            dcp.save(
                {},
                storage_writer=writer,
                planner=_Saver(shards),
                process_group=ranks.group,
                no_dist=ranks.size == 1,
            )
    except dcp.CheckpointException as error:  # Not an Exception.
        cause = next(iter(error.failures.values()))[0]
        raise CheckpointError(f"cannot write to {folder} ({_reason(cause.__context__ or cause)})") from error


def load_shards(shards: Mapping[str, Shard], folder: Path) -> None:
    """Fills the boxes in place. Each rank reads what it needs, with no communication."""
    SavedTensors(folder).fill(shards)


class SavedTensors(Mapping[str, Tensor]):
    """A checkpoint's whole tensors whose names start with `prefix`, without it. Each is read when asked for."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self._folder, self._prefix = folder, prefix
        try:
            with (folder / ".metadata").open("rb") as stream:
                self._metadata = _MetadataUnpickler(stream).load()
            entries = self._metadata.state_dict_metadata
            self._entries = {
                key.removeprefix(prefix): entries[key] for key in entries if key.startswith(prefix)
            }
        except Exception as error:
            raise self._unreadable(error) from error

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Tensor:
        whole = torch.empty(self.shape(name), dtype=self._entries[name].properties.dtype)
        self.fill({name: Shard(whole, (0,) * whole.dim(), whole.shape)})
        return whole

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._entries[name].size)

    def fill(self, shards: Mapping[str, Shard]) -> None:
        items = []
        for name, shard in shards.items():
            if name not in self or self.shape(name) != tuple(shard.whole_shape):
                raise CheckpointError(f"{self._folder} has no {name} of shape {list(shard.whole_shape)}")
            items += create_read_items_for_chunk_list(
                self._prefix + name, self._entries[name], [_chunk(shard)]
            )
        reader = dcp.FileSystemReader(self._folder)
        try:
            reader.set_up_storage_reader(self._metadata, True)
            targets = {self._prefix + name: shard.tensor for name, shard in shards.items()}
            reader.read_data(planner.LoadPlan(items), _Loader(targets)).wait()
        except Exception as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: Exception) -> CheckpointError:
        return CheckpointError(f"the checkpoint {self._folder} cannot be read ({_reason(error)})")


class _MetadataUnpickler(pickle.Unpickler):
    """Builds only the records that describe tensors."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path  # Where the checkpoint was written; the class moves between versions of Python.
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no checkpoint of ours holds")
        return super().find_class(module, name)


class _Saver(dcp.DefaultSavePlanner):
    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = shards

    def create_local_plan(self) -> planner.SavePlan:
        self.plan = planner.SavePlan(
            [_write_item(*item) for item in self._shards.items() if item[1].tensor.numel()]
        )
        return self.plan

    def resolve_data(self, write_item: planner.WriteItem) -> Tensor:
        return self._shards[write_item.index.fqn].tensor


class _Loader(dcp.DefaultLoadPlanner):
    def __init__(self, targets: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._targets = targets

    def lookup_tensor(self, index: metadata.MetadataIndex) -> Tensor:
        return self._targets[index.fqn]


def _chunk(shard: Shard) -> metadata.ChunkStorageMetadata:
    return metadata.ChunkStorageMetadata(torch.Size(shard.offsets), shard.tensor.shape)


def _write_item(name: str, shard: Shard) -> planner.WriteItem:
    properties = metadata.TensorProperties(shard.tensor.dtype)
    data = planner.TensorWriteData(_chunk(shard), properties, torch.Size(shard.whole_shape))
    return planner.WriteItem(
        metadata.MetadataIndex(name, shard.offsets), planner.WriteItemType.SHARD, tensor_data=data
    )


def _reason(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
