"""Checks and opens the output files that a user names. An output may replace an earlier output, but nothing else."""

import fnmatch
import os
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Literal

from megalith.train._common.atomic import replacing
from megalith.train.errors import TrainError

IsEarlier = Callable[[bytes], bool]
"""Takes the first bytes of a file, and returns whether it is an earlier output of the same kind."""

OutputKind = Literal["file", "log", "folder"]
"""A file is replaced as a whole, a log is appended to, and a folder gets files."""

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


def check_writable(path: Path, setting: str, kind: OutputKind = "file") -> None:
    """Raises unless an output can be written there. It tries to write, and leaves nothing behind."""
    try:
        obstacle = _obstacle(path.absolute(), kind)
    except (OSError, ValueError) as error:
        obstacle = getattr(error, "strerror", None) or str(error)
    if obstacle:
        raise TrainError(f"{setting} is {path}, where no file can be written: {obstacle}. Choose another.")


def _obstacle(path: Path, kind: OutputKind) -> str | None:
    """Returns the reason why nothing can be written at the path, or None."""
    if kind != "folder" and path.exists():
        if path.is_dir():
            return "that is a folder"
        if kind == "log" or _is_stream(path):
            return None if os.access(path, os.W_OK) else "it is read-only"
    if kind != "folder" and path.is_symlink():
        path = Path(os.path.realpath(path))
    folders = (path, *path.parents) if kind == "folder" else path.parents
    existing = next(folder for folder in folders if folder.is_symlink() or folder.exists())
    if not existing.is_dir():
        return f"{existing} is not a folder"
    # Permissions do not reveal a read-only mount, a full quota or a name that the file system refuses.
    try:
        probe = tempfile.TemporaryDirectory(".probe", ".", existing, ignore_cleanup_errors=True)
    except OSError as error:
        return f"{existing} takes no new file ({error.strerror})"
    with probe:
        for name in path.relative_to(existing).parts:
            Path(probe.name, name).mkdir(exist_ok=True)
    return None


def _is_stream(path: Path) -> bool:
    """Returns whether this is a pipe or a device, such as /dev/null, which is written to and not replaced."""
    return path.exists() and (not path.is_file() or path.parent == Path("/dev"))


def check_output(
    path: Path,
    inputs: Iterable[str | Path | None],
    is_earlier: IsEarlier,
    setting: str,
    kind: OutputKind = "file",
) -> None:
    """Raises unless a file can be written there without replacing an input, a model's file or a run's file.

    `setting` is what the user calls this output.
    """
    check_writable(path, setting, kind)
    refuse_inputs(path, inputs, setting)
    if not path.is_file() or not path.stat().st_size:
        return
    places = {Path(os.path.abspath(path)), path.resolve()}  # noqa: PTH100  A link and its target both count.
    if any(fnmatch.fnmatch(place.name, pattern) for place in places for pattern in _MODEL_AND_DATA_FILES):
        what = "is the file of a model, a dataset or a run"
    elif owners := [folder for place in places for folder in place.parents if _holds_run_or_model(folder)]:
        what = f"belongs to the run or model in {owners[0]}"
    else:
        return
    with path.open("rb") as file:
        if not is_earlier(file.read(_HEAD_BYTES)):
            raise TrainError(f"{setting} is {path}, which {what}; choose another name, or remove the file.")


def _holds_run_or_model(folder: Path) -> bool:
    return any(os.path.lexists(folder / mark) for mark in _MARKS)


def refuse_inputs(path: Path, inputs: Iterable[str | Path | None], setting: str) -> None:
    """Raises if the output is the same file as one of the inputs."""
    for source in filter(None, inputs):
        with suppress(OSError):
            if path.is_file() and path.samefile(Path(source).expanduser()):
                raise TrainError(f"{setting} is {path}, which is also an input; choose another name.")


def is_foreign_archive(path: Path) -> bool:
    """Returns whether this is a .nemo file that Megalith did not write. The members of ours have no timestamp."""
    with suppress(OSError, EOFError, tarfile.TarError), tarfile.open(path) as archive:
        return bool((first := archive.next()) and first.mtime)
    return False


@contextmanager
def open_output(name: str, inputs: Iterable[str | Path | None], is_earlier: IsEarlier) -> Iterator[IO[bytes]]:
    """Opens the file of a command's --output for writing. It appears only when it is complete."""
    path = Path(name).expanduser()
    check_output(path, inputs, is_earlier, "--output")
    if _is_stream(path):
        with path.open("ab") as file:
            yield file
        return
    with replacing(path.resolve() if path.is_symlink() else path) as draft, draft.open("wb") as file:
        yield file
