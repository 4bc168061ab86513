"""Saving and loading weights."""

import json
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ._common.atomic import replacing
from .config import ModelConfig
from .errors import ModelError
from .families.build import Device, Model, build_model
from .formats.folders import CONFIG_FILE, VERSION, VERSION_KEY, WEIGHTS_FILE, Source
from .formats.opening import open_model
from .formats.safetensors_files import write_safetensors
from .tensors.lazy import LazyWeights, Shape, shapes_of

_FIRST_FIELDS = """
    num_layers hidden_size num_heads num_kv_heads head_size ffn_size vocab_size positions max_positions rotary_base
    rotary_fraction rotary_interpolation relative_buckets relative_max_distance norm norm_position norm_epsilon
    activation gated bias scale_attention tie_embeddings hidden_dropout attention_dropout ffn_dropout init_std
    scaled_init family token_types sentence_head_layers token_head_layers moe num_decoder_layers output_bias
    scale_output final_dropout decoder_start_id
""".split()
_FIRST_MOE_FIELDS = "num_experts every router top_k capacity_factor balance_weight residual_network".split()
_FIRST_HEAD_FIELDS = ("kind", "labels", "pooler", "dropout")


def save_model(config: ModelConfig, weights: Mapping[str, Tensor], folder: Source) -> None:
    """Writes model.safetensors and config.json. Other files in the folder stay.

    Each tensor is asked for once, in the mapping's order, and is let go once it is written.
    """
    # A later field is written only where it is used, so that every release writes the same model alike.
    used = config.model_dump(mode="json", exclude_defaults=True)
    settings = {VERSION_KEY: VERSION, "model": _without_unused(config.model_dump(mode="json"), used)}
    write_folder(settings, weights, folder, partial(_check_shapes, build_model(config, device="meta")))


def _without_unused(values: dict[str, Any], used: dict[str, Any]) -> dict[str, Any]:
    kept = {field: value for field, value in values.items() if field in used or field in _FIRST_FIELDS}
    if moe := kept.get("moe"):
        kept["moe"] = {
            field: moe[field] for field in moe if field in used["moe"] or field in _FIRST_MOE_FIELDS
        }
    if head := kept.get("head"):
        kept["head"] = {
            field: head[field] for field in head if field in used["head"] or field in _FIRST_HEAD_FIELDS
        }
    return kept


def write_folder(
    settings: Mapping[str, object],
    weights: Mapping[str, Tensor],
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


def read_weights(source: Source) -> LazyWeights:
    """A model's tensors under our names. Each is read when it is asked for, and none is kept."""
    return open_model(source).weights()


def load_model(source: Source, *, config: ModelConfig | None = None, device: Device = "cpu") -> Model:
    """The stored model in fp32 and in eval mode. A config given here replaces the stored one."""
    stored = open_model(source)
    model = build_model(config or stored.config, device="meta")
    weights = stored.weights(config)
    _check_shapes(model, shapes_of(weights), f"the weights of {source}")
    names = model.state_dict().keys()
    # Copies, since a tensor that was read may be a view of the file.
    copies = {
        name: tensor.to(device, torch.float32, copy=True, memory_format=torch.contiguous_format)
        for name, tensor in weights.items()
        if name in names
    }
    model.load_state_dict(copies, assign=True)
    return model.eval()


def load_weights(
    model: nn.Module, weights: Mapping[str, Tensor], *, fresh: Collection[str] = ()
) -> list[str]:
    """Copies weights into a model that is not yet split or wrapped, or changes nothing and raises.

    Names that start with a prefix in `fresh` may be absent on either side.
    Returns the parameters that kept their values.
    """
    kept = _check_shapes(model, shapes_of(weights), fresh=tuple(fresh))
    with torch.no_grad():
        for name, parameter in model.state_dict().items():
            if name in weights:
                parameter.copy_(weights[name])
    return kept


def check_weights(
    config: ModelConfig, weights: Mapping[str, Tensor], *, fresh: Collection[str] = ()
) -> list[str]:
    """Raises one error that lists the missing, unexpected and misshapen tensors. `LazyWeights` are not read.

    Names that start with a prefix in `fresh` may be absent on either side.
    Returns the parameters that the weights leave fresh.
    """
    return _check_shapes(build_model(config, device="meta"), shapes_of(weights), fresh=tuple(fresh))


def _check_shapes(
    model: nn.Module, found: Mapping[str, Shape], what: str = "the weights", fresh: tuple[str, ...] = ()
) -> list[str]:
    wanted = {name: tuple(parameter.shape) for name, parameter in model.state_dict().items()}
    absent = [name for name in wanted if name not in found]
    unused = (*fresh, "pooler.")  # Nothing that a model computes depends on a pooler that no head has.
    problems = {
        "missing": [name for name in absent if not name.startswith(fresh)],
        "unexpected": [name for name in found if name not in wanted and not name.startswith(unused)],
        "misshapen": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in wanted.items()
            if found.get(name, shape) != shape
        ],
    }
    if lines := [f"  {kind}: {'; '.join(names)}" for kind, names in problems.items() if names]:
        heading = f"{what} do not fit the model; its settings must be those that they were made with"
        raise ModelError("\n".join([heading, *lines]))
    return absent
