"""Reading and writing Hugging Face's models, through the class of each architecture."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..architectures import ARCHITECTURES
from ..architectures.common.base import Architecture, Settings
from ..architectures.common.heads import stored_head, with_problem_type
from ..config import HeadConfig, ModelConfig
from ..config.limits import departures, require
from ..errors import ModelError
from ..tensors.accounting import tracked, warn_if_left_out
from ..tensors.dtypes import in_dtype
from ..tensors.lazy import LazyWeights, Tensors, as_lazy
from .sentence_transformers.writing import (
    reranker_settings,
    without_dense_layers,
    without_embedding_head,
    write_sentence_modules,
)
from .writing import write_folder

if TYPE_CHECKING:
    import torch
    from torch import Tensor

# The architectures that are older than the key model_type, each with a key of its config and its embedding table.
_EARLIEST = (
    ("roberta", "num_hidden_layers", "embeddings.word_embeddings.weight"),
    ("bert", "num_hidden_layers", "embeddings.word_embeddings.weight"),
    ("distilbert", "n_layers", "embeddings.word_embeddings.weight"),
    ("gpt2", "n_layer", "wte.weight"),
    ("t5", "d_model", "shared.weight"),
)


def config_from_hf(settings: Settings, stored: Tensors) -> ModelConfig:
    """Returns our config for a config.json and its weights. Raises ValueError for what we cannot express."""
    require(settings, quantization_config=None, add_cross_attention=False)
    reader = _reader(settings)
    settings = reader.flat_settings(settings)
    if reader.kind["family"] == "gpt":
        require(settings, is_causal=True)
    config = reader.to_config(settings, stored)
    changes: dict[str, Any] = {}
    if found := stored_head(settings, stored, reader.heads):
        # A GPT's classifier has no dropout, whatever its settings say.
        dropout = settings.get("classifier_dropout") if config.family == "bert" else None
        head = with_problem_type(reader.head(config, *found), settings)
        config = config.model_copy(
            update={"head": head if dropout is None else head.model_copy(update={"dropout": dropout})}
        )
    if config.family != "t5" and _writer(config) is not reader:
        changes["hf_type"] = reader.model_type
    if config.tie_embeddings and reader.has_own_head(config, stored):
        changes["tie_embeddings"] = False
    if hasattr(config, "end_ids"):
        ends = settings.get("eos_token_id")
        listed = ends if isinstance(ends, list) else [ends]
        changes["end_ids"] = tuple(end for end in listed if end in range(config.vocab_size or 0))
    return config.model_copy(update=changes)


def weights_from_hf(settings: Settings, config: ModelConfig, stored: Tensors) -> Tensors:
    """Returns transformers' tensors under our names. `config` is the one that the checkpoint came with."""
    return _reader(settings).read(config, stored)


def task_head(config: ModelConfig, kind: str, labels: Sequence[str] = ()) -> HeadConfig:
    """Returns a new head for this model, in the form that transformers gives its architecture."""
    return _writer(config.model_copy(update={"head": None})).head(config, kind, labels)


def hf_class(config: ModelConfig) -> str:
    """Returns the name of the class that transformers loads this model as, if `hf_problem` finds nothing."""
    bare = without_embedding_head(config)
    target = _writer(bare)
    if bare is config:
        return target.class_name(config)
    return target.name + ("TextModel" if target.model_type.endswith("_text") else "Model")


def hf_problem(config: ModelConfig) -> str | None:
    """Returns why no architecture of transformers can express the model, or None if one can."""
    target = _writer(config := without_embedding_head(config))
    found = target.all_departures(config)
    return f"transformers' {target.name} cannot express this model: {'; '.join(found)}" if found else None


def save_hf_model(
    config: ModelConfig,
    weights: Mapping[str, "Tensor"],
    folder: str | os.PathLike[str],
    token_ids: Mapping[str, int | None] | None = None,
    dtype: "torch.dtype | None" = None,
) -> None:
    """Writes model.safetensors and config.json. `token_ids` has any of `bos`, `eos`, `eod` and `pad`.

    The weights are rounded to `dtype`. Without one they keep their own, and transformers is told the embedding's.
    """
    from ..families.loading import check_weights  # This imports torch.

    if problem := hf_problem(config):
        raise ModelError(problem)
    bare, everything = without_embedding_head(config), tracked(as_lazy(weights))
    check_weights(config, LazyWeights(everything))
    target, tensors = _writer(bare), without_dense_layers(everything)
    exported, ids = target.export(bare, tensors), token_settings(config, token_ids or {})
    stated = dtype or weights["embedding.weight"].dtype
    settings = {
        **target.to_settings(bare),
        "architectures": [hf_class(config)],
        **reranker_settings(config),
        **ids,
        **target.fixed_settings,
        "dtype": str(stated).removeprefix("torch."),
    }
    write_folder(settings, LazyWeights(in_dtype(exported, stated, rounds=dtype is not None)), folder)
    write_sentence_modules(config, in_dtype(everything, stated, rounds=dtype is not None), folder)
    warn_if_left_out(tensors, exported, f"transformers' {target.name}")


def token_settings(config: ModelConfig, given: Mapping[str, int | None]) -> dict[str, Any]:
    """Returns transformers' keys for the special tokens. `eos_token_id` has every token that ends a generation."""
    ids: dict[str, Any] = {f"{role}_token_id": given.get(role) for role in ("bos", "eos", "pad")}
    if hasattr(config, "end_ids"):
        ends = [
            end
            for end in dict.fromkeys((given.get("eos"), given.get("eod"), *config.end_ids))
            if end is not None
        ]
        ids["eos_token_id"] = ends if len(ends) > 1 else next(iter(ends), None)
    return ids


def as_transformers(config: ModelConfig, weights: LazyWeights) -> tuple[Settings, Tensors]:
    """Returns the settings and tensors that `save_hf_model` would write. Raises ValueError if it would refuse."""
    if problem := hf_problem(config):
        raise ValueError(problem)
    target = _writer(config := without_embedding_head(config))
    ends = {"eos_token_id": list(getattr(config, "end_ids", ()))}
    settings = {**target.to_settings(config), **ends, **target.fixed_settings}
    return settings, target.export(config, without_dense_layers(weights.tensors))


def with_model_type(settings: Settings, read_tensors: Callable[[], Tensors]) -> Settings:
    """Adds the model_type that the earliest configs lack. Their class tells it, or else their tensors' names."""
    if settings.get("model_type") or _named_reader(settings):
        return settings
    names = read_tensors().keys()
    # Saved without a head, RoBERTa has BERT's names, and only the rows before its first position give it away.
    has_offset = settings.get("type_vocab_size") == 1 and settings.get("max_position_embeddings") == 514
    for model_type, key, table in _EARLIEST:
        prefix = _reader({"model_type": model_type}).prefix
        is_headless = table in names and (model_type != "roberta" or has_offset)
        if key in settings and (prefix + table in names or is_headless):
            return {**settings, "model_type": model_type}
    raise ValueError("it has no model_type, and its weights do not tell which it is; add that key")


def _named_reader(settings: Settings) -> Architecture[ModelConfig] | None:
    """Returns the architecture that the model_type names, or without one the class; None if it is unknown."""
    model_type, classes = settings.get("model_type"), settings.get("architectures") or ()
    for reader in ARCHITECTURES:
        is_its_class = any(re.match(f"{reader.name}(For|Model|LMHead)", name) for name in classes)
        if model_type in (reader.model_type, *reader.other_model_types) or (
            model_type is None and is_its_class
        ):
            return reader
    return None


def _reader(settings: Settings) -> Architecture[ModelConfig]:
    """Returns the architecture of a config.json, or raises ValueError."""
    if reader := _named_reader(settings):
        return reader
    *others, last = (reader.model_type for reader in ARCHITECTURES)
    raise ValueError(
        f"its model_type is {settings.get('model_type')!r}; {', '.join(others)} and {last} can be read"
    )


def _writer(config: ModelConfig) -> Architecture[ModelConfig]:
    """Returns the architecture to export the model as. If none can express it, this is the nearest, to say why not."""
    family = [target for target in ARCHITECTURES if target.kind["family"] == config.family]
    similar = [target for target in family if not departures(config, **target.kind)] or family
    return min(
        similar, key=lambda target: (len(target.all_departures(config)), target.model_type != config.hf_type)
    )
