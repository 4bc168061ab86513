"""The keys that shape a stack of blocks: in `model`, or for T5 in `model.encoder` and `model.decoder`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from megalith.models import llama3_scaling, scales_by_layer
from megalith.train.config.fields import flatten
from megalith.train.dialects import rules
from megalith.train.dialects.option import (
    Given,
    Option,
    no_effect,
    pick,
    refused,
    sets,
    switch,
    under,
    when,
    with_switch,
)

_NORMS = {"layernorm": "layernorm", "layernorm1p": "layernorm", "rmsnorm": "rmsnorm"}
_BLOCKS = {
    "pre_ln": {"model.norm_position": "pre"},
    "post_ln": {"model.norm_position": "post", "model.embedding_norm": False},
}
_GELU_FORMS = ("bias_activation_fusion", "bias_gelu_fusion", "openai_gelu")


def is_core(given: Given) -> bool:
    return any(given.get(f"model.mcore_{family}") for family in ("gpt", "bert", "t5"))


def _own(section: str, given: Given) -> dict[str, Any]:
    """Returns the keys directly in `model` and in the stack's section, by their last parts. The stack's win."""
    levels = dict.fromkeys(("model", section))
    return {
        key.rpartition(".")[2]: given[key]
        for level in levels
        for key in given
        if key.rpartition(".")[0] == level
    }


def _activation(section: str, is_read: Callable[[Given], Any], _: Any, given: Given) -> dict[str, Any]:
    """Translates the activation. As in NeMo, a fused or OpenAI GELU is the tanh approximation."""
    own = _own(section, given)
    activation, gated = pick(own.get("activation", "gelu") if is_read(given) else "gelu", rules.ACTIVATIONS)
    approximate = own.get("bias_gelu_fusion", own.get("bias_activation_fusion", True)) or own.get(
        "openai_gelu"
    )
    return {
        "model.activation": "gelu_tanh" if activation == "gelu" and approximate else activation,
        "model.gated": gated,
    }


def _centring(value: Any, given: Given) -> dict[str, Any]:
    """Translates zero-centred norm weights, which matter only if weight decay applies to norms."""
    return (
        {"optimizer.centred_norms": True} if value and given.get("model.do_layer_norm_weight_decay") else {}
    )


def _norm(value: Any, given: Given) -> dict[str, Any]:
    return {"model.norm": pick(value, _NORMS), **_centring(str(value).lower() == "layernorm1p", given)}


def _scaling(section: str, _: Any, given: Given) -> dict[str, Any]:
    """Translates how attention scores are scaled. Megatron Core's model does not read these keys."""
    own = _own(section, given)
    if is_core(given):
        return {}
    return {
        "model.scale_attention": own.get("normalize_attention_scores", True),
        "model.scale_by_layer": scales_by_layer(own),
    }


def _positions(section: str, value: Any, given: Given) -> dict[str, Any]:
    """Translates the kind of positions, and with a position bias also the scaling of attention scores."""
    kind = pick(value, rules.POSITIONS)
    if kind == "alibi" and is_core(given):
        raise ValueError(
            "Megatron Core has no ALiBi, and would give no positions at all; switch it off, or use none"
        )
    return {
        "model.positions": kind,
        **(_scaling(section, value, given) if kind in ("alibi", "relative") else {}),
    }


def position_kind(section: str, given: Given) -> str:
    return str(_own(section, given).get("position_embedding_type", "learned_absolute")).lower()


def stack(section: str, reads: Callable[[str, Given], str | None] = lambda _, __: None) -> list[Option]:
    """Returns the options of one stack of blocks, whose keys are in `section`.

    `reads(key, given)` returns the reason why this model does not read a key, or None if it does.
    """

    def with_positions(kind: str, options: list[Option]) -> list[Option]:
        """Marks options as read only with that kind of positions."""
        return when(
            lambda given: position_kind(section, given) == kind,
            f"It is read only with {kind} positions.",
            options,
        )

    def unread(option: Option, given: Given) -> str | None:
        return reads(option.key, given) or (option.unread and option.unread(given))

    activation = partial(_activation, section, lambda given: not reads("activation", given))
    nemos_own = [
        sets(
            "attention_type",
            "model.num_kv_heads",
            lambda kind, _: pick(kind, {"multihead": {}, "multiquery": {"model.num_kv_heads": 1}}),
            "multihead, or multiquery for one.",
        ),
        sets("ffn_dropout", "model.ffn_dropout"),
        sets(
            "normalize_attention_scores",
            "model.scale_attention model.scale_by_layer",
            partial(_scaling, section),
        ),
        *refused("headscale", "The block has no such scaling; set it to false."),
    ]
    options = [
        sets("num_layers", "model.num_layers"),
        sets("hidden_size", "model.hidden_size"),
        sets("ffn_hidden_size", "model.ffn_size"),
        sets("num_attention_heads", "model.num_heads"),
        *when(lambda given: not is_core(given), "Megatron Core's model does not read it.", nemos_own),
        sets("num_query_groups", "model.num_kv_heads"),
        sets("kv_channels", "model.head_size"),
        sets("hidden_dropout", "model.hidden_dropout"),
        sets("attention_dropout", "model.attention_dropout"),
        sets("init_method_std", "model.init_std"),
        sets("use_scaled_init_method", "model.scaled_init"),
        sets("layernorm_epsilon", "model.norm_epsilon"),
        sets("normalization", "model.norm optimizer.centred_norms", _norm, f"One of {', '.join(_NORMS)}."),
        switch(sets("layernorm_zero_centered_gamma", "optimizer.centred_norms", _centring)),
        sets(
            "transformer_block_type",
            "model.norm_position model.embedding_norm",
            lambda kind, _: pick(kind, _BLOCKS),
            "pre_ln or post_ln.",
        ),
        sets("bias", "model.bias"),
        sets("qkv_bias", "model.qkv_bias"),
        sets("qk_layernorm", "model.qk_norm"),
        sets(
            "activation",
            "model.activation model.gated",
            activation,
            f"One of {', '.join(rules.ACTIVATIONS)}.",
        ),
        *(
            sets(key, "model.activation", activation, "True selects GELU's tanh approximation.")
            for key in _GELU_FORMS
        ),
        sets(
            "position_embedding_type",
            "model.positions",
            partial(_positions, section),
            f"One of {', '.join(rules.POSITIONS)}.",
        ),
        *when(
            lambda given: scales_by_layer(_own(section, given)),
            "Unless scores are unscaled or have a position bias, it cancels out.",
            [sets("apply_query_key_layer_scaling", "model.scale_by_layer", partial(_scaling, section))],
        ),
        *with_positions(
            "rope",
            [
                sets("rotary_percentage", "model.rotary_fraction"),
                sets("rotary_base", "model.rotary_base"),
                sets("seq_len_interpolation_factor", "model.rotary_interpolation"),
                switch(
                    sets(
                        "scale_positional_embedding",
                        "model.rotary_scaling.kind",
                        _llama3,
                        "Llama 3's, from 8,192 positions.",
                    )
                ),
                *with_switch(
                    "model.scale_positional_embedding", [sets("scale_factor", "model.rotary_scaling.factor")]
                ),
            ],
        ),
        *with_positions(
            "relative",
            [
                sets("relative_attention_num_buckets", "model.relative_buckets"),
                sets("relative_attention_max_distance", "model.relative_max_distance"),
                *refused(
                    "relative_position_bias_self_attention_only",
                    "Cross-attention has no position bias; set it to true.",
                    (True,),
                ),
            ],
        ),
        *no_effect("rotary_interleaved", rules.SAME_PAIRS),
        *no_effect(
            "megatron_legacy",
            "It only orders the rows of a fused matrix, which all start from the same distribution.",
        ),
        *no_effect("onnx_safe", "It only spells the same GELU differently."),
        *no_effect(
            "persist_layer_norm bias_dropout_add_fusion masked_softmax_fusion use_flash_attention",
            rules.FUSED_BY_TORCH,
        ),
    ]
    return under(section, (replace(option, unread=partial(unread, option)) for option in options))


def _llama3(value: Any, _: Given) -> dict[str, Any]:
    return flatten(llama3_scaling(8), "model.rotary_scaling.") if rules.truth(value) else {}


def limit_row(section: str) -> Option:
    """Returns the option `max_position_embeddings` for the stack in that section."""

    def rule(value: Any, given: Given) -> dict[str, Any]:
        """Returns the number of positions. Only a learned table limits the sequence length in NeMo."""
        length = given.get("model.data.seq_length", given.get("model.encoder_seq_length", value))
        if position_kind(section, given) != "learned_absolute":  # Then nothing holds upstream to it.
            return {"model.max_positions": max(value, length)}
        return {
            "model.max_positions": given.get("model.encoder_seq_length", value)
            if given.get("model.mcore_gpt")
            else value
        }

    row = sets(
        "model.max_position_embeddings",
        "model.max_positions",
        rule,
        "With mcore_gpt, a learned table has encoder_seq_length rows.",
    )
    return when(
        lambda given: position_kind(section, given) != "relative",
        "Relative positions take any length.",
        [row],
    )[0]
