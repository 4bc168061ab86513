"""Outputs that a user names. One may replace an earlier output, and nothing that took work to make."""

import fnmatch
import os
import tarfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from megalith.train.errors import TrainError
from megalith.train.storage.atomic import replacing

IsEarlier = Callable[[bytes], bool]
"""Whether a file that starts so is an earlier output of the same kind."""

_HEAD_BYTES = 1 << 20
_MODEL_AND_DATA_FILES = (
    "*.safetensors",
    "*.bin",
    "*.pt",
    "*.ckpt",
    "*.nemo",
    "*.distcp",
    "*.idx",
    "*.hdf5",
    "*.h5",
    "*.yaml",
    "*.yml",
    "*.model",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "tokenizer.json",
    "metrics.jsonl",
)
# A folder with one of these is a run's, a model's or a tokenizer's.
_MARKS = (
    "metrics.jsonl",
    "checkpoint.json",
    "megalith_tokenizer.json",
    "tokenizer_config.json",
    "model_config.yaml",
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "adapter_config.json",
    "latest_checkpointed_iteration.txt",
)


def check_output(
    path: Path, inputs: Iterable[str | Path | None], is_earlier: IsEarlier, setting: str
) -> None:
    """Raises unless writing there loses nothing. `setting` is what the user calls this output."""
    refuse_inputs(path, inputs, setting)
    if not path.is_file() or not path.stat().st_size:
        return
    places = {Path(os.path.abspath(path)), path.resolve()}  # noqa: PTH100  A link and its target both count.
    if any(fnmatch.fnmatch(place.name, pattern) for place in places for pattern in _MODEL_AND_DATA_FILES):
        what = "is the file of a model, a dataset or a run"
    elif owners := [folder for place in places for folder in place.parents if _is_marked(folder)]:
        what = f"belongs to the run or model in {owners[0]}"
    else:
        return
    with path.open("rb") as file:
        if not is_earlier(file.read(_HEAD_BYTES)):
            raise TrainError(f"{setting} is {path}, which {what}; choose another name, or remove the file.")


def _is_marked(folder: Path) -> bool:
    return any(os.path.lexists(folder / mark) for mark in _MARKS)


def refuse_inputs(path: Path, inputs: Iterable[str | Path | None], setting: str) -> None:
    for source in filter(None, inputs):
        with suppress(OSError):
            if path.is_file() and path.samefile(Path(source).expanduser()):
                raise TrainError(f"{setting} is {path}, which is also an input; choose another name.")


def is_foreign_archive(path: Path) -> bool:
    """Whether this is a .nemo file that Megalith did not write. The members of ours carry no time."""
    with suppress(OSError, EOFError, tarfile.TarError), tarfile.open(path) as archive:
        return bool((first := archive.next()) and first.mtime)
    return False


@contextmanager
def open_output(name: str, inputs: Iterable[str | Path | None], is_earlier: IsEarlier) -> Iterator[IO[bytes]]:
    """The file of a command's --output, which appears only when it is complete."""
    path = Path(name).expanduser()
    check_output(path, inputs, is_earlier, "--output")
    # A pipe or a device, such as /dev/null, is written to and not replaced. A folder fails here, before the work.
    if path.exists() and (not path.is_file() or path.parent == Path("/dev")):
        with path.open("ab") as file:
            yield file
        return
    with replacing(path.resolve() if path.is_symlink() else path) as draft, draft.open("wb") as file:
        yield file
