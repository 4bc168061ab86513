"""Refuses an output that would replace an input, a model's file, or a user's file in a run folder."""

import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from megalith.eval._common.errors import printable
from megalith.eval._common.text_files import STANDARD_INPUT, display_name
from megalith.eval.errors import EvalError

_FILES_OF_RUNS_AND_MODELS = (
    "metrics.jsonl",
    "checkpoint.json",
    "megalith_tokenizer.json",
    "tokenizer_config.json",
)
_PROTECTED_SUFFIXES = (".nemo", ".ckpt", ".safetensors", ".bin", ".idx", ".hdf5")
_ROW_START = b'{"example": '


def check_per_example(output: str, inputs: Sequence[str]) -> None:
    """Raises if writing the file of `--per-example` would destroy one of the inputs or another valued file."""
    if reason := _reason_to_refuse(output, inputs):
        raise EvalError(f"--per-example {printable(output)} {reason}; the scores need a file of their own")


def _reason_to_refuse(output: str, inputs: Sequence[str]) -> str | None:
    """Returns why `output` must not be written, as the end of a sentence, or None if it may be."""
    if output == STANDARD_INPUT:
        return "is standard output, which has the report"
    target = Path(os.path.realpath(output))
    if not target.exists():
        return None
    if not target.is_file():
        return "is not a regular file"
    for path in inputs:
        if _is_same_file(path, target):
            return f"is an input ({display_name(path)})"
    # A link may lead into a model's folder or, as in Hugging Face's cache, out of one.
    link = Path(os.path.realpath(Path(output).parent), Path(output).name)
    if (_is_protected(target) or _is_protected(link)) and not _is_earlier_output(target):
        return "is a file of a run, a model or a dataset"
    return None


def _is_same_file(path: str, target: Path) -> bool:
    """Returns whether `path`, which may stand for standard input, is the same file on disk as `target`."""
    try:
        status = os.fstat(sys.stdin.fileno()) if path == STANDARD_INPUT else Path(path).stat()
    except OSError:
        return False  # Reading it will say what is wrong.
    return os.path.samestat(status, target.stat())


def _is_protected(path: Path) -> bool:
    """Returns whether a file is a model's or a dataset's, or lies in the folder of a run or a model."""
    return path.suffix.lower() in _PROTECTED_SUFFIXES or any(map(_is_run_or_model, path.parents))


def _is_run_or_model(folder: Path) -> bool:
    """Returns whether the folder has the files of a run, or of one of our or Hugging Face's models."""
    if any((folder / name).exists() for name in _FILES_OF_RUNS_AND_MODELS):
        return True
    return (folder / "config.json").exists() and (
        (folder / "pytorch_model.bin").exists() or any(folder.glob("*.safetensors"))
    )


def _is_earlier_output(path: Path) -> bool:
    """Returns whether a file is empty or holds only rows that `--per-example` wrote."""
    with path.open("rb") as file:
        # Only the start of a line is read at first, since a model's weights may be one endless line.
        while start := file.read(len(_ROW_START)):
            try:
                if start != _ROW_START or not {"label", "pred"} <= json.loads(start + file.readline()).keys():
                    return False
            except (ValueError, RecursionError):
                return False
    return True
