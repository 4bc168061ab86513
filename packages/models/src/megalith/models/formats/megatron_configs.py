"""Translates NeMo's model config and Megatron-LM's arguments to our config. An absent key has its default there."""

from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter

from ..architectures.common.local_layers import window_pattern
from ..config import ModelConfig
from ..config.limits import require

Settings = Mapping[str, Any]

OWN_KEY = "megalith"
"""The section, in an archive that we wrote, with the settings that NeMo has no key for."""
ACTIVATIONS = {
    "gelu": ("gelu", False),
    "squared-relu": ("squared_relu", False),
    "geglu": ("gelu", True),
    "reglu": ("relu", True),
    "swiglu": ("silu", True),
}
POSITIONS = {
    "learned_absolute": "learned",
    "rope": "rotary",
    "relative": "relative",
    "alibi": "alibi",
    "none": "none",
}
KEYS = {
    "num_layers": "num_layers",
    "hidden_size": "hidden_size",
    "num_attention_heads": "num_heads",
    "ffn_hidden_size": "ffn_size",
    "kv_channels": "head_size",
    "layernorm_epsilon": "norm_epsilon",
    "bias": "bias",
    "normalize_attention_scores": "scale_attention",
    "hidden_dropout": "hidden_dropout",
    "attention_dropout": "attention_dropout",
    "ffn_dropout": "ffn_dropout",
    "init_method_std": "init_std",
    "use_scaled_init_method": "scaled_init",
}
KEYS_BY_POSITIONS = {
    **{kind: {"max_position_embeddings": "max_positions"} for kind in ("learned", "alibi", "none")},
    "rotary": {
        "max_position_embeddings": "max_positions",
        "rotary_base": "rotary_base",
        "rotary_percentage": "rotary_fraction",
        "seq_len_interpolation_factor": "rotary_interpolation",
    },
    "relative": {
        "relative_attention_num_buckets": "relative_buckets",
        "relative_attention_max_distance": "relative_max_distance",
    },
}
_NORMS = {"layernorm": "layernorm", "layernorm1p": "layernorm", "rmsnorm": "rmsnorm"}
# Switches that change what a model computes, and leave no tensor that would give them away.
_UNSUPPORTED = (
    "headscale rotary_interleaved no_rope_freq mcore_customization_config "
    "apply_embedding_scaling multi_latent_attention num_experts "
    "use_mup qk_l2_norm quick_geglu activation_func_clamp_value glu_linear_offset"
)
# Megatron-LM's argument -> NeMo's key, where they differ.
_ARGUMENTS = {
    "model_parallel_size": "tensor_model_parallel_size",
    "encoder_num_layers": "num_layers",
    "norm_epsilon": "layernorm_epsilon",
    "add_bias_linear": "bias",
    "rotary_percent": "rotary_percentage",
    "rotary_seq_len_interpolation_factor": "seq_len_interpolation_factor",
}


def stack_settings(settings: Settings, stack: str = "encoder") -> dict[str, Any]:
    """Returns one stack's settings, without nulls. Only NeMo's T5 has a section for each stack."""
    return {
        key: value
        for part in (settings, settings.get(stack) or {})
        for key, value in part.items()
        if value is not None
    }


def config_from_nemo(family: str, settings: Settings) -> ModelConfig:
    """Returns our config, without its vocabulary size. Raises ValueError for what we cannot express."""
    top = stack_settings(settings)
    fields = _stack(top)
    if family == "t5":
        require(stack_settings(settings, "decoder"), relative_position_bias_self_attention_only=True)
        if OWN_KEY not in top:  # Our archives keep two equal tables, so that their positions can differ.
            require(top, share_token_embeddings=True)
        decoder = _stack(stack_settings(settings, "decoder"))
        free = ("num_layers", "init_std", "hidden_dropout", "attention_dropout", "ffn_dropout")
        if unlike := [
            key for key in fields | decoder if key not in free and fields.get(key) != decoder.get(key)
        ]:
            raise ValueError(f"its encoder and decoder differ in {', '.join(unlike)}, which is not supported")
        if decoder["num_layers"] != fields["num_layers"]:
            fields["num_decoder_layers"] = decoder["num_layers"]
        fields["tie_embeddings"] = top.get("share_decoder_tokens_head_embeddings", True)
        # Before each stack had a section of its own, only a tied head had a bias.
        fields["output_bias"] = top.get("tokens_head_bias", "encoder" in top or fields["tie_embeddings"])
    else:
        fields["tie_embeddings"] = top.get("share_embeddings_and_output_weights", True)
    if family == "bert":
        require(top, openai_gelu=False)  # It would reach the masked-token head too.
        fields["token_types"] = fields["sentence_head_layers"] = 2 if top.get("bert_binary_head", True) else 0
    return TypeAdapter(ModelConfig).validate_python({**fields, **top.get(OWN_KEY, {}), "family": family})


def nemo_settings(arguments: Settings) -> dict[str, Any]:
    """Returns Megatron-LM's arguments under NeMo's keys."""
    given = {_ARGUMENTS.get(key, key): value for key, value in arguments.items() if value is not None}
    norm = str(given.get("normalization", "layernorm")).lower()
    activations = {"swiglu": "swiglu", "squared_relu": "squared-relu"}
    return given | {
        "activation": next((name for flag, name in activations.items() if given.get(flag)), "gelu"),
        "bias_gelu_fusion": given.get("bias_gelu_fusion", False),
        "normalization": norm,
        "layernorm_zero_centered_gamma": given.get("apply_layernorm_1p")
        or given.get("layernorm_zero_centered_gamma"),
        "num_query_groups": given.get("num_query_groups") if given.get("group_query_attention") else None,
        "position_embedding_type": "rope"
        if given.get("use_rotary_position_embeddings")
        else given.get("position_embedding_type"),
        "share_embeddings_and_output_weights": not given.get("untie_embeddings_and_output_weights"),
        "decoder": {"num_layers": given.get("decoder_num_layers") or given.get("num_layers")},
    }


def has_centred_norms(settings: Settings) -> bool:
    """Returns whether the norms' weights are stored less 1."""
    top = stack_settings(settings)
    return top.get("normalization") == "layernorm1p" or bool(top.get("layernorm_zero_centered_gamma"))


def most_padding(settings: Settings) -> int:
    """Returns the most rows that may pad the vocabulary.

    It is generous, since a checkpoint that has been split anew keeps the padding of its first split.
    """
    tokenizer, data = settings.get("tokenizer") or {}, settings.get("data") or {}
    has_further_tokens = tokenizer.get("additional_special_tokens") or data.get("dataset_type") == "ul2"
    if has_further_tokens or settings.get("override_vocab_size"):
        return 0
    multiple = max(128, int(settings.get("make_vocab_size_divisible_by") or 0))
    return multiple * max(8, int(settings.get("tensor_model_parallel_size") or 0))


def _stack(settings: Settings) -> dict[str, Any]:
    """Returns our config's fields for one stack of blocks."""
    require(settings, transformer_block_type="pre_ln", arch="transformer", attention_type="multihead")
    require(settings, num_moe_experts=1, softmax_type="vanilla")
    require({key: value for key, value in settings.items() if value}, **dict.fromkeys(_UNSUPPORTED.split()))
    positions = _pick(settings, "position_embedding_type", POSITIONS)
    name = settings.get("activation", "gelu").removeprefix("fast-")
    activation, gated = _pick({"activation": name}, "activation", ACTIVATIONS)
    fused = settings.get(
        "bias_gelu_fusion", settings.get("bias_activation_fusion", settings.get("bias", True))
    )
    if settings.get("openai_gelu") or (activation == "gelu" and fused):
        activation = "gelu_tanh"
    is_stretched = settings.get("use_rope_scaling") or settings.get("scale_positional_embedding")
    keys = KEYS | KEYS_BY_POSITIONS[positions] | {"num_query_groups": "num_kv_heads"}
    return {
        **{field: settings[key] for key, field in keys.items() if key in settings},
        **{KEYS[key]: settings[key] for key in ("num_layers", "hidden_size", "num_attention_heads")},
        "positions": positions,
        "norm": _pick(settings, "normalization", _NORMS),
        "activation": activation,
        "gated": gated,
        "scale_by_layer": scales_by_layer(settings),
        "qk_norm": bool(settings.get("qk_layernorm")),
        "qkv_bias": not settings.get("bias", True)
        and bool(settings.get("qkv_bias") or settings.get("add_qkv_bias")),
        **({"norm_position": "stream"} if settings.get("apply_residual_connection_post_layernorm") else {}),
        **_window(settings),
        **(
            {"rotary_scaling": llama3_scaling(settings.get("rope_scaling_factor", 8))} if is_stretched else {}
        ),
    }


def _window(settings: Settings) -> dict[str, Any]:
    """Returns the fields of a sliding window. `window_attn_skip_freq` is a period of global layers, or a list."""
    is_local = settings.get("window_attn_skip_freq") or [True]
    if isinstance(is_local, int):
        is_local = [(number + 1) % is_local > 0 for number in range(settings["num_layers"])]
    if not (settings.get("window_size") and any(is_local)):
        return {}
    return {"window": settings["window_size"][0] + 1, "window_pattern": window_pattern(is_local)}


def scales_by_layer(settings: Settings) -> bool:
    """Returns whether NeMo's layer scaling changes the result.

    NeMo divides scaled scores by the layer's number, and then multiplies all of the softmax's input by it, so it
    cancels unless there is a position bias or the scores are unscaled.
    """
    has_bias = str(settings.get("position_embedding_type")).lower() in ("relative", "alibi")
    is_nemos = not any(
        settings.get(key) for key in ("mcore_gpt", "mcore_bert", "mcore_t5", "use_flash_attention")
    )
    is_left_over = has_bias or not settings.get("normalize_attention_scores", True)
    return is_nemos and is_left_over and bool(settings.get("apply_query_key_layer_scaling", True))


def llama3_scaling(factor: Any) -> dict[str, Any]:
    """Returns the fields of Llama 3's rotary scaling, as Megatron and NeMo fix them."""
    return {"kind": "llama3", "factor": factor, "original_positions": 8192}


def _pick(settings: Settings, key: str, choices: Mapping[str, Any]) -> Any:
    """Returns what a key's value stands for among the choices, of which the first is the default."""
    value = str(settings.get(key, next(iter(choices)))).lower()
    if value not in choices:
        raise ValueError(f"its {key} is {value!r}; {', '.join(choices)} are supported")
    return choices[value]
