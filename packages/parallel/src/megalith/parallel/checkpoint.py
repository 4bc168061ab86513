"""Writes and reads torch's distributed checkpoints, which are saved in parts on one layout and load on any other."""

import os
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint.default_planner import create_default_global_save_plan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.distributed.checkpoint.storage import WriteResult

from megalith.parallel.communication.peers import Peers
from megalith.parallel.errors import CheckpointError

FROZEN_PART = "frozen"
"""A checkpoint may hold a second one in a folder of this name. The two are read as one."""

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
    """Holds a box of a larger tensor, and where in that it lies."""

    tensor: Tensor
    offsets: tuple[int, ...]
    whole_shape: tuple[int, ...]
    saved_dtype: torch.dtype | None = None
    """The dtype in which it is saved, if that is not the tensor's."""


def deal_out(shards: Mapping[str, Shard], ranks: Peers) -> list[str]:
    """Returns the names of the shards that this rank should save, so that each is saved once and the work is even.

    All of `ranks` must call this.
    """
    boxes = {
        (name, shard.offsets): shard.tensor.nbytes for name, shard in shards.items() if shard.tensor.numel()
    }
    return ranks.decide(boxes, _deal_boxes)


def _deal_boxes(held: list[dict[tuple[str, tuple[int, ...]], int]]) -> list[list[str]]:
    """Gives each box to the least loaded rank that holds it. `held` has each rank's boxes and their bytes."""
    holders = defaultdict(list)
    for rank, boxes in enumerate(held):
        for box in boxes:
            holders[box].append(rank)
    names: list[list[str]] = [[] for _ in held]
    loads = [0] * len(held)
    for box, ranks in sorted(holders.items(), key=lambda item: (len(item[1]), -held[item[1][0]][item[0]])):
        rank = min(ranks, key=loads.__getitem__)
        names[rank].append(box[0])
        loads[rank] += held[rank][box]
    return names


def save_shards(shards: Mapping[str, Shard], folder: Path, ranks: Peers) -> None:
    """Writes the shards into a folder that all of `ranks` share. All must call this.

    A box that several ranks hold is written once. The folder becomes a checkpoint only if rank 0 finds every rank's
    part in it. Otherwise all raise.
    """
    # Copying ahead uses the thread's current GPU, which in a background thread is GPU 0 on every rank.
    writer = dcp.FileSystemWriter(folder, overwrite=False, per_thread_copy_ahead=0)
    plan = planner.SavePlan([_write_item(name, shards[name]) for name in deal_out(shards, ranks)])
    try:
        ranks.from_first(partial(writer.prepare_local_plan, planner.SavePlan([])))
        try:
            # A plan's place in the list names its file.
            named = writer.prepare_global_plan([plan] * (ranks.rank + 1))[-1]
            written: list[WriteResult] | str = writer.write_data(named, _Saver(shards)).wait()
        except Exception as error:
            written = f"rank {ranks.rank}: {_reason(_first_cause(error))}"
        ranks.decide((plan, written), partial(_finish, writer, folder))
    except (OSError, RuntimeError) as error:
        if getattr(error, "is_user_error", False):
            raise
        raise CheckpointError(f"cannot write to {folder} ({_reason(error)})") from error


def _finish(
    writer: dcp.FileSystemWriter, folder: Path, parts: list[tuple[planner.SavePlan, list[WriteResult] | str]]
) -> list[None]:
    """Checks on rank 0 that every rank's files are complete, and then writes the checkpoint's metadata."""
    present, results = {path.name: path for path in folder.iterdir()}, []
    for rank, (_, written) in enumerate(parts):
        if isinstance(written, str):
            raise OSError(written)
        ends = {
            item.storage_data.relative_path: item.storage_data.offset + item.storage_data.length
            for item in written
        }
        if any(name not in present or _size(present[name]) < end for name, end in ends.items()):
            raise OSError(f"what rank {rank} wrote is not all there")
        results.append(written)
    writer.finish(create_default_global_save_plan([plan for plan, _ in parts])[1], results)
    return [None] * len(parts)


def _size(path: Path) -> int:
    """Returns a file's size. It opens the file, which makes NFS ask its server and not answer from a cache."""
    with path.open("rb") as file:
        return file.seek(0, os.SEEK_END)


def load_shards(shards: Mapping[str, Shard], folder: Path) -> None:
    """Fills the shards in place. Each rank reads what it needs, with no communication."""
    SavedTensors(folder).fill(shards)


class SavedTensors(Mapping[str, Tensor]):
    """Maps the names that start with `prefix`, without it, to a checkpoint's whole tensors, read on demand."""

    def __init__(self, folder: Path, prefix: str = "") -> None:
        self._folder, self._prefix = folder, prefix
        self._parts: dict[Path, metadata.Metadata] = {}
        try:
            for part in (folder, *filter(Path.is_dir, [folder / FROZEN_PART])):
                with (part / ".metadata").open("rb") as stream:
                    self._parts[part] = _MetadataUnpickler(stream).load()
            self._entries: dict[str, Any] = {
                key.removeprefix(prefix): entry
                for part in self._parts.values()
                for key, entry in part.state_dict_metadata.items()
                if key.startswith(prefix)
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
        """Returns a tensor's shape without reading it."""
        return tuple(self._entries[name].size)

    def fill(self, shards: Mapping[str, Shard]) -> None:
        """Reads each shard's box into its tensor. Raises if a name is missing or has another shape."""
        items = []
        for name, shard in shards.items():
            if name not in self or self.shape(name) != tuple(shard.whole_shape):
                raise CheckpointError(f"{self._folder} has no {name} of shape {list(shard.whole_shape)}")
            items += create_read_items_for_chunk_list(
                self._prefix + name, self._entries[name], [_chunk(shard)]
            )
        targets = {self._prefix + name: shard.tensor for name, shard in shards.items()}
        try:
            for folder, part in self._parts.items():
                reader = dcp.FileSystemReader(folder)
                reader.set_up_storage_reader(part, True)
                own = [item for item in items if item.storage_index.fqn in part.state_dict_metadata]
                reader.read_data(planner.LoadPlan(own), _Loader(targets)).wait()
        except Exception as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: Exception) -> CheckpointError:
        return CheckpointError(f"the checkpoint {self._folder} cannot be read ({_reason(error)})")


class _MetadataUnpickler(pickle.Unpickler):
    """Unpickles only the records that describe tensors, so that a checkpoint cannot run code."""

    def find_class(self, module: str, name: str) -> Any:
        """Returns only the classes that a checkpoint's metadata is made of, and refuses any other."""
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path  # Where the checkpoint was written; the class moves between versions of Python.
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not is_dtype and name not in _METADATA_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no checkpoint of ours holds")
        return super().find_class(module, name)


class _Saver(dcp.DefaultSavePlanner):
    """Hands torch's writer the tensor of each shard."""

    def __init__(self, shards: Mapping[str, Shard]) -> None:
        super().__init__(flatten_state_dict=False)
        self._shards = shards

    def resolve_data(self, write_item: planner.WriteItem) -> Tensor:
        shard = self._shards[write_item.index.fqn]
        return shard.tensor.cpu().to(shard.saved_dtype) if shard.saved_dtype else shard.tensor


class _Loader(dcp.DefaultLoadPlanner):
    """Tells torch's reader which tensor to fill for each name."""

    def __init__(self, targets: Mapping[str, Tensor]) -> None:
        super().__init__()
        self._targets = targets

    def lookup_tensor(self, index: metadata.MetadataIndex) -> Tensor:
        return self._targets[index.fqn]


def _chunk(shard: Shard) -> metadata.ChunkStorageMetadata:
    return metadata.ChunkStorageMetadata(torch.Size(shard.offsets), shard.tensor.shape)


def _write_item(name: str, shard: Shard) -> planner.WriteItem:
    """Describes a shard to torch's checkpoint planner."""
    properties = metadata.TensorProperties(shard.saved_dtype or shard.tensor.dtype)
    data = planner.TensorWriteData(_chunk(shard), properties, torch.Size(shard.whole_shape))
    return planner.WriteItem(
        metadata.MetadataIndex(name, shard.offsets), planner.WriteItemType.SHARD, tensor_data=data
    )


def _first_cause(error: BaseException) -> BaseException:
    """Returns the system's own error, which torch's writer hides by failing again as it closes."""
    return error if isinstance(error, OSError) or not error.__context__ else _first_cause(error.__context__)


def _reason(error: BaseException) -> str:
    return str(error).partition("\n")[0] or type(error).__name__
