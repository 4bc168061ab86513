"""Self- and cross-attention. Head counts come from the tensors, so the code also runs on a shard."""

from dataclasses import replace
from typing import NamedTuple, Protocol

from torch import Tensor, nn

from ..config import LayerDescription, TransformerConfig
from ..ops.attention import DotProductAttention
from ..ops.padded_attention import AttentionRule
from ..ops.sequences import Sequences
from ..packing import Packing, Selection
from .norms import make_norm
from .parts import Cost, Part
from .positions import rotate


class KeyValueCache(Protocol):
    """Computes attention during decoding, with all masks and position biases. Tensors are [tokens, heads, width]."""

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule
    ) -> Tensor:
        """Stores the layer's new keys and values, and returns each query's result over its sequence so far."""

    def attend_to_memory(
        self, layer: nn.Module, query: Tensor, memory: tuple[Tensor, Tensor] | None, rule: AttentionRule
    ) -> Tensor:
        """Returns each query's result over the encoder's keys and values, which only a sequence's first step gives."""


class Memory(NamedTuple):
    """The encoder's output."""

    hidden: Tensor
    sequences: Sequences
    """Which of these tokens each of the decoder's attends to."""


class Context(NamedTuple):
    """Holds what all the blocks of a stack need besides the hidden states."""

    packing: Packing
    sequences: Sequences | None = None
    """Which tokens attend to which. If it is left out, the stack takes each row of the packing for one sequence."""
    selected_sequences: Sequences | None = None
    """The same for the last block, when it computes only the selected tokens. The stack sets it."""
    rotary: dict[str, tuple[Tensor, Tensor]] | None = None
    """The cosines and sines of each rotary embedding in the stack, by the `repr` of its description."""
    memory: Memory | None = None
    """May be left out once its keys and values are in the cache."""
    cache: KeyValueCache | None = None
    """If set, it computes all attention, and `sequences` is not read."""


class Attention(nn.Module):
    """The base of every kind of attention. A kind makes the queries, keys and values, and has an `output` layer."""

    output: nn.Module

    def __init__(self, config: TransformerConfig, layer: LayerDescription) -> None:
        super().__init__()
        self.rotary_name = repr(layer.rotary)
        self.dot_product = DotProductAttention(
            layer.scale, config.attention_dropout, layer.causal, layer.window, layer.bias_scale
        )
        # Context parallelism trades tokens for heads here, and back.
        self.to_heads, self.to_rows = nn.Identity(), nn.Identity()
        self.parts = {
            "to_heads": Part(context="to_heads"),
            "to_rows": Part(context="to_rows"),
            "output": Part("row", lora="attention_output"),
        }

    @staticmethod
    def cost(config: TransformerConfig) -> Cost:
        """Returns what one token costs in this kind of attention."""
        raise NotImplementedError

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, selection: Selection | None
    ) -> Tensor:
        """Applies rotary positions, self-attention and the output layer to [tokens, heads, width] projections.

        Returns [tokens, hidden], or [selected, hidden].
        """
        packing = context.packing
        query, key, value = (packing.trim(self.to_heads(part)) for part in (query, key, value))
        if context.rotary is not None:
            cos, sin = context.rotary[self.rotary_name]
            query, key = rotate(query, cos, sin), rotate(key, cos, sin)
        if context.cache is not None:
            mixed = context.cache.attend(self, query, key, value, self.dot_product.rule)
            return self.output(self.to_rows(mixed).flatten(1))
        if selection is not None:
            query = query.index_select(0, selection.rows)
        sequences = context.sequences if selection is None else context.selected_sequences
        return self.output(self.to_rows(self.dot_product(query, key, value, sequences)).flatten(1))


def _head_norm(config: TransformerConfig) -> nn.Module:
    return make_norm(config, config.head_width) if config.qk_norm else nn.Identity()


class SelfAttention(Attention):
    """Computes multi-head or grouped-query self-attention.

    The rows of `qkv` go by key-value group (its query heads, its key, its value), so splitting rows splits heads.
    """

    def __init__(self, config: TransformerConfig, layer: LayerDescription) -> None:
        super().__init__(config, layer)
        width, group = config.head_width, config.num_heads // config.kv_heads
        self.group_shape = (group + 2, width)
        self.query_norm, self.key_norm = _head_norm(config), _head_norm(config)
        self.qkv = nn.Linear(config.hidden_size, config.kv_heads * (group + 2) * width, config.has_qkv_bias)
        self.output = nn.Linear(config.num_heads * width, config.hidden_size, config.bias)
        self.parts |= {
            "qkv": Part("column", lora="attention_qkv", fused_rows=(group * width, width, width)),
            "query_norm": Part("per_head"),
            "key_norm": Part("per_head"),
        }

    @staticmethod
    def cost(config: TransformerConfig) -> Cost:
        queries, keys = config.num_heads * config.head_width, config.kv_heads * config.head_width
        grouped = {"num_kv_heads": config.num_kv_heads} if config.num_kv_heads else {}
        return Cost(
            weights=2 * config.hidden_size * (queries + keys),
            attention_width=queries,
            exchanged=2 * (queries + keys),
            saved_split=(queries + keys) * (2 + (config.positions == "rotary") + config.qk_norm),
            split_sizes={"num_heads": config.num_heads, **grouped},
        )

    def forward(self, x: Tensor, context: Context, selection: Selection | None = None) -> Tensor:
        """Maps [tokens, hidden] to the same shape, or to [selected, hidden]."""
        groups = self.qkv(x).unflatten(-1, (-1, *self.group_shape))
        query, key, value = (part.flatten(1, 2) for part in groups.split([groups.shape[2] - 2, 1, 1], dim=2))
        query, key = self.query_norm(query).to(value.dtype), self.key_norm(key).to(value.dtype)
        return self.attend(query, key, value, context, selection)


class CrossAttention(Attention):
    """Attends from a decoder's tokens to the encoder's output. The rows of `key_value` go by head: key, value."""

    def __init__(self, config: TransformerConfig, layer: LayerDescription) -> None:
        super().__init__(config, replace(layer, causal=False, window=None))
        self.width = config.head_width
        self.query_norm, self.key_norm = _head_norm(config), _head_norm(config)
        self.query = nn.Linear(config.hidden_size, config.num_heads * self.width, config.has_qkv_bias)
        self.key_value = nn.Linear(config.hidden_size, 2 * config.kv_heads * self.width, config.has_qkv_bias)
        self.own_heads = nn.Identity()  # Every context-parallel rank has the encoder's whole output.
        self.output = nn.Linear(config.num_heads * self.width, config.hidden_size, config.bias)
        self.parts |= {
            "query": Part("column", lora="attention_qkv"),
            "key_value": Part(
                "column", lora="attention_qkv", whole_sequences=True, fused_rows=(self.width,) * 2
            ),
            "query_norm": Part("per_head"),
            "key_norm": Part("per_head"),
            "own_heads": Part(context="own_heads"),
        }

    @staticmethod
    def cost(config: TransformerConfig) -> Cost:
        queries, keys = config.num_heads * config.head_width, config.kv_heads * config.head_width
        return Cost(
            weights=2 * config.hidden_size * queries,
            saved_split=2 * queries,
            encoder_weights=2 * config.hidden_size * keys,
            encoder_saved=2 * keys,
        )

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Maps [tokens, hidden] to the same shape."""
        packing, memory = context.packing, context.memory
        query = self.query(x).unflatten(-1, (-1, self.width))
        query = packing.trim(self.to_heads(self.query_norm(query).to(query.dtype)))
        if context.cache is not None:
            projected = None if memory is None else self._project(memory)
            mixed = context.cache.attend_to_memory(self, query, projected, self.dot_product.rule)
            return self.output(self.to_rows(mixed).flatten(1))
        assert memory is not None
        mixed = self.dot_product(query, *self._project(memory), memory.sequences)
        return self.output(self.to_rows(mixed).flatten(1))

    def _project(self, memory: Memory) -> tuple[Tensor, Tensor]:
        """Returns the keys and values of the encoder's output, each [tokens, heads, width]."""
        key, value = self.own_heads(self.key_value(memory.hidden).unflatten(-1, (-1, 2, self.width))).unbind(
            2
        )
        return self.key_norm(key).to(value.dtype), value
