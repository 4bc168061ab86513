"""Hugging Face's config.json, translated. An absent key takes the default that transformers gives it."""

from collections.abc import Callable, Mapping
from typing import Any

from ..config import BertConfig, GptConfig, ModelConfig, T5Config
from .stored import require

Settings = Mapping[str, Any]
TensorNames = Callable[[], set[str]]

_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "relu2": "squared_relu",
    "silu": "silu",
    "swish": "silu",
}


def config_from_hf(settings: Settings, tensor_names: TensorNames) -> ModelConfig:
    """Raises ValueError for what we cannot express. Only the weights can tell which heads a model has."""
    require(settings, quantization_config=None, add_cross_attention=False)
    match settings.get("model_type"):
        case "bert" | "megatron-bert":
            return _bert(settings, tensor_names)
        case "t5":
            return _t5(settings, tensor_names)
        case "gpt2":
            return _gpt2(settings)
        case "llama" | "mistral":
            return _llama(settings)
        case other:
            raise ValueError(
                f"its model_type is {other!r}; bert, megatron-bert, gpt2, llama, mistral and t5 can be read"
            )


def _activation(name: str) -> Any:
    if name not in _ACTIVATIONS:
        raise ValueError(f"its activation is {name!r}; {', '.join(_ACTIVATIONS)} are supported")
    return _ACTIVATIONS[name]


def _common_keys(settings: Settings) -> dict[str, Any]:
    """What BERT and Llama spell alike."""
    return {
        "num_layers": settings["num_hidden_layers"],
        "hidden_size": settings["hidden_size"],
        "num_heads": settings["num_attention_heads"],
        "ffn_size": settings["intermediate_size"],
        "vocab_size": settings["vocab_size"],
        "init_std": settings.get("initializer_range", 0.02),
        "scaled_init": False,
    }


def _bert(settings: Settings, tensor_names: TensorNames) -> BertConfig:
    require(settings, position_embedding_type="absolute", is_decoder=False)
    activation = _activation(settings.get("hidden_act", "gelu"))
    if settings["model_type"] != "bert" and not activation.startswith("gelu"):
        require(settings, hidden_act="gelu")  # The head of a pre-norm BERT has no other.
    return BertConfig(
        **_common_keys(settings),
        max_positions=settings.get("max_position_embeddings", 512),
        token_types=settings.get("type_vocab_size", 2),
        norm_position="post" if settings["model_type"] == "bert" else "pre",
        norm_epsilon=settings.get("layer_norm_eps", 1e-12),
        activation=activation,
        tie_embeddings=settings.get("tie_word_embeddings", True),
        hidden_dropout=settings.get("hidden_dropout_prob", 0.1),
        attention_dropout=settings.get("attention_probs_dropout_prob", 0.1),
        sentence_head_layers=2 if "cls.seq_relationship.weight" in tensor_names() else 0,
    )


def _t5(settings: Settings, tensor_names: TensorNames) -> T5Config:
    projection = settings.get("feed_forward_proj", "relu")
    dropout = settings.get("dropout_rate", 0.1)
    tied = settings.get("tie_word_embeddings", True)
    scaled = settings.get("scale_decoder_outputs", tied)
    if tied and not scaled:  # Transformers 5 calls every T5 tied, and saves the head of one that is not.
        tied = "lm_head.weight" not in tensor_names()
    return T5Config(
        num_layers=settings["num_layers"],
        num_decoder_layers=settings.get("num_decoder_layers"),
        hidden_size=settings["d_model"],
        num_heads=settings["num_heads"],
        head_size=settings["d_kv"],
        ffn_size=settings["d_ff"],
        vocab_size=settings["vocab_size"],
        positions="relative",
        relative_buckets=settings.get("relative_attention_num_buckets", 32),
        relative_max_distance=settings.get("relative_attention_max_distance", 128),
        norm="rmsnorm",
        norm_epsilon=settings.get("layer_norm_epsilon", 1e-6),
        activation=_activation(
            "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
        ),
        gated=projection.startswith("gated-"),
        bias=False,
        scale_attention=False,
        tie_embeddings=tied,
        hidden_dropout=dropout,
        attention_dropout=dropout,
        ffn_dropout=dropout,
        final_dropout=True,
        output_bias=False,
        scale_output=scaled,
        decoder_start_id=settings.get("decoder_start_token_id") or 0,
    )


def _gpt2(settings: Settings) -> GptConfig:
    require(settings, scale_attn_by_inverse_layer_idx=False)
    return GptConfig(
        num_layers=settings["n_layer"],
        hidden_size=settings["n_embd"],
        num_heads=settings["n_head"],
        ffn_size=settings.get("n_inner"),
        vocab_size=settings["vocab_size"],
        max_positions=settings.get("n_positions", 1024),
        norm_epsilon=settings.get("layer_norm_epsilon", 1e-5),
        activation=_activation(settings.get("activation_function", "gelu_new")),
        scale_attention=settings.get("scale_attn_weights", True),
        tie_embeddings=settings.get("tie_word_embeddings", True),
        hidden_dropout=settings.get("resid_pdrop", 0.1),
        attention_dropout=settings.get("attn_pdrop", 0.1),
        init_std=settings.get("initializer_range", 0.02),
    )


def _llama(settings: Settings) -> GptConfig:
    bias = settings.get("attention_bias", False)
    if settings.get("mlp_bias", False) != bias:
        raise ValueError("models whose attention_bias and mlp_bias differ are not supported")
    rope = settings.get("rope_scaling") or settings.get("rope_parameters") or {}
    scaling = rope.get("rope_type", rope.get("type", "default"))
    if scaling not in ("default", "linear"):
        raise ValueError(f"its rotary scaling is {scaling!r}; only plain and linear scaling are supported")
    longest = settings.get("max_position_embeddings", 2048)
    return GptConfig(
        **_common_keys(settings),
        num_kv_heads=settings.get("num_key_value_heads"),
        head_size=settings.get("head_dim"),
        positions="rotary",
        # Up to its width, a sliding window is plain causal attention.
        max_positions=min(longest, settings.get("sliding_window") or longest),
        rotary_base=rope.get("rope_theta", settings.get("rope_theta", 10000)),
        rotary_interpolation=rope["factor"] if scaling == "linear" else 1.0,
        norm="rmsnorm",
        norm_epsilon=settings.get("rms_norm_eps", 1e-6),
        activation=_activation(settings.get("hidden_act", "silu")),
        gated=True,
        bias=bias,
        tie_embeddings=settings.get("tie_word_embeddings", False),
        hidden_dropout=0.0,
        attention_dropout=settings.get("attention_dropout", 0.0),
    )
