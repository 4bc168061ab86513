"""Saves a model in our own format, and loads one from any format."""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from .config import ModelConfig
from .families.build import Device, Model, build_model
from .families.loading import check_shapes
from .formats.folders import VERSION, VERSION_KEY
from .formats.opening import open_model
from .formats.writing import Source, write_folder
from .tensors.lazy import LazyWeights, shapes_of


def save_model(config: ModelConfig, weights: Mapping[str, Tensor], folder: Source) -> None:
    """Writes model.safetensors and config.json. Other files in the folder stay.

    Each tensor is asked for once, in the mapping's order, and is let go once it is written.
    """
    settings = {VERSION_KEY: VERSION, "model": config.model_dump(mode="json")}
    write_folder(settings, weights, folder, partial(check_shapes, build_model(config, device="meta")))


def read_weights(source: Source) -> LazyWeights:
    """Returns a model's tensors under our names. Each is read when it is asked for, and none is kept."""
    return open_model(source).weights()


def load_model(source: Source, *, config: ModelConfig | None = None, device: Device = "cpu") -> Model:
    """Returns the stored model in fp32 and in eval mode. A config given here replaces the stored one."""
    stored = open_model(source)
    model = build_model(config or stored.config, device="meta")
    weights = stored.weights(config)
    check_shapes(model, shapes_of(weights), f"the weights of {source}")
    names = model.state_dict().keys()
    # Copies, since a tensor that was read may be a view of the file.
    copies = {
        name: tensor.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
        for name, tensor in weights.items()
        if name in names
    }
    model.load_state_dict(copies, assign=True)
    return model.eval()
