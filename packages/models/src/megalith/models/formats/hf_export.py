"""Writes a model as one of transformers' Bert, MegatronBert, GPT2, Llama and T5."""

import logging
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..config import BertConfig, GptConfig, ModelConfig, T5Config
from ..errors import ModelError
from ..lazy import LazyTensor, LazyWeights, Tensors, as_lazy
from . import hf_names
from .renaming import rename, transpose_rows, zeros
from .stored import departures

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger(__name__)

_ACTIVATIONS = {"gelu_tanh": "gelu_new", "squared_relu": "relu2"}


def hf_problem(config: ModelConfig) -> str | None:
    """Why transformers has no such architecture; None if it has."""
    if isinstance(config, BertConfig):
        target = "Bert" if config.norm_position == "post" else "MegatronBert"
        found = bert_departures(config) + departures(config, token_head_layers=1, sentence_head_layers=(0, 2))
        if target == "MegatronBert":
            found += departures(config, activation=("gelu", "gelu_tanh"))
    elif isinstance(config, T5Config):
        target = "T5"
        found = departures(config, positions="relative", norm="rmsnorm", norm_position="pre", bias=False)
        found += departures(config, output_bias=False, kv_heads=config.num_heads)
        if config.scale_output:
            found += departures(config, tie_embeddings=True)
    elif config.positions == "rotary":
        target = "Llama"
        found = departures(config, norm="rmsnorm", norm_position="pre", gated=True, scale_attention=True)
        found += departures(config, rotary_fraction=1, moe=None)
    else:
        target = "GPT2"
        found = _classic_departures(config) + departures(config, norm_position="pre", moe=None)
    return f"transformers' {target} cannot express this model: {'; '.join(found)}" if found else None


def save_hf_model(
    config: ModelConfig,
    weights: Mapping[str, "Tensor"],
    folder: str | os.PathLike[str],
    token_ids: Mapping[str, int | None] | None = None,
) -> None:
    """Writes model.safetensors and config.json. `token_ids` has any of `bos`, `eos` and `pad`."""
    from ..weights import check_weights, write_folder

    if problem := hf_problem(config):
        raise ModelError(problem)
    tensors = as_lazy(weights)
    check_weights(config, LazyWeights(tensors))
    if isinstance(config, BertConfig):
        settings, tensors = bert_settings(config), bert_tensors(config, tensors)
        if config.norm_position == "pre" and config.activation == "gelu_tanh":
            logger.warning(
                "transformers' MegatronBert has one GELU for its blocks and its masked-token head, where this "
                "model has two forms. Hidden states are the same there, and masked-token logits differ slightly."
            )
    elif isinstance(config, T5Config):
        settings, tensors = _t5_settings(config), _t5_tensors(config, tensors)
    elif config.positions == "rotary":
        settings, tensors = _llama_settings(config), rename(_unfuse(config, tensors), hf_names.LLAMA)
    else:
        settings, tensors = _gpt2_settings(config), _gpt2_tensors(config, tensors)
    ids = {f"{role}_token_id": (token_ids or {}).get(role) for role in ("bos", "eos", "pad")}
    write_folder(settings | ids, LazyWeights(tensors), folder)


def bert_departures(config: ModelConfig) -> list[str]:
    return _classic_departures(config) + departures(config, scale_attention=True)


def bert_settings(config: BertConfig) -> dict[str, Any]:
    is_post_norm = config.norm_position == "post"
    heads = "ForPreTraining" if config.sentence_head_layers else "ForMaskedLM"
    return {
        "model_type": "bert" if is_post_norm else "megatron-bert",
        "architectures": [("Bert" if is_post_norm else "MegatronBert") + heads],
        **_common_keys(config),
        "type_vocab_size": config.token_types or 2,
        "layer_norm_eps": config.norm_epsilon,
        "hidden_dropout_prob": config.hidden_dropout,
        "attention_probs_dropout_prob": config.attention_dropout,
    }


def bert_tensors(config: BertConfig, tensors: Tensors) -> Tensors:
    tensors = _unfuse(config, tensors)
    tensors.setdefault("type_embedding.weight", zeros(2, config.hidden_size))
    if not config.tie_embeddings:  # Untied, the bias is two parameters there.
        tensors["cls.predictions.decoder.bias"] = tensors["token_head.vocabulary.bias"]
    return rename(
        tensors,
        [*(hf_names.POST_NORMS if config.norm_position == "post" else hf_names.PRE_NORMS), *hf_names.BERT],
    )


def _classic_departures(config: ModelConfig) -> list[str]:
    found = departures(config, positions="learned", norm="layernorm", gated=False, bias=True)
    return found + departures(
        config, kv_heads=config.num_heads, head_width=config.hidden_size / config.num_heads
    )


def _activation(config: ModelConfig) -> str:
    return _ACTIVATIONS.get(config.activation, config.activation)


def _common_keys(config: ModelConfig) -> dict[str, Any]:
    """What BERT and Llama spell alike."""
    return {
        "num_hidden_layers": config.num_layers,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_heads,
        "intermediate_size": config.ffn_width,
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.max_positions,
        "hidden_act": _activation(config),
        "tie_word_embeddings": config.tie_embeddings,
        "initializer_range": config.init_std,
    }


def _llama_settings(config: GptConfig) -> dict[str, Any]:
    stretch = config.rotary_interpolation
    return {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        **_common_keys(config),
        "num_key_value_heads": config.kv_heads,
        "head_dim": config.head_width,
        "rope_theta": float(config.rotary_base),
        "rope_scaling": None if stretch == 1 else {"rope_type": "linear", "factor": stretch},
        "rms_norm_eps": config.norm_epsilon,
        "attention_bias": config.bias,
        "mlp_bias": config.bias,
        "attention_dropout": config.attention_dropout,
    }


def _gpt2_settings(config: GptConfig) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_layer": config.num_layers,
        "n_embd": config.hidden_size,
        "n_head": config.num_heads,
        "n_inner": config.ffn_size,
        "vocab_size": config.vocab_size,
        "n_positions": config.max_positions,
        "layer_norm_epsilon": config.norm_epsilon,
        "activation_function": _activation(config),
        "scale_attn_weights": config.scale_attention,
        "tie_word_embeddings": config.tie_embeddings,
        "resid_pdrop": config.hidden_dropout,
        "embd_pdrop": config.hidden_dropout,
        "attn_pdrop": config.attention_dropout,
        "initializer_range": config.init_std,
    }


def _gpt2_tensors(config: GptConfig, tensors: Tensors) -> Tensors:
    converted = {}
    for name, tensor in tensors.items():
        if ".qkv." in name:
            tensor = transpose_rows(tensor, 1, config.num_heads, 3)
        converted[name] = tensor.transposed() if ".blocks." in name else tensor
    return rename(converted, hf_names.GPT2)


def _t5_settings(config: T5Config) -> dict[str, Any]:
    # There, gated-gelu means the approximation, so the exact form goes by another of its names.
    gated_gelus = {"gelu_tanh": "gelu", "gelu": "gelu_python"}
    gated = f"gated-{gated_gelus.get(config.activation, _activation(config))}"
    return {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        "is_encoder_decoder": True,
        "num_layers": config.num_layers,
        "num_decoder_layers": config.decoder_layers,
        "d_model": config.hidden_size,
        "num_heads": config.num_heads,
        "d_kv": config.head_width,
        "d_ff": config.ffn_width,
        "vocab_size": config.vocab_size,
        "relative_attention_num_buckets": config.relative_buckets,
        "relative_attention_max_distance": config.relative_max_distance,
        "layer_norm_epsilon": config.norm_epsilon,
        "feed_forward_proj": gated if config.gated else _activation(config),
        "dropout_rate": config.hidden_dropout,
        "tie_word_embeddings": config.scale_output,  # There, this one switch does both.
        "decoder_start_token_id": config.decoder_start_id,
    }


def _t5_tensors(config: T5Config, tensors: Tensors) -> Tensors:
    tensors = _unfuse(config, tensors)
    if config.scale_attention:  # There, scores are never scaled, so the queries are.
        for name in [name for name in tensors if name.endswith((".q.weight", ".query.weight"))]:
            tensors[name] = tensors[name].then(lambda weight: weight.float() * config.head_width**-0.5)
    if not config.scale_output:
        tensors.setdefault("token_head.weight", tensors["embedding.weight"])
    return rename(tensors, [*hf_names.T5, *([(r"\.wi\.", ".wi_1.")] if config.gated else [])])


def _unfuse(config: ModelConfig, tensors: Tensors) -> Tensors:
    """Cuts fused projections into modules named q, k and v."""
    # Each part's first head within a key-value group, and its number of heads.
    queries = config.num_heads // config.kv_heads
    parts = {
        ".qkv.": {"q": (0, queries), "k": (queries, 1), "v": (queries + 1, 1)},
        ".key_value.": {"k": (0, 1), "v": (1, 1)},
    }
    separate = {}
    for name, tensor in tensors.items():
        if fused := next((module for module in parts if module in name), None):
            for letter, heads in parts[fused].items():
                separate[name.replace(fused, f".{letter}.")] = _heads_of_each_group(config, tensor, *heads)
        else:
            separate[name] = tensor
    return separate


def _heads_of_each_group(config: ModelConfig, fused: LazyTensor, first: int, count: int) -> LazyTensor:
    groups, width = config.kv_heads, config.head_width
    return fused.then(
        lambda rows: rows.unflatten(0, (groups, -1, width)).narrow(1, first, count).flatten(0, 2),
        (groups * count * width, *fused.shape[1:]),
    )
