"""NeMo's bert_from_preprocessed.yaml: Hugging Face's BERT, trained on HDF5 shards."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megalith.train.dialects import rules
from megalith.train.dialects.nemo import trainer
from megalith.train.dialects.option import (
    Dialect,
    chooses,
    converts,
    no_effect,
    refused,
    sets,
    under,
)
from megalith.train.errors import TrainError, raise_all

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
}

_CONFIG = [
    sets("num_hidden_layers", "model.num_layers"),
    sets("hidden_size", "model.hidden_size"),
    sets("intermediate_size", "model.ffn_size"),
    sets("num_attention_heads", "model.num_heads"),
    sets("max_position_embeddings", "model.max_positions"),
    sets("type_vocab_size", "model.token_types"),
    sets("vocab_size", "model.vocab_size"),
    chooses("hidden_act", "model.activation", _ACTIVATIONS),
    sets("hidden_dropout_prob", "model.hidden_dropout"),
    sets("attention_probs_dropout_prob", "model.attention_dropout"),
    sets("initializer_range", "model.init_std"),
    sets("layer_norm_eps", "model.norm_epsilon"),
    *refused("position_embedding_type", "Only absolute positions are supported.", ("absolute",)),
    *refused("model_type", "Only BERT is trained from HDF5 shards.", ("bert",)),
    converts("gradient_checkpointing", "memory.recompute", lambda on: "full" if on else "none"),
    *refused("is_decoder add_cross_attention", "Set it to false."),
    *refused("tie_word_embeddings", "Set it to true.", (True,)),
    *no_effect(
        "architectures _name_or_path transformers_version torch_dtype dtype use_cache pad_token_id "
        "bos_token_id eos_token_id classifier_dropout directionality pooler_fc_size pooler_num_attention_heads "
        "pooler_num_fc_layers pooler_size_per_head pooler_type",
        "Pretraining does not read it.",
    ),
]


def _config_file(path: Any, _: Mapping[str, Any]) -> dict[str, Any]:
    """Translates a Hugging Face BERT's config.json."""
    try:
        given = json.loads(Path(path).read_bytes())
    except OSError as error:
        raise ValueError(error.strerror) from error
    if not isinstance(given, dict):
        raise TrainError(f"{path} must hold one JSON object, a Hugging Face BERT config.")
    translation = Dialect(f"a BERT config ({path})", _CONFIG, {}).translate(given)
    raise_all(translation.problems)
    return translation.values


def _pretrained_name(name: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Starts from the named model, unless the file has a config. The name then only says that it is a BERT."""
    if not any(key.startswith("model.language_model.config") for key in given):
        return {"init_from": name}
    if any(
        other in str(name).lower() for other in ("roberta", "albert", "distilbert", "megatron", "deberta")
    ):
        raise ValueError("only Hugging Face's BERT is trained from HDF5 shards; use bert-base-uncased")
    return {}


def _sentence_head(_: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    """Translates the number of layers in the sentence head, which is 0 with `only_mlm_loss`."""
    only_tokens = rules.truth(given.get("model.only_mlm_loss", False))
    return {
        "model.sentence_head_layers": 0
        if only_tokens
        else given.get("model.num_seq_classification_layers", 2)
    }


_MODEL = [
    sets("only_mlm_loss", "model.sentence_head_layers", _sentence_head),
    sets("num_seq_classification_layers", "model.sentence_head_layers", _sentence_head),
    sets("num_tok_classification_layers", "model.token_head_layers"),
    sets(
        "language_model.pretrained_model_name",
        "init_from",
        _pretrained_name,
        "With a config, it only names the architecture: weights are random and nothing is downloaded.",
    ),
    sets("language_model.lm_checkpoint", "init_from"),
    *under("language_model.config", _CONFIG),
    sets(
        "language_model.config_file",
        "",
        _config_file,
        "A JSON file of the config's keys, which wins over them.",
    ),
    sets("seed", "seed"),
    sets("train_ds.data_file", "data.path"),
    sets("train_ds.max_predictions_per_seq", "data.max_predictions"),
    sets("train_ds.batch_size", "batch.micro_size"),
    sets("train_ds.shuffle", "data.shuffle"),
    converts("train_ds.num_samples", "data.max_rows", rules.limit),
    sets("train_ds.num_workers", "data.workers"),
    sets("train_ds.drop_last", "data.drop_last"),
    *no_effect("train_ds.pin_memory", "Batches for a GPU are always pinned."),
    sets("nemo_path", "checkpoint.nemo_path"),
    *refused("tokenizer.*", "For raw text, run `megalith preprocess` and `megalith data to-hdf5` first.", ()),
]

HDF5 = Dialect(
    "NeMo's BERT from HDF5",
    [*trainer.OPTIONS, *under("model", _MODEL)],
    {
        **trainer.DEFAULTS,
        "data.kind": "hdf5",
        "data.drop_last": False,
        "model.family": "bert",
        "model.norm_position": "post",
        "model.norm_epsilon": 1e-12,
        "model.activation": "gelu",
        "model.scaled_init": False,
        # This job uses PyTorch's stock AdamW and loss scaler.
        "optimizer.weight_decay": 0.01,
        "optimizer.decay_all": True,
        "precision.growth_interval": 2000,
        "precision.hysteresis": 1,
    },
)
