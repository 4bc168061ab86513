"""The NeMo 1.16 fixtures, under our names."""

import torch
from safetensors.torch import load_file

from megalith.models import BertConfig, GptConfig, T5Config, build_model, load_weights
from megalith.models.renaming import interleave, rename
from tests.support import FIXTURES, golden

RULES = [
    (r"^(model\.(language_model\.)?|(enc_dec_model\.)+)", ""),
    (r"^decoder_embedding\.word_embeddings", None),
    (r"^(encoder_)?embedding\.word_embeddings", "embedding"),
    (r"^embedding\.tokentype_embeddings", "type_embedding"),
    (r"^embedding\.position_embeddings", "encoder.position_embedding"),
    (r"_embedding\.position_embeddings", ".position_embedding"),
    (r"_relative_position_embedding\.relative_position_embedding", ".relative_bias"),
    (r"(model\.)?layers\.", "blocks."),
    (r"(model\.)?final_layernorm", "norm"),
    (r"input_layernorm", "attention_norm"),
    (r"^(decoder.*)post_attention_layernorm", r"\1cross_attention_norm"),
    (r"post_(inter_)?attention_layernorm", "mlp_norm"),
    (r"self_attention", "attention"),
    (r"inter_attention", "cross_attention"),
    (r"query_key_value", "qkv"),
    (r"attention\.dense", "attention.output"),
    (r"dense_4h_to_h", "down"),
    (r"dense_h_to_4h_2", "up"),
    (r"^lm_head\.dense", "token_head.layers.0"),
    (r"^lm_head\.layernorm", "token_head.norm"),
    (r"^lm_head", "token_head.vocabulary"),
    (r"^tokens_head", "token_head"),
    (r"^pooler\.dense", "sentence_head.layers.0"),
    (r"^binary_head", "sentence_head.layers.1"),
]
SIZES = {"num_layers": 2, "hidden_size": 16, "num_heads": 4, "ffn_size": 32, "vocab_size": 32}
CONFIGS = {
    "bert": BertConfig(**SIZES, max_positions=8),
    "gpt": GptConfig(**SIZES, max_positions=8),
    "t5": T5Config(**SIZES, max_positions=8),
    "t5_hf_converted": T5Config(
        **SIZES,
        positions="relative",
        relative_buckets=8,
        relative_max_distance=16,
        norm="rmsnorm",
        activation="gelu",
        gated=True,
        bias=False,
        scale_attention=False,
        tie_embeddings=False,
        output_bias=False,
    ),
}


def fixture(name):
    """The model, and the inputs and outputs that NeMo recorded for it."""
    config = CONFIGS[name]
    rules = [*RULES, (r"dense_h_to_4h", "gate" if config.gated else "up")]
    if name == "gpt":
        rules.append((r"^encoder", "decoder"))
    weights = rename(load_file(FIXTURES / "models" / f"{name}.safetensors"), rules)
    if name == "t5_hf_converted":
        for key, tensor in weights.items():
            if parts := {"qkv": 3, "key_value": 2}.get(key.split(".")[-2]):
                weights[key] = interleave(tensor.chunk(parts), config.num_heads)
    model = build_model(config).eval()
    load_weights(model, weights)
    case = golden("models/expected.json")[name]
    return model, {key: torch.tensor(value) for key, value in (case["inputs"] | case["outputs"]).items()}
