"""Saving and loading weights."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from .build import Device, Model, build_model
from .config import ModelConfig
from .errors import ModelError
from .hf_weights import weights_from_hf
from .sources import CONFIG_FILE, VERSION, VERSION_KEY, WEIGHTS_FILE, ModelFiles, Source, open_weights


def save_model(config: ModelConfig, weights: Mapping[str, Tensor], folder: Source) -> None:
    """Writes model.safetensors and config.json. Other files in the folder stay."""
    _check_weights(build_model(config, device="meta"), weights)
    folder = Path(folder)
    settings = {VERSION_KEY: VERSION, "model": config.model_dump(mode="json")}
    config_draft, weights_draft = (folder / f".{name}.{os.getpid()}" for name in (CONFIG_FILE, WEIGHTS_FILE))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        try:
            config_draft.write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")
            save_file({name: tensor.detach().contiguous() for name, tensor in weights.items()}, weights_draft)
            weights_draft.chmod(config_draft.stat().st_mode)  # Safetensors ignores the umask.
            # The config goes first and comes back last, so it never stands beside another model's weights.
            (folder / CONFIG_FILE).unlink(missing_ok=True)
            weights_draft.replace(folder / WEIGHTS_FILE)
            config_draft.replace(folder / CONFIG_FILE)
        finally:
            config_draft.unlink(missing_ok=True)
            weights_draft.unlink(missing_ok=True)
    except (OSError, SafetensorError) as error:
        raise ModelError(
            f"cannot save the model in {folder} ({error}); check the path and the disk"
        ) from None


def read_weights(source: Source) -> dict[str, Tensor]:
    """The tensors of one of our folders, a Hugging Face folder or a hub name, under our names."""
    return _read_weights(ModelFiles(source))


def load_model(source: Source, *, config: ModelConfig | None = None, device: Device = "cpu") -> Model:
    """The stored model in fp32 and in eval mode. A config given here replaces the stored one."""
    files = ModelFiles(source)
    model = build_model(config or files.config(), device="meta")
    weights = _read_weights(files)
    _check_weights(model, weights, f"the weights of {files.name}")
    for name, tensor in weights.items():
        # A copy, since the tensor that was read may be a view of the file.
        weights[name] = tensor.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
    model.load_state_dict(weights, assign=True)
    return model.eval()


def load_weights(
    model: nn.Module, weights: Mapping[str, Tensor], *, fresh: Collection[str] = ()
) -> list[str]:
    """Copies weights into a model that is not yet split or wrapped, or changes nothing and raises.

    Names that start with a prefix in `fresh` may be absent on either side.
    Returns the parameters that kept their values.
    """
    _check_weights(model, weights, fresh=tuple(fresh))
    return list(model.load_state_dict(weights, strict=False).missing_keys)


def _read_weights(files: ModelFiles) -> dict[str, Tensor]:
    config = files.config()
    weights: dict[str, Tensor] = {}
    for path in files.weight_files():
        with open_weights(path, "pt") as file:
            names = file.keys()
            weights |= {name: file.get_tensor(name) for name in names}
    return weights if files.is_native else weights_from_hf(files.settings["model_type"], config, weights)


def _check_weights(
    model: nn.Module, weights: Mapping[str, Tensor], what: str = "the weights", fresh: tuple[str, ...] = ()
) -> None:
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    problems = {
        "missing": [name for name in shapes if name not in weights and not name.startswith(fresh)],
        "unexpected": [name for name in weights if name not in shapes and not name.startswith(fresh)],
        "misshapen": [
            f"{name} is {list(weights[name].shape)}, not {list(shape)}"
            for name, shape in shapes.items()
            if name in weights and weights[name].shape != shape
        ],
    }
    if lines := [f"  {kind}: {'; '.join(names)}" for kind, names in problems.items() if names]:
        heading = f"{what} do not fit the model; its settings must be those that they were made with"
        raise ModelError("\n".join([heading, *lines]))
