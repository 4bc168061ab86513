"""Hugging Face's tensors under our names and in our layout."""

from collections.abc import Mapping

from ..config import BertConfig, ModelConfig
from ..lazy import LazyTensor
from .renaming import Rules, concatenate, rename, transpose_rows

_BERT: Rules = [
    (r"^bert\.", ""),
    (r"^embeddings\.(position_ids|token_type_ids)$", None),
    (r"\.gamma$", ".weight"),
    (r"\.beta$", ".bias"),
    (r"^embeddings\.word_embeddings", "embedding"),
    (r"^embeddings\.token_type_embeddings", "type_embedding"),
    (r"^embeddings\.position_embeddings", "encoder.position_embedding"),
    (r"^embeddings\.LayerNorm", "encoder.norm"),
    (r"^encoder\.layer\.", "encoder.blocks."),
    (r"attention\.self\.(q|k|v)\w+", r"attention.\1"),
    (r"attention\.output\.dense", "attention.output"),
    (r"attention\.output\.LayerNorm", "attention_norm"),
    (r"intermediate\.dense", "mlp.up"),
    (r"output\.dense", "mlp.down"),
    (r"output\.LayerNorm", "mlp_norm"),
    (r"^cls\.predictions\.transform\.dense", "token_head.layers.0"),
    (r"^cls\.predictions\.transform\.LayerNorm", "token_head.norm"),
    (r"^cls\.predictions(\.decoder)?", "token_head.vocabulary"),
    (r"^pooler\.dense", "sentence_head.layers.0"),
    (r"^cls\.seq_relationship", "sentence_head.layers.1"),
]
_MEGATRON_BERT: Rules = [
    *_BERT,
    (r"^encoder\.ln", "encoder.norm"),
    (r"attention\.ln", "attention_norm"),
    (r"\.ln\.", ".mlp_norm."),
]
_T5: Rules = [
    # Early checkpoints hold this table, which nothing ever read.
    (r"EncDecAttention\.relative_attention_bias", None),
    (r"^(shared|(en|de)coder\.embed_tokens)", "embedding"),
    (r"block\.0\.layer\.0\.SelfAttention\.relative_attention_bias", "relative_bias"),
    (r"final_layer_norm", "norm"),
    (r"\.block\.", ".blocks."),
    (r"layer\.0\.layer_norm", "attention_norm"),
    (r"^(decoder.*)layer\.1\.layer_norm", r"\1cross_attention_norm"),
    (r"layer\.\d\.layer_norm", "mlp_norm"),
    (r"layer\.0\.SelfAttention", "attention"),
    (r"layer\.1\.EncDecAttention", "cross_attention"),
    (r"cross_attention\.q\.", "cross_attention.query."),
    (r"attention\.o\.", "attention.output."),
    (r"layer\.\d\.DenseReluDense\.wi_0", "mlp.gate"),
    (r"layer\.\d\.DenseReluDense\.wi(_1)?", "mlp.up"),
    (r"layer\.\d\.DenseReluDense\.wo", "mlp.down"),
    (r"^lm_head", "token_head"),
]
_GPT2: Rules = [
    (r"^transformer\.", ""),
    (r"\.attn\.(masked_)?bias$", None),
    (r"^wte", "embedding"),
    (r"^wpe", "decoder.position_embedding"),
    (r"^ln_f", "decoder.norm"),
    (r"^h\.", "decoder.blocks."),
    (r"ln_1", "attention_norm"),
    (r"ln_2", "mlp_norm"),
    (r"attn\.c_attn", "attention.qkv"),
    (r"attn\.c_proj", "attention.output"),
    (r"mlp\.c_fc", "mlp.up"),
    (r"mlp\.c_proj", "mlp.down"),
    (r"^lm_head", "token_head"),
]
_LLAMA: Rules = [
    (r"^model\.", ""),
    (r"rotary_emb\.inv_freq$", None),
    (r"^embed_tokens", "embedding"),
    (r"^norm", "decoder.norm"),
    (r"^layers\.", "decoder.blocks."),
    (r"input_layernorm", "attention_norm"),
    (r"post_attention_layernorm", "mlp_norm"),
    (r"self_attn\.o_proj", "attention.output"),
    (r"self_attn\.(q|k|v)_proj", r"attention.\1"),
    (r"mlp\.(gate|up|down)_proj", r"mlp.\1"),
    (r"^lm_head", "token_head"),
]
_RULES = {
    "bert": _BERT,
    "megatron-bert": _MEGATRON_BERT,
    "t5": _T5,
    "gpt2": _GPT2,
    "llama": _LLAMA,
    "mistral": _LLAMA,
}


def weights_from_hf(
    model_type: str, config: ModelConfig, stored: Mapping[str, LazyTensor]
) -> dict[str, LazyTensor]:
    """`config` is the one that the checkpoint came with."""
    weights = rename(stored, _RULES[model_type])
    if model_type == "gpt2":
        weights = {name: _from_conv1d(name, tensor, config.num_heads) for name, tensor in weights.items()}
    _fuse(weights, ".attention.", "qkv", "qkv", config.kv_heads)
    _fuse(weights, ".cross_attention.", "kv", "key_value", config.kv_heads)

    head = "token_head.vocabulary.weight" if config.family == "bert" else "token_head.weight"
    if config.tie_embeddings and head in weights:  # A tied matrix may be stored under either name, or both.
        weights.setdefault("embedding.weight", weights.pop(head))
    if isinstance(config, BertConfig) and not config.sentence_head_layers:  # A pooler that feeds nothing.
        weights = rename(weights, [(r"^sentence_head\.", None)])
    return weights


def with_pooler_for(wanted: ModelConfig | None, own: ModelConfig) -> ModelConfig:
    """A BERT that was saved without a sentence head may still have a pooler, which a wanted head starts from."""
    if isinstance(wanted, BertConfig) and isinstance(own, BertConfig) and wanted.sentence_head_layers > 1:
        return own.model_copy(update={"sentence_head_layers": wanted.sentence_head_layers})
    return own


def _from_conv1d(name: str, tensor: LazyTensor, heads: int) -> LazyTensor:
    """GPT-2 stores matrices as [in, out], with all queries first, then all keys, then all values."""
    if ".blocks." in name and len(tensor.shape) == 2:
        tensor = tensor.transposed()
    return transpose_rows(tensor, 1, 3, heads) if ".qkv." in name else tensor


def _fuse(weights: dict[str, LazyTensor], module: str, letters: str, fused: str, groups: int) -> None:
    """Joins the one-letter projections of each such module. Any that do not fit are left to be reported."""
    first = f"{module}{letters[0]}."
    for name in [name for name in weights if first in name]:
        names = [name.replace(first, f"{module}{letter}.") for letter in letters]
        shapes = [weights[part].shape if part in weights else () for part in names]
        if all(shape and shape[0] % groups == 0 and shape[1:] == shapes[0][1:] for shape in shapes):
            parts = [weights.pop(part) for part in names]
            weights[name.replace(first, f"{module}{fused}.")] = concatenate(parts, groups=groups)
