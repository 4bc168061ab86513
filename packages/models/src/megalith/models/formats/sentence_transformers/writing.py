"""Writes an embedding model or a reranker so that sentence-transformers loads it."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ...config import HeadConfig, ModelConfig
from ...tensors.lazy import LazyWeights, Tensors
from ..safetensors_files import write_safetensors
from .names import (
    ACTIVATIONS,
    DENSE,
    IDENTITY,
    MODEL_FILE,
    MODULES_FILE,
    OLD_ACTIVATION_KEY,
    POOLINGS,
    SIGMOID,
    TRANSFORMER_FILES,
)


def without_embedding_head(config: ModelConfig) -> ModelConfig:
    """Returns the config of what transformers holds of an embedding model. Any other comes back as it is."""
    head = getattr(config, "head", None)
    if not (head and head.embedding):
        return config
    # A tied vocabulary head has no weights of its own.
    bare = (
        {"tie_embeddings": True}
        if config.has_decoder
        else {"token_head_layers": 0, "sentence_head_layers": 0}
    )
    return config.model_copy(update={"head": None, **bare})


def without_dense_layers(tensors: Tensors) -> Tensors:
    """Returns the tensors apart from those that `write_sentence_modules` writes."""
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(DENSE)}


def reranker_settings(config: ModelConfig) -> dict[str, Any]:
    """Returns the keys of config.json that tell any release of CrossEncoder a reranker's activation, or else none."""
    head = getattr(config, "head", None)
    if not (head and (reranker := head.reranker)):
        return {}
    activation = SIGMOID if reranker.sigmoid else IDENTITY
    return {
        "problem_type": None,
        "sentence_transformers": {"activation_fn": activation},
        OLD_ACTIVATION_KEY: activation,
    }


def write_reranker_modules(config: ModelConfig, folder: Path) -> None:
    """Writes the files that CrossEncoder needs beside a reranker's adapter, which has no config.json."""
    if settings := reranker_settings(config):
        files = {
            MODULES_FILE: _module_list([("Transformer", "")]),
            TRANSFORMER_FILES[0]: {"transformer_task": "sequence-classification"},
            MODEL_FILE: {"model_type": "CrossEncoder", **settings["sentence_transformers"]},
        }
        _write_files(folder, files)


def _module_list(modules: Sequence[tuple[str, str]]) -> list[dict[str, Any]]:
    """Returns the content of modules.json, given each module's class and folder."""
    return [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(modules)
    ]


def _write_files(folder: Path, files: Mapping[str, Any]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def write_sentence_modules(config: ModelConfig, tensors: Tensors, folder: str | os.PathLike[str]) -> None:
    """Writes an embedding model's modules in the old layout, which all releases of sentence-transformers read.

    It writes nothing for any other model.
    """
    head: HeadConfig | None = getattr(config, "head", None)
    if not (head and (embedding := head.embedding)):
        return
    folder, width = Path(folder), config.hidden_size
    pooling = head.pooling or ("first" if config.has_encoder else "last")
    flags = {flag: ours == pooling for ours, (_, flag) in POOLINGS.items()}
    modules: list[tuple[str, dict[str, Any]]] = [("Pooling", {"word_embedding_dimension": width, **flags})]
    for layer in embedding.dense:
        sizes = {"in_features": width, "out_features": (width := layer.width), "bias": layer.bias}
        modules.append(("Dense", sizes | {"activation_function": ACTIVATIONS[layer.activation]}))
    modules += [("Normalize", {})] * embedding.normalize

    listed = [
        ("Transformer", ""),
        *((kind, f"{number}_{kind}") for number, (kind, _) in enumerate(modules, 1)),
    ]
    files: dict[str, Any] = {
        MODULES_FILE: _module_list(listed),
        TRANSFORMER_FILES[0]: {
            "max_seq_length": embedding.max_length or config.max_positions,
            "do_lower_case": embedding.lower_case,
        },
        MODEL_FILE: {
            "model_type": "SentenceTransformer",
            "prompts": dict(embedding.prompts),
            "default_prompt_name": embedding.default_prompt,
            "similarity_fn_name": embedding.similarity,
            **({"truncate_dim": embedding.width} if embedding.width else {}),
        },
        **{
            f"{path}/config.json": settings
            for (_, path), (_, settings) in zip(listed[1:], modules, strict=True)
        },
    }
    _write_files(folder, files)
    for number, path in enumerate(path for kind, path in listed if kind == "Dense"):
        prefix = f"{DENSE}{number}."
        own = {
            f"linear.{name.removeprefix(prefix)}": tensors[name]
            for name in tensors
            if name.startswith(prefix)
        }
        write_safetensors(LazyWeights(own), folder / path / "model.safetensors")
