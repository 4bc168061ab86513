"""Checks the folder in which a newly trained tokenizer is to be saved."""

import os
from collections.abc import Iterable
from pathlib import Path

from megalith.tokenize.base import MANIFEST
from megalith.tokenize.errors import TokenizerError

_OWN_FILES = ("tokenizer.json", "tokenizer.model", "vocab.txt", "vocab.json", "merges.txt", MANIFEST)
_MODEL_FILES = (
    "*.safetensors",
    "pytorch_model*.bin",
    "*.ckpt",
    "checkpoint.json",
    "latest_checkpointed_iteration.txt",
)


def check_destination(folder: str | os.PathLike[str], inputs: Iterable[Path]) -> None:
    """Raises if saving there would replace anything but a tokenizer that Megalith saved without a model."""
    folder = Path(folder)
    present = [folder / name for name in _OWN_FILES if (folder / name).exists()]
    if any(any(folder.glob(pattern)) for pattern in _MODEL_FILES):
        problem = f"{folder} holds a model, which only its own vocabulary fits"
    elif taken := [path for path in inputs if any(map(path.samefile, present))]:
        problem = f"{taken[0]} is an input, and would be written over"
    elif present and folder / MANIFEST not in present:
        problem = f"{present[0]} is no earlier output, and would be written over"
    else:
        return
    raise TokenizerError(f"{problem}. Choose another folder for --output.")
