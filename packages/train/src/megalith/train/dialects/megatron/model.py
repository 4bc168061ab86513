"""Megatron's flags for the architecture."""

import math
from typing import Any

from megalith.models import llama3_scaling, window_pattern
from megalith.train.dialects import rules
from megalith.train.dialects.megatron.experts import layer_pattern
from megalith.train.dialects.megatron.rows import (
    idle,
    integer,
    on,
    only_with,
    switches,
    unbuilt,
)
from megalith.train.dialects.option import (
    Given,
    Option,
    chooses,
    converts,
    pick,
    sets,
    switch,
    when,
)


def _swiglu(_: Any, given: Given) -> dict[str, Any]:
    # Megatron narrows a gated MLP to two thirds, to keep the parameter count.
    width = int(4 * integer(given.get("--hidden-size", 0)) * 2 / 3 / 64) * 64
    return {"model.activation": "silu", "model.gated": True, **({"model.ffn_size": width} if width else {})}


def position_kind(given: Given) -> str:
    """Returns Megatron's name for the kind of positions. Latent attention brings its own, by default YaRN."""
    if _LATENT in given and given.get("--position-embedding-type", "rope") in ("rope", "yarn", "none"):
        return str(given.get("--rope-type", "yarn"))
    if "--use-rotary-position-embeddings" in given:
        return "rope"
    return str(
        given.get(
            "--position-embedding-type", "none" if "--no-position-embedding" in given else "learned_absolute"
        )
    )


def _position_type(_: Any, given: Given) -> dict[str, Any]:
    """Translates the kind of positions. `yarn` becomes rotary positions with YaRN's scaling."""
    kind = pick(
        position_kind(given), rules.POSITIONS | {"yarn": "yarn", "absolute": "learned", "rotary": "rotary"}
    )
    if kind != "yarn":
        return {"model.positions": kind}
    factor = float(given.get("--rotary-scaling-factor", 1))
    above, below = (_yarn_correction(flag, given) for flag in _MSCALES)
    scaling = {
        "kind": "yarn",
        "factor": factor,
        "original_positions": 4096,
        "attention_factor": above / below,
    }
    return {
        "model.positions": "rotary",
        **{f"model.rotary_scaling.{name}": scaling[name] for name in scaling},
    }


def _yarn_correction(flag: str, given: Given) -> float:
    """Returns the factor by which YaRN, with that flag's mscale, sharpens attention."""
    factor = float(given.get("--rotary-scaling-factor", 1))
    return 0.1 * float(given.get(flag, _MSCALES[flag])) * math.log(max(factor, 1)) + 1


def _latent_attention(_: Any, given: Given) -> dict[str, Any]:
    """Translates the switch for latent attention, with its positions and YaRN's correction of the scale."""
    fields = _position_type(None, given) | {"model.latent.kv_rank": 32}
    if position_kind(given) == "yarn" and (correction := _yarn_correction("--mscale-all-dim", given)) != 1:
        width = integer(given.get("--qk-head-dim", 128)) + integer(given.get("--qk-pos-emb-head-dim", 64))
        fields["model.attention_scale"] = correction**2 / math.sqrt(max(width, 1))
    return fields


def _rope_type(value: Any, given: Given) -> dict[str, Any]:
    """Refuses a rope type of yarn without latent attention. It sets nothing itself."""
    if pick(value, {"rope": False, "yarn": True}) and _LATENT not in given:
        raise ValueError(f"without {_LATENT}, use --position-embedding-type yarn")
    return {}


def _window_layers(value: Any, given: Given) -> dict[str, Any]:
    """Translates a frequency or a pattern of layers into the blocks that have a sliding window."""
    is_local = layer_pattern(value, given, lambda number, frequency: (number + 1) % frequency > 0)
    if any(is_local) and rules.window(given["--window-size"]):
        return {"model.window_pattern": window_pattern(is_local)}
    return {"model.window": None}


def _llama3(_: Any, given: Given) -> dict[str, Any]:
    """Translates the switch for Llama 3's rotary scaling, with its factor."""
    return {
        f"model.rotary_scaling.{k}": v
        for k, v in llama3_scaling(given.get("--rope-scaling-factor", 8)).items()
    }


def _with_positions(kinds: str, options: list[Option]) -> list[Option]:
    reason = f"It is read only with {kinds.split()[0]} positions."
    return when(lambda given: position_kind(given) in kinds.split(), reason, options)


def _no_bias(_: Any, given: Given) -> dict[str, Any]:
    return {"model.bias": False, "model.activation": "gelu"}


_LATENT = "--multi-latent-attention"
_MSCALES = {"--mscale": 1, "--mscale-all-dim": 0}

_POSITIONS = [
    sets(
        "--position-embedding-type",
        "model.positions",
        _position_type,
        "learned_absolute, rope, yarn, relative, alibi or none.",
    ),
    *switches(
        sets(flag, "model.positions", _position_type)
        for flag in ("--use-rotary-position-embeddings", "--no-position-embedding")
    ),
    *when(
        lambda given: position_kind(given) != "relative",
        "Relative positions take any length.",
        [sets("--max-position-embeddings", "model.max_positions")],
    ),
    *_with_positions(
        "rope yarn rotary",
        [
            sets("--rotary-percent", "model.rotary_fraction"),
            sets("--rotary-base", "model.rotary_base"),
            sets("--rotary-seq-len-interpolation-factor", "model.rotary_interpolation"),
            switch(
                sets(
                    "--use-rope-scaling",
                    "model.rotary_scaling.kind",
                    _llama3,
                    "Llama 3's, from 8,192 positions.",
                )
            ),
            *only_with("use-rope-scaling", [sets("--rope-scaling-factor", "model.rotary_scaling.factor")]),
        ],
    ),
    *_with_positions(
        "yarn",
        [
            sets("--rotary-scaling-factor", "model.rotary_scaling.factor"),
            sets("--yarn-original-max-position-embeddings", "model.rotary_scaling.original_positions"),
            sets("--yarn-beta-fast", "model.rotary_scaling.fast_turns"),
            sets("--yarn-beta-slow", "model.rotary_scaling.slow_turns"),
            on("--yarn-correction-range-round-to-int", {"model.rotary_scaling.truncate": True}),
            on("--no-yarn-correction-range-round-to-int", {"model.rotary_scaling.truncate": False}),
            *(sets(flag, "model.rotary_scaling.attention_factor", lambda _, __: {}) for flag in _MSCALES),
        ],
    ),
    *_with_positions(
        "relative",
        [
            sets("--relative-attention-num-buckets", "model.relative_buckets"),
            sets("--relative-attention-max-distance", "model.relative_max_distance"),
        ],
    ),
    sets("--rope-type", "model.rotary_scaling.kind", _rope_type, "For latent attention: yarn, or rope."),
    *idle("rotary-interleaved", rules.SAME_PAIRS),
]

# The rotary flags come later, and override what latent attention starts from.
_LATENT_ATTENTION = [
    switch(
        sets(
            _LATENT,
            "model.latent.kv_rank model.positions model.attention_scale",
            _latent_attention,
            "Positions are rotary, with YaRN unless --rope-type is rope. --qk-layernorm norms the latents.",
        )
    ),
    *only_with(
        "multi-latent-attention",
        [
            sets("--q-lora-rank", "model.latent.query_rank"),
            sets("--kv-lora-rank", "model.latent.kv_rank"),
            sets("--qk-head-dim", "model.latent.key_size"),
            sets("--qk-pos-emb-head-dim", "model.latent.rotary_size"),
            sets("--v-head-dim", "model.latent.value_size"),
        ],
    ),
    *idle(
        "cache-mla-latents mla-down-proj-fusion", "It changes only how Megatron computes latent attention."
    ),
]

OPTIONS = [
    *(sets(flag, "model.num_layers") for flag in ("--num-layers", "--encoder-num-layers")),
    sets("--hidden-size", "model.hidden_size"),
    sets("--num-attention-heads", "model.num_heads"),
    *when(
        lambda given: _LATENT not in given,
        "Latent attention has sizes of its own.",
        [sets("--kv-channels", "model.head_size")],
    ),
    on("--group-query-attention", {"model.num_kv_heads": 1}),
    *only_with("group-query-attention", [sets("--num-query-groups", "model.num_kv_heads")]),
    switch(
        sets(
            "--disable-bias-linear",
            "model.bias model.activation",
            _no_bias,
            "With no bias to fuse, the GELU is exact.",
        )
    ),
    on("--add-qkv-bias", {"model.qkv_bias": True}),
    on("--no-bias-gelu-fusion", {"model.activation": "gelu"}),
    on("--openai-gelu", {"model.activation": "gelu_tanh"}),
    on("--squared-relu", {"model.activation": "squared_relu"}),
    switch(sets("--swiglu", "model.activation model.gated", _swiglu, "The MLP's default width becomes 8/3.")),
    sets("--ffn-hidden-size", "model.ffn_size"),
    chooses("--normalization", "model.norm", {"LayerNorm": "layernorm", "RMSNorm": "rmsnorm"}),
    *(sets(flag, "model.norm_epsilon") for flag in ("--norm-epsilon", "--layernorm-epsilon")),
    on("--apply-residual-connection-post-layernorm", {"model.norm_position": "stream"}),
    on("--qk-layernorm", {"model.qk_norm": True}),
    *_LATENT_ATTENTION,
    *_POSITIONS,
    on("--untie-embeddings-and-output-weights", {"model.tie_embeddings": False}),
    sets("--hidden-dropout", "model.hidden_dropout"),
    sets("--attention-dropout", "model.attention_dropout"),
    sets("--init-method-std", "model.init_std"),
    sets("--embedding-init-method-std", "model.embedding_init_std"),
    *idle("apply-layernorm-1p", "A scale kept as 1 + w trains alike, since Megatron decays no norm."),
    *idle("onnx-safe", "It only spells the same GELU differently."),
    *idle(
        "make-vocab-size-divisible-by padded-vocab-size no-pad-vocab-size disable-pad-vocab-size",
        rules.TRUE_VOCABULARY,
    ),
    *idle("use-cpu-initialization init-model-with-meta-device no-initialization", rules.SAME_INITIALISATION),
    *idle(
        "no-query-key-layer-scaling apply-query-key-layer-scaling attention-softmax-in-fp32",
        rules.SCALING_CANCELS,
    ),
    *unbuilt(
        "init-method-xavier-uniform", "Weights start from a normal distribution; set --init-method-std."
    ),
    *unbuilt("data-parallel-random-init", "Every replica starts from the same weights; remove it."),
]

GPT = [
    converts("--window-size", "model.window", rules.window, "LEFT,0."),
    *only_with(
        "window-size",
        [
            sets(
                "--window-attn-skip-freq",
                "model.window_pattern",
                _window_layers,
                "N makes every Nth layer global; or a pattern of 1 for the window and 0 for global.",
            )
        ],
    ),
]
BERT = [on("--bert-no-binary-head", {"model.sentence_head_layers": 0, "model.token_types": 0})]
T5 = [sets("--decoder-num-layers", "model.num_decoder_layers")]
