"""Reads NeMo's BERTLMModel, which is Hugging Face's encoder under NeMo's own heads, and that encoder alone."""

import re
from collections.abc import Mapping
from typing import Any

from ..config import BertConfig, ModelConfig
from ..config.limits import require
from ..errors import ModelError
from ..tensors.lazy import Tensors
from ..tensors.renaming import Rules, rename
from .hf import config_from_hf, weights_from_hf
from .stored import StoredModel

_WORDS = "embeddings.word_embeddings.weight"
_USUAL_HEAD_SIZE = 64


def holds_one(tensors: Tensors) -> bool:
    """Returns whether the tensors are those of a Hugging Face BERT encoder."""
    return any(f"{prefix}{_WORDS}" in tensors for prefix in ("", "bert.", "bert_model."))


def config_file(settings: Mapping[str, Any]) -> str:
    """Returns the name of the encoder's config.json that NeMo's settings give, or an empty string."""
    return (settings.get("language_model") or {}).get("config_file") or ""


def head_names(config: BertConfig) -> dict[str, str]:
    """Returns NeMo's names for the heads' modules, by ours. NeMo numbers activations as layers too."""
    hidden = [f"token_head.layers.{number}" for number in range(1, config.token_head_layers)]
    sentence = [f"sentence_head.layers.{number}" for number in range(config.sentence_head_layers)]
    return {
        "token_head.layers.0": "mlm_classifier.dense",
        "token_head.norm": "mlm_classifier.norm",
        **{
            ours: f"mlm_classifier.mlp.layer{2 * n}"
            for n, ours in enumerate([*hidden, "token_head.vocabulary"])
        },
        **{ours: f"nsp_classifier.mlp.layer{2 * n}" for n, ours in enumerate(sentence)},
    }


def open_bert_lm(name: str, origin: str, stored: Tensors, settings: Mapping[str, Any]) -> StoredModel:
    """Returns the model in these tensors. `name` and `origin` describe the file in messages."""
    pooler = stored.get("bert_model.pooler.dense.weight")
    if pooler and not pooler.read().any():  # An archive of ours has zeros where its model has no pooler.
        stored = rename(stored, [(r"^bert_model\.pooler\.", None)])
    everything = list(stored.values())
    stored = rename(stored, [(r"^bert(_model)?\.", "")])
    section = settings.get("language_model") or {}
    given = section.get("config") or (settings if "num_attention_heads" in settings else {})
    config = config_from_hf({**_sizes(stored), **given, "model_type": "bert"}, stored)
    assert isinstance(config, BertConfig)
    if token_layers := _count(stored, r"mlm_classifier\.mlp\.layer\d+\.bias"):
        require(given, hidden_act="gelu")  # NeMo's head has no other, and ours follows the blocks.
        sentence_layers = _count(stored, r"nsp_classifier\.mlp\.layer\d+\.bias")
        if sentence_layers > 1:  # NeMo's sentence head has a dense layer of its own, which is our pooler.
            stored = rename(stored, [(r"^pooler\.", None)])
        sizes = {"token_head_layers": token_layers, "sentence_head_layers": sentence_layers}
        config = config.model_copy(update=sizes | {"pooler": "pooler.dense.weight" in stored})
    rules: Rules = [(rf"^{re.escape(theirs)}\.", f"{ours}.") for ours, theirs in head_names(config).items()]
    published = section.get("pretrained_model_name")

    def tensors(wanted: ModelConfig | None) -> Tensors:
        """Returns the weights under our names. Joining Q, K and V needs the head count, which `wanted` may supply."""
        if not (given or published or wanted):
            raise ModelError(
                f"{name} does not record how many attention heads its BERT has; give its config.json with --hparams"
            )
        heads = wanted.num_heads if wanted and not given else config.num_heads
        own = config.model_copy(update={"num_heads": heads})
        return weights_from_hf({"model_type": "bert"}, own, rename(stored, rules))

    return StoredModel(config, tensors, lambda: everything, origin, settings=settings)


def _sizes(stored: Tensors) -> dict[str, int]:
    """Returns the config keys that the tensors' shapes give.

    The number of heads is guessed from the usual head size.
    """
    vocabulary, width = stored[_WORDS].shape
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": _count(stored, r"encoder\.layer\.\d+\.intermediate\.dense\.weight"),
        "num_attention_heads": max(1, width // _USUAL_HEAD_SIZE),
        "intermediate_size": stored["encoder.layer.0.intermediate.dense.weight"].shape[0],
        "max_position_embeddings": stored["embeddings.position_embeddings.weight"].shape[0],
        "type_vocab_size": stored["embeddings.token_type_embeddings.weight"].shape[0],
    }


def _count(stored: Tensors, pattern: str) -> int:
    return sum(bool(re.fullmatch(pattern, name)) for name in stored)
