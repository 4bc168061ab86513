"""Chooses the device and the number format for `test` and `predict`."""

import torch

from megalith.train.errors import TrainError
from megalith.train.model.transforms.precision import DTYPES


def choose_dtype(name: str) -> torch.dtype:
    """Returns the type that --dtype names."""
    if name not in DTYPES:
        raise TrainError(f"--dtype is {name}; use one of {', '.join(DTYPES)}.")
    return DTYPES[name]


def choose_device(kind: str | None) -> torch.device:
    """Returns the device that --device names, or else a GPU if there is one."""
    if kind == "cuda" and not torch.cuda.is_available():
        raise TrainError("there is no GPU; give --device cpu.")
    return torch.device(kind or ("cuda" if torch.cuda.is_available() else "cpu"))
