"""Joins the tensors of NeMo's and Megatron-LM's ranks into one model under our names."""

import re
from collections import Counter
from collections.abc import Sequence
from enum import Enum

from ..config import ModelConfig
from ..errors import ModelError
from ..tensors.accounting import derived
from ..tensors.lazy import LazyTensor, Tensors
from ..tensors.renaming import Rules, concatenate, rename, transpose_rows
from .stored import BY_VOCABULARY

Stage = Sequence[Tensors]
"""A pipeline stage, real or virtual: the tensors of each of its tensor-parallel ranks."""


class QkvLayout(Enum):
    """Says how the rows of a fused projection are ordered within one shard."""

    INTERLEAVED = "[heads, parts, channels]"
    STACKED = "[parts, heads, channels]"
    CHANNEL_MAJOR = "[heads, channels, parts]"


_COMMON: Rules = [
    (r"^((model|module|language_model|enc_dec_model)\.)+", ""),
    # Copies of the embedding table, in the last pipeline stage and in T5's decoder.
    (r"^(decoder_embedding\.)?word_embeddings", None),
    (r"^(encoder_)?embedding\.word_embeddings", "embedding"),
    (r"^embedding\.tokentype_embeddings", "type_embedding"),
    (r"^embedding\.position_embeddings", "encoder.position_embedding"),
    (r"coder_embedding\.position_embeddings", "coder.position_embedding"),
    (r"_relative_position_embedding\.relative_position_embedding", ".relative_bias"),
    (r"^transformer\.", "encoder."),
    (r"coder\.(model\.)?layers\.", "coder.blocks."),
    (r"(model\.)?final_(layer)?norm", "norm"),
    (r"input_(layer)?norm\.|self_attention\.linear_qkv\.layer_norm_", "attention_norm."),
    (r"^(decoder.*)post_attention_(layer)?norm", r"\1cross_attention_norm"),
    (r"(post_(inter_)?attention|pre_mlp)_(layer)?norm\.|mlp\.linear_fc1\.layer_norm_", "mlp_norm."),
    (r"q_layernorm", "query_norm"),
    (r"k_layernorm", "key_norm"),
    (r"self_attention", "attention"),
    (r"inter_attention", "cross_attention"),
    (r"query_key_value|linear_qkv", "qkv"),
    (r"attention\.(dense|linear_proj)", "attention.output"),
    (r"dense_4h_to_h|linear_fc2", "down"),
    (r"linear_fc1\.(weight|bias)_w$", r"first.\1"),
    (r"linear_fc1\.(weight|bias)_v$", r"up.\1"),
    (r"dense_h_to_4h_2", "up"),
    (r"dense_h_to_4h|linear_fc1", "first"),
    (r"^(tokens_head|output_layer)", "token_head"),
]
_BY_FAMILY: dict[str, Rules] = {
    "gpt": [(r"^encoder", "decoder")],
    "t5": [(r"^lm_head", "token_head")],
    "bert": [
        (r"^lm_head\.dense", "token_head.layers.0"),
        (r"^lm_head\.(layer)?norm", "token_head.norm"),
        (r"^lm_head", "token_head.vocabulary"),
        (r"^pooler\.dense", "sentence_head.layers.0"),
        (r"^binary_head", "sentence_head.layers.1"),
    ],
}
_BLOCK = re.compile(r"(\w+\.blocks)\.(\d+)\.(.*)")
_SPLIT_BY_ROWS = re.compile(rf"{BY_VOCABULARY.pattern}|.*\.(qkv|query|key_value|gate|up)\.(weight|bias)")
_SPLIT_BY_COLUMNS = re.compile(r".*\.(output|down)\.weight")
_FUSED_PARTS = {"qkv": 3, "key_value": 2}


def family_of(stages: Sequence[Stage]) -> str:
    """Returns "bert", "gpt" or "t5", judging by the weights' names."""
    names = "\n".join(name for stage in stages for name in stage[0])
    if "inter_attention" in names:
        return "t5"
    return "bert" if re.search(r"lm_head\.dense|tokentype_embeddings|binary_head", names) else "gpt"


def join_stages(
    name: str, stages: Sequence[Stage], config: ModelConfig, layout: QkvLayout = QkvLayout.INTERLEAVED
) -> Tensors:
    """Returns the whole model's tensors, given the stages in the order of their layers.

    Of a tensor that several stages hold, the first copy is taken.
    """
    if config.kv_heads % len(stages[0]):
        raise ValueError(
            f"{config.kv_heads} attention heads cannot have been split over {len(stages[0])} ranks"
        )
    joined: Tensors = {}
    earlier_blocks = Counter[str]()
    problems = []
    for number, stage in enumerate(stages):
        shards = [_translate(shard, config, layout, len(stage)) for shard in stage]
        blocks = Counter[str]()
        for key in dict.fromkeys(key for shard in shards for key in shard):
            parts = [shard[key] for shard in shards if key in shard]
            if block := _BLOCK.fullmatch(key):  # Each stage numbers its blocks from 0.
                stack, place, rest = block.groups()
                blocks[stack] = max(blocks[stack], int(place) + 1)
                key = f"{stack}.{earlier_blocks[stack] + int(place)}.{rest}"
            if len(parts) < len(shards):
                problems.append(f"{key} is missing from some ranks of stage {number}")
            elif len({part.shape for part in parts}) > 1:
                problems.append(f"{key} is {' and '.join(str(list(part.shape)) for part in parts)}")
            else:
                joined.setdefault(key, _join(key, parts))
        earlier_blocks += blocks
    if problems:
        raise ModelError(
            "\n  ".join([f"the shards of {name} do not belong together; copy it again", *problems])
        )
    if config.tie_embeddings:
        joined.pop("token_head.weight", None)
    if config.family == "t5" and (table := joined.get("encoder.position_embedding.weight")):
        joined.setdefault("decoder.position_embedding.weight", table)  # Megatron-LM's T5 has one for both.
    return joined


def uncentre_norms(tensors: Tensors) -> Tensors:
    """Returns the tensors with 1 added to each norm's weight, which NeMo's layernorm1p stores less 1."""
    return {
        name: tensor.then(lambda scale: scale.float() + 1) if name.endswith("norm.weight") else tensor
        for name, tensor in tensors.items()
    }


def _translate(shard: Tensors, config: ModelConfig, layout: QkvLayout, shards: int) -> Tensors:
    """Returns one shard's tensors under our names, with their rows in our order, ready to be joined."""
    tensors = rename(shard, [*_COMMON, *_BY_FAMILY[config.family]])
    heads = config.num_heads // shards
    for name, tensor in list(tensors.items()):
        module = name.rpartition(".")[0].rpartition(".")[2]
        if module == "first":
            del tensors[name]
            gate, up = (name.replace(".first.", f".{part}.") for part in ("gate", "up"))
            if not config.gated:
                tensors[up if up not in tensors else gate] = tensor
            elif up in tensors:
                tensors[gate] = tensor
            else:
                half = tensor.shape[0] // 2
                tensors[gate], tensors[up] = tensor.rows(0, half), tensor.rows(half, tensor.shape[0])
        elif module in _FUSED_PARTS and layout is QkvLayout.STACKED:
            tensors[name] = transpose_rows(tensor, 1, _FUSED_PARTS[module], heads)
        elif module in _FUSED_PARTS and layout is QkvLayout.CHANNEL_MAJOR:
            tensors[name] = transpose_rows(tensor, heads, config.head_width, _FUSED_PARTS[module])
    return tensors


def _join(name: str, parts: list[LazyTensor]) -> LazyTensor:
    """Joins one tensor's tensor-parallel shards."""
    if _SPLIT_BY_ROWS.fullmatch(name) and parts[0].shape:
        return concatenate(parts, axis=0)
    if _SPLIT_BY_COLUMNS.fullmatch(name) and len(parts[0].shape) == 2:
        return concatenate(parts, axis=1)
    return derived(*parts)  # Every rank has the whole of it.
