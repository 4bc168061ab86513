"""A checkpoint's tensors, in PyTorch's distributed format, keyed by names that no layout changes."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from megalith.train.errors import TrainError

WEIGHTS = "model."
"""The prefix of the weights' keys."""

_DCP = "torch.distributed.checkpoint"
_METADATA_PARTS = {
    f"{_DCP}.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    ),
    f"{_DCP}.filesystem": ("_StorageInfo",),
    "torch": ("Size", "float32", "bfloat16", "float16", "int64"),
    "torch.serialization": ("_get_layout",),
}


class _MetadataUnpickler(pickle.Unpickler):
    """Builds only the records that describe tensors. With no byte entries allowed, nothing else is unpickled."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path  # Where the checkpoint was written; the class moves between versions of Python.
        if name not in _METADATA_PARTS.get(module, ()):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}, which no checkpoint of ours holds")
        return super().find_class(module, name)


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as stream:
                self.metadata: Metadata = _MetadataUnpickler(stream).load()
            self.entries: dict[str, Any] = self.metadata.state_dict_metadata
            # DCP would hand any other kind of entry to an unrestricted torch.load.
            if not all(isinstance(entry, TensorStorageMetadata) for entry in self.entries.values()):
                raise pickle.UnpicklingError("it lists something other than tensors")
        except Exception as error:
            raise _damaged(folder, error) from error

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        return self.metadata


def save_tensors(tensors: Mapping[str, torch.Tensor], folder: Path, *, alone: bool) -> None:
    """Every rank must call this, unless the process is alone."""
    try:
        with _quiet():
            dcp.save(
                dict(tensors), storage_writer=dcp.FileSystemWriter(folder, overwrite=False), no_dist=alone
            )
    except dcp.CheckpointException as error:  # Not an Exception.
        raise TrainError(
            f"cannot write a checkpoint in {folder.parent} ({_cause(error)}); check the free space. "
            "Earlier checkpoints are intact, and the same command resumes from them."
        ) from error


def load_tensors(tensors: Mapping[str, torch.Tensor], folder: Path) -> None:
    """Fills the tensors in place. Each rank reads its own part, with no communication."""
    _load(tensors, _Reader(folder), folder)


def read_checkpoint_weights(folder: Path) -> dict[str, torch.Tensor]:
    """The whole model, on the CPU."""
    reader = _Reader(folder)
    tensors = {
        key: torch.empty(entry.size, dtype=entry.properties.dtype)
        for key, entry in reader.entries.items()
        if key.startswith(WEIGHTS)
    }
    _load(tensors, reader, folder)
    return {key.removeprefix(WEIGHTS): tensor for key, tensor in tensors.items()}


def _load(tensors: Mapping[str, torch.Tensor], reader: _Reader, folder: Path) -> None:
    try:
        with _quiet(), torch.no_grad():
            dcp.load(dict(tensors), storage_reader=reader, no_dist=True)
    except dcp.CheckpointException as error:
        raise _damaged(folder, _cause(error)) from error


def _cause(error: dcp.CheckpointException) -> BaseException:
    return next(iter(error.failures.values()))[0]


def _damaged(folder: Path, cause: BaseException) -> TrainError:
    reason = str(cause).partition("\n")[0] or type(cause).__name__
    return TrainError(
        f"the checkpoint {folder} cannot be read ({reason}); move it away to use an earlier one."
    )


@contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield
