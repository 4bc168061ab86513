"""LoRA adapters as Hugging Face's peft stores them, both ways."""

import json
import os
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..adapters import ADAPTER_FACTORS, adapted_layers, updated
from ..config import ModelConfig
from ..errors import ModelError
from ..lazy import LazyTensor, LazyWeights, Tensors, as_lazy
from ..tensor_files import write_safetensors
from .hf import _reader, _writer, config_from_hf, hf_problem
from .hf.architecture import Settings
from .hf.heads import _HEADS, head_settings
from .hf.tensors import translate
from .stored import require

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
HEAD_FILE = "head_config.json"
"""Ours: what transformers' config would say of a task's head, for which an adapter has no place."""

_PREFIX = "base_model.model."
_FACTOR = re.compile(r"(.*)\.lora_(embedding_)?A(\.weight)?")
_TASKS = {
    "classification": ("SEQ_CLS", "ForSequenceClassification"),
    "regression": ("SEQ_CLS", "ForSequenceClassification"),
    "tagging": ("TOKEN_CLS", "ForTokenClassification"),
    "spans": ("QUESTION_ANS", "ForQuestionAnswering"),
}
_PRETRAINING_TASKS = {"gpt": "CAUSAL_LM", "t5": "SEQ_2_SEQ_LM", "bert": None}
_REPLACED_BY_A_HEAD = (*_HEADS, "lm_head.", "embed_out.")
_OTHER_METHODS = (
    "lora_bias",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "use_qalora",
)
# The other ways to start an adapter take its start out of the base's weights.
_HARMLESS_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


def save_peft_adapter(
    config: ModelConfig,
    weights: Mapping[str, "Tensor"],
    trained: Mapping[str, "Tensor"],
    folder: str | os.PathLike[str],
    *,
    base: str | None,
    revision: str | None = None,
    alpha: float,
    dropout: float = 0.0,
) -> None:
    """Writes adapter_model.safetensors and adapter_config.json.

    `trained` has the factors, and any tensors that were trained in full. Of the whole model's `weights`, only the
    names and shapes count. Fused projections become several, which repeat their first factor.
    """
    if problem := hf_problem(config):
        raise ModelError(problem)
    target, own, whole = _writer(config), as_lazy(trained), as_lazy(weights)
    outside = {name: tensor for name, tensor in whole.items() if ".blocks." not in name}
    usual = target.export(config, outside).keys()
    stored: Tensors = {}
    adapted = []
    for layer in adapted_layers(own):
        # B has a row for each of the matrix's, so it is split and reordered as that is.
        a, b = (own[layer + factor] for factor in ADAPTER_FACTORS)
        for name, part in target.export(config, outside | {f"{layer}.weight": b}).items():
            if name not in usual:
                adapted.append(module := name.removesuffix(".weight"))
                stored[f"{module}.lora_A.weight"] = a
                stored[f"{module}.lora_B.weight"] = part.transposed() if target.conv1d else part
    names = target.all_names(config)
    in_full = {translate(name, names): own[name] for name in own if not name.endswith(ADAPTER_FACTORS)}
    in_full = {name: tensor for name, tensor in in_full.items() if name in usual}
    others = {name.rpartition(".")[0] for name in target.export(config, whole)} - set(adapted)
    head = getattr(config, "head", None)
    settings = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "revision": revision,
        "task_type": _TASKS[head.kind][0] if head else _PRETRAINING_TASKS[config.family],
        "r": stored[f"{adapted[0]}.lora_A.weight"].shape[0],
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": dropout,
        "target_modules": sorted({_shortest_name(module, others) for module in adapted}),
        "modules_to_save": sorted({_outer_module(name.removeprefix(target.prefix)) for name in in_full})
        or None,
        "fan_in_fan_out": target.conv1d,
        "bias": "none",
        "inference_mode": True,
    }
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    tensors = LazyWeights({_PREFIX + name: tensor for name, tensor in (stored | in_full).items()})
    write_safetensors(tensors, folder / ADAPTER_WEIGHTS[0])
    files = {ADAPTER_CONFIG: settings}
    if head and head.kind != "spans":
        files[HEAD_FILE] = {"format_version": 1, **head_settings(head)}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def _shortest_name(module: str, others: set[str]) -> str:
    """Peft adapts every module whose name ends so. A class may add a pooler, whose layer is called dense."""
    parts = module.split(".")
    endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return next(end for end in endings if end != "dense" and not any(o.endswith(f".{end}") for o in others))


def _outer_module(name: str) -> str:
    return name.removeprefix("cls.").partition(".")[0]


def as_transformers(config: ModelConfig, weights: LazyWeights) -> tuple[Settings, Tensors]:
    """The settings and tensors that `save_hf_model` would write."""
    if problem := hf_problem(config):
        raise ValueError(problem)
    target = _writer(config)
    ends = {"eos_token_id": list(getattr(config, "end_ids", ()))}
    return {**target.to_settings(config), **ends, **target.fixed_settings}, target.export(
        config, weights.tensors
    )


def with_adapter(
    settings: Settings, stored: Tensors, adapter: Settings, tensors: Tensors, head: Settings
) -> tuple[dict[str, Any], Tensors]:
    """A model of transformers' with the adapter merged in. Raises ValueError for what cannot be.

    `head` is the content of the adapter's HEAD_FILE, if it has one.
    """
    require(adapter, peft_type="LORA")
    if method := next((key for key in _OTHER_METHODS if adapter.get(key)), None):
        raise ValueError(f"adapters with {method} are not supported; merge it with peft's merge_and_unload")
    if (start := adapter.get("init_lora_weights")) not in _HARMLESS_STARTS:
        raise ValueError(f"its init_lora_weights is {start}, which changes the base; merge the two with peft")
    reader, settings, stored = _reader(settings), dict(settings), dict(stored)
    names = reader.all_names(config_from_hf(settings, {}))
    given = {name.removeprefix(_PREFIX).replace(".base_layer.", "."): tensors[name] for name in tensors}
    if any(name.startswith(_HEADS) for name in given):
        stored = {name: stored[name] for name in stored if not name.startswith(_REPLACED_BY_A_HEAD)}
        task = dict(_TASKS.values()).get(str(adapter.get("task_type")), "")
        settings |= {"architectures": [reader.name + task]} if task else {}
        settings |= {key: value for key, value in head.items() if key != "format_version"}

    # Either side may have been saved without its head, and so without the prefix.
    places = {name.removeprefix(reader.prefix): name for name in stored}

    def place(name: str) -> str:
        return places.get(name.removeprefix(reader.prefix), name)

    embedding, output = (place(translate(name, names)) for name in ("embedding.weight", reader.tied_head))
    factors = {name: found for name in given if (found := _FACTOR.fullmatch(name))}
    changed = {place(f"{found[1]}.weight") for found in factors.values()}
    stored |= {place(name): tensor for name, tensor in given.items() if ".lora_" not in name}
    settings["vocab_size"] = stored[embedding].shape[0]
    if changed & {embedding, output}:  # An update to one of two tied matrices leaves the other as it is.
        stored.setdefault(output, stored[embedding])
    left = {name for name in given if ".lora_" in name}
    for name, found in factors.items():
        module, second = found[1], f"{found[1]}.lora_{found[2] or ''}B{found[3] or ''}"
        a, b, weight = given[name], given[second], stored.get(key := place(f"{module}.weight"))
        is_turned = bool(found[2]) or (reader.conv1d and key != output)
        weight = weight.transposed() if weight and is_turned else weight
        if weight is None or weight.shape != (b.shape[0], a.shape[1]):
            raise ValueError(
                f"its base has no {module} of that shape; name its own as base_model_name_or_path"
            )
        weight = updated(weight, a, b, _scale(adapter, module, rank=a.shape[0]))
        sizes = [other for other in left if other.startswith(f"{module}.lora_magnitude_vector")]
        weight = weight.then(partial(_resized_rows, given[sizes[0]])) if sizes else weight
        stored[key] = weight.transposed() if is_turned else weight
        left -= {name, second, *sizes}
    if left or not factors:
        raise ValueError(f"it has {min(left, default='no LoRA weights')}, which cannot be merged")
    return settings, stored


def _scale(adapter: Settings, module: str, rank: int) -> float:
    patterns = adapter.get("alpha_pattern") or {}
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    return next(own, adapter.get("lora_alpha", 8)) / (rank**0.5 if adapter.get("use_rslora") else rank)


def _resized_rows(sizes: LazyTensor, weight: "Tensor") -> "Tensor":
    """DoRA learns the length of each row apart from its direction."""
    return weight * (sizes.read().float().flatten() / weight.norm(dim=1))[:, None]
