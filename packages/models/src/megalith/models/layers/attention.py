"""Self- and cross-attention. Head counts come from the tensors, so the code also runs on a shard."""

from typing import NamedTuple, Protocol

from torch import Tensor, nn

from ..config import TransformerConfig
from ..ops.attention import DotProduct, SpanProduct
from ..ops.varlen import SpanPlanner, Spans
from ..packing import Packing, Selection
from .norms import make_norm
from .positions import rotate


class KeyValueCache(Protocol):
    """Computes attention during decoding, with all masks and position biases. Tensors are [tokens, heads, width]."""

    def attend(
        self,
        layer: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        scale: float,
        window: int | None,
        bias_scale: float,
    ) -> Tensor:
        """Stores the layer's new keys and values, and returns each query's result over its sequence so far."""

    def attend_to_memory(
        self, layer: nn.Module, query: Tensor, memory: tuple[Tensor, Tensor] | None, *, scale: float
    ) -> Tensor:
        """Returns each query's result over the encoder's keys and values, which only a sequence's first step gives."""


class Memory(NamedTuple):
    """The encoder's output."""

    hidden: Tensor
    packing: Packing
    spans: Spans | None = None
    """From the decoder's tokens to these."""


class Context(NamedTuple):
    """What all the blocks of a stack need besides the hidden states."""

    packing: Packing
    mask: Tensor | None = None
    """Broadcasts to [batch, heads, queries, keys]: true where a key is visible, or a bias on the scores."""
    causal: bool = False
    """Hide later keys. Never set together with a mask."""
    spans: Spans | None = None
    """If set, attention has no padding, and `mask` can only be a bias that all sequences share."""
    selected_spans: Spans | None = None
    """The same for the last block, when it serves a selection."""
    rotary: tuple[Tensor, Tensor] | None = None
    memory: Memory | None = None
    """May be left out once its keys and values are in the cache."""
    memory_mask: Tensor | None = None
    cache: KeyValueCache | None = None
    """If set, it computes all attention, and no mask or span is read."""


def two_sided_context(x: Tensor, packing: Packing, planner: SpanPlanner) -> Context:
    """An encoder's: every token sees its whole sequence."""
    spans = planner.within(x, packing, causal=False)
    return Context(packing, packing.key_mask() if spans is None else None, spans=spans)


def _by_head(packed: Tensor, packing: Packing) -> Tensor:
    """[tokens, heads, head size] to [batch, heads, length, head size]."""
    return packing.pad(packed).transpose(1, 2)


class _Attention(nn.Module):
    def __init__(self, config: TransformerConfig, number: int) -> None:
        super().__init__()
        self.query_norm, self.key_norm = (
            make_norm(config, config.head_width) if config.qk_norm else nn.Identity() for _ in range(2)
        )
        self.dot_product, self.span_product = DotProduct(config, number), SpanProduct(config, number)
        # Where ranks that each have some of the tokens trade them for some of the heads, and back.
        self.to_heads, self.to_rows = nn.Identity(), nn.Identity()


class SelfAttention(_Attention):
    """The rows of `qkv` go by key-value group: its query heads, its key, then its value."""

    def __init__(self, config: TransformerConfig, number: int = 0) -> None:
        super().__init__(config, number)
        width = config.head_width
        self.group_shape = (config.num_heads // config.kv_heads + 2, width)
        self.qkv = nn.Linear(
            config.hidden_size, (config.num_heads + 2 * config.kv_heads) * width, config.has_qkv_bias
        )
        self.output = nn.Linear(config.num_heads * width, config.hidden_size, config.bias)

    def forward(self, x: Tensor, context: Context, selection: Selection | None = None) -> Tensor:
        """[tokens, hidden] to the same, or to [selected, hidden]."""
        packing = context.packing
        groups = self.qkv(x).unflatten(-1, (-1, *self.group_shape))
        query, key, value = (part.flatten(1, 2) for part in groups.split([groups.shape[2] - 2, 1, 1], dim=2))
        normed = self.query_norm(query).to(value.dtype), self.key_norm(key).to(value.dtype), value
        query, key, value = (packing.trim(self.to_heads(part)) for part in normed)
        if context.rotary is not None:
            query, key = rotate(query, *context.rotary), rotate(key, *context.rotary)
        if context.cache is not None:
            own = self.dot_product
            mixed = context.cache.attend(
                self, query, key, value, scale=own.scale, window=own.window, bias_scale=own.bias_scale
            )
            return self.output(self.to_rows(mixed).flatten(1))
        if selection is not None:
            query = query.index_select(0, selection.rows)
        spans = context.spans if selection is None else context.selected_spans
        if spans is not None:
            mixed = self.span_product(query, key, value, spans, context.mask, context.causal)
            return self.output(self.to_rows(mixed).flatten(1))

        key, value = _by_head(key, packing), _by_head(value, packing)
        if selection is not None:
            packing = selection.packing
        mixed = self.dot_product(_by_head(query, packing), key, value, context.mask, context.causal)
        return self.output(self.to_rows(packing.pack(mixed)).flatten(1))


class CrossAttention(_Attention):
    """The rows of `key_value` go by head: its key, then its value."""

    def __init__(self, config: TransformerConfig, number: int = 0) -> None:
        super().__init__(config, number)
        self.width = config.head_width
        self.query = nn.Linear(config.hidden_size, config.num_heads * self.width, config.has_qkv_bias)
        self.key_value = nn.Linear(config.hidden_size, 2 * config.kv_heads * self.width, config.has_qkv_bias)
        self.own_heads = nn.Identity()  # Such ranks all have the whole memory.
        self.output = nn.Linear(config.num_heads * self.width, config.hidden_size, config.bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[tokens, hidden] to the same."""
        packing, memory = context.packing, context.memory
        query = self.query(x).unflatten(-1, (-1, self.width))
        query = packing.trim(self.to_heads(self.query_norm(query).to(query.dtype)))
        if context.cache is not None:
            projected = None if memory is None else self._project(memory)
            mixed = context.cache.attend_to_memory(self, query, projected, scale=self.dot_product.scale)
            return self.output(self.to_rows(mixed).flatten(1))
        assert memory is not None
        if memory.spans is not None:
            mixed = self.span_product(query, *self._project(memory), memory.spans, None, False)
        else:
            key, value = (_by_head(part, memory.packing) for part in self._project(memory))
            mixed = packing.pack(
                self.dot_product(_by_head(query, packing), key, value, context.memory_mask, False)
            )
        return self.output(self.to_rows(mixed).flatten(1))

    def _project(self, memory: Memory) -> tuple[Tensor, Tensor]:
        key, value = self.own_heads(self.key_value(memory.hidden).unflatten(-1, (-1, 2, self.width))).unbind(
            2
        )
        return self.key_norm(key).to(value.dtype), value
