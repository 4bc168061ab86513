"""Writes a folder with a config.json and a model.safetensors, which is our own format and Hugging Face's."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from .._common.atomic import replacing
from ..errors import ModelError
from ..tensors.lazy import Shape
from .safetensors_files import write_safetensors

if TYPE_CHECKING:
    from torch import Tensor

Source = str | os.PathLike[str]

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"


def write_folder(
    settings: Mapping[str, object],
    weights: Mapping[str, "Tensor"],
    folder: Source,
    check: Callable[[Mapping[str, Shape]], object] | None = None,
    *,
    has_buffers: bool = False,
) -> None:
    """Writes any tensors as model.safetensors, and the settings as config.json.

    `check` sees the shapes that were written, before the files take their names. Buffers may hold integers.
    """
    folder = Path(folder)
    config_file = folder / CONFIG_FILE
    try:
        with replacing(config_file) as config_draft, replacing(folder / WEIGHTS_FILE) as weights_draft:
            config_draft.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
            shapes = write_safetensors(weights, weights_draft, has_buffers=has_buffers)
            if check:
                check(shapes)
            # The config goes first and comes back last, so it never stands beside another model's weights.
            config_file.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(
            f"cannot save the model in {folder} ({error.strerror}); check the path and the disk"
        ) from error
