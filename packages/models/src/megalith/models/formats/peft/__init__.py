"""LoRA adapters as Hugging Face's peft stores them. This module writes them, and `merging` reads them."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...architectures.common.heads import head_settings
from ...config import ModelConfig
from ...errors import ModelError
from ...tensors.accounting import made_from, tracked, warn_if_left_out
from ...tensors.adapters import ADAPTER_FACTORS, adapted_layers, merge_adapters
from ...tensors.lazy import LazyWeights, Tensors, as_lazy
from ...tensors.renaming import concatenate, zeros
from ..hf import _writer, hf_problem, token_settings
from ..safetensors_files import write_safetensors
from ..sentence_transformers.writing import (
    reranker_settings,
    without_dense_layers,
    without_embedding_head,
    write_reranker_modules,
    write_sentence_modules,
)
from ..stored import BY_VOCABULARY, StoredModel
from .fingerprint import Fingerprint

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
HEAD_FILE = "head_config.json"
"""Ours: what transformers' config would say of a task's head, for which an adapter has no place."""
BASE_FILE = "base_fingerprint.json"
"""Ours: the `Fingerprint` of the model that the adapter was trained on."""
GENERATION_FILE = "generation_config.json"
"""Transformers' own, for the tokens that start and end a generation. Peft takes those of the base."""

PREFIX = "base_model.model."
TASKS = {
    "classification": ("SEQ_CLS", "ForSequenceClassification"),
    "regression": ("SEQ_CLS", "ForSequenceClassification"),
    "tagging": ("TOKEN_CLS", "ForTokenClassification"),
    "spans": ("QUESTION_ANS", "ForQuestionAnswering"),
}
_PRETRAINING_TASKS = {"gpt": "CAUSAL_LM", "t5": "SEQ_2_SEQ_LM", "bert": None}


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
    base_model: StoredModel | None = None,
    token_ids: Mapping[str, int | None] | None = None,
) -> None:
    """Writes adapter_model.safetensors and adapter_config.json, with a fingerprint of the base.

    `weights` are the merged model's. `trained` has the factors, and any tensors that were trained in full. Fused
    projections become several, which repeat their first factor. `base_model` is `base`, opened: if it is not the
    model that the adapter was trained on, this raises and writes nothing. `token_ids` is as for `save_hf_model`.
    """
    if problem := hf_problem(config):
        raise ModelError(problem)
    # An embedding model's adapter is for the bare transformer, and has sentence-transformers' files beside it.
    given, config = config, without_embedding_head(config)
    embeds = given is not config
    target, (whole, own) = _writer(config), (without_dense_layers(as_lazy(one)) for one in (weights, trained))
    if base_model and (base_model.config.vocab_size or 0) < (config.vocab_size or 0):
        own = {name: whole[name] for name in whole if BY_VOCABULARY.fullmatch(name)} | own
    own = tracked(own)
    factors = {name: tensor for name, tensor in own.items() if name.endswith(ADAPTER_FACTORS)}
    rank = factors[f"{adapted_layers(factors)[0]}.lora_a"].shape[0]
    updates, adapted = _their_factors(config, whole, factors)
    full = {name: tensor for name, tensor in own.items() if name not in factors}
    in_full = _their_tensors(config, whole, full)
    # Peft loads these into the base, as it does after a resize, and so tied tables stay tied. T5's own head must be
    # a module to save, since transformers ties it to the embeddings when it resizes them.
    in_base = [name for name in full if BY_VOCABULARY.fullmatch(name)]
    in_base = [name for name in in_base if (config.family, name) != ("t5", "token_head.weight")]
    tables = _their_tensors(config, whole, {name: full[name] for name in in_base})
    if (
        "embed_out.weight" in tables
    ):  # Transformers has renamed GPT-NeoX's head, and peft skips the name it lacks.
        in_full["lm_head.weight"] = tables["lm_head.weight"] = tables["embed_out.weight"]

    frozen = merge_adapters(LazyWeights(whole | factors), -alpha / rank)
    fingerprint = Fingerprint.of(config, frozen, replaced=in_full)
    if base_model and (change := fingerprint.difference(base_model)):
        raise ModelError(f"{base} is not the model that the adapter was trained on: {change}")

    others = {name.rpartition(".")[0] for name in target.export(config, whole)} - set(adapted)
    heads = {_outer_module(name.removeprefix(target.prefix)) for name in in_full.keys() - tables.keys()}
    head = getattr(config, "head", None)
    task = TASKS[head.kind][0] if head else _PRETRAINING_TASKS[config.family]
    task = "FEATURE_EXTRACTION" if embeds else task
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "base_model_name_or_path": base,
        "revision": revision,
        "task_type": task,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": dropout,
        "target_modules": sorted({_shortest_name(module, others) for module in adapted}),
        "modules_to_save": sorted(heads) or None,
        "fan_in_fan_out": target.conv1d,
        "bias": "none",
        "inference_mode": True,
    }
    if wider := {_shortest_name(module, others): own for module, own in adapted.items() if own != rank}:
        settings["rank_pattern"] = wider
        settings["alpha_pattern"] = {module: alpha * own / rank for module, own in wider.items()}
    prefix = target.adapter_prefix(base_model.folder.settings if base_model and base_model.folder else {})
    if prefix != target.prefix:  # The base has other parts, whose modules may have the same names.
        settings["exclude_modules"] = f"(?!{re.escape(prefix)}).*"
    if embeds:
        prefix = ""
    if task is None:  # AutoPeftModel then needs the name of the class.
        settings["auto_mapping"] = {
            "base_model_class": target.class_name(config),
            "parent_library": "transformers",
        }
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    tensors = {
        PREFIX + re.sub(f"^{re.escape(target.prefix)}", prefix, name): tensor
        for name, tensor in (updates | in_full).items()
    }
    write_safetensors(LazyWeights(tensors), folder / ADAPTER_WEIGHTS[0])
    files = {ADAPTER_CONFIG: settings, BASE_FILE: fingerprint.to_json()}
    if head and head.kind != "spans":
        files[HEAD_FILE] = {"format_version": 1, **head_settings(head), **reranker_settings(config)}
    if config.has_decoder and not (head or embeds):
        start = {"decoder_start_token_id": getattr(config, "decoder_start_id", None)}
        ids = token_settings(config, token_ids or {}) | start
        files[GENERATION_FILE] = {key: value for key, value in ids.items() if value is not None}
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    write_sentence_modules(given, as_lazy(weights), folder)
    write_reranker_modules(given, folder)
    warn_if_left_out(own, tensors, f"An adapter for transformers' {target.name}")


def _their_factors(config: ModelConfig, whole: Tensors, factors: Tensors) -> tuple[Tensors, dict[str, int]]:
    """Returns the factors under peft's names, and the rank of each module that they adapt."""
    target, layers = _writer(config), adapted_layers(factors)
    tensors: Tensors = {}
    ranks = {}
    for group in dict.fromkeys(_joined_with(layer, target.joined_layers) for layer in layers):
        # Updates to layers that are one matrix there become one update of their summed rank, with a block-diagonal B.
        a = concatenate([factors[f"{layer}.lora_a"] for layer in group])
        blocks = {}
        for layer in group:
            b = factors[f"{layer}.lora_b"]
            row = [b if other == layer else zeros(*b.shape) for other in group]
            blocks[f"{layer}.weight"] = concatenate(row, axis=1)
        # B has a row for each of the matrix's, so it is split and reordered as that is.
        for name, part in _their_tensors(config, whole, blocks).items():
            module = name.removesuffix(".weight")
            ranks[module] = a.shape[0]
            tensors[f"{module}.lora_A.weight"] = a
            tensors[f"{module}.lora_B.weight"] = part.transposed() if target.conv1d else part
    return tensors, ranks


def _joined_with(layer: str, joined: tuple[str, ...]) -> tuple[str, ...]:
    """Returns the layers that are one matrix with this one in transformers, itself included."""
    own = next((name for name in joined if layer.endswith(f".{name}")), None)
    return tuple(layer.removesuffix(own) + name for name in joined) if own else (layer,)


def _their_tensors(config: ModelConfig, whole: Tensors, some: Tensors) -> Tensors:
    """Returns what an export makes of these `tracked` tensors. An export needs the tensors outside the blocks too."""
    outside = {name: tensor for name, tensor in whole.items() if ".blocks." not in name}
    return made_from(_writer(config).export(config, outside | some), some.values())


def _shortest_name(module: str, others: set[str]) -> str:
    """Returns the shortest ending of a module's name that no unadapted module has, for peft's `target_modules`.

    It is never just "dense", since a class may add a pooler with that name.
    """
    parts = module.split(".")
    endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return next(end for end in endings if end != "dense" and not any(o.endswith(f".{end}") for o in others))


def _outer_module(name: str) -> str:
    return name.removeprefix("cls.").partition(".")[0]
