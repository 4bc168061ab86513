"""Self- and cross-attention. Head counts come from the tensors, so the code also runs on a shard."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .config import TransformerConfig
from .layers import Dropout, compute_dtype, is_eager_cpu
from .packing import Packing, Selection
from .positions import rotate

Cache = dict[nn.Module, tuple[Tensor, Tensor]]
"""The keys and values, each [batch, heads, length, head size], that each attention module has seen."""


class Memory(NamedTuple):
    """The encoder's output."""

    hidden: Tensor
    packing: Packing


class Context(NamedTuple):
    """What all the blocks of a stack need besides the hidden states."""

    packing: Packing
    mask: Tensor | None = None
    """Broadcasts to [batch, heads, queries, keys]: true where a key is visible, or a bias on the scores."""
    causal: bool = False
    """Hide later keys. Never set together with a mask."""
    starts: Tensor | None = None
    """[spans + 1] int32 offsets into the packed tokens. Each span attends to itself, with no mask or padding."""
    rotary: tuple[Tensor, Tensor] | None = None
    memory: Memory | None = None
    """May be left out once its keys and values are in the cache."""
    memory_mask: Tensor | None = None
    cache: Cache | None = None


def has_flash_attention(x: Tensor, config: TransformerConfig) -> bool:
    """Whether the variable-length kernel can serve this model on x's device. It takes no bias."""
    return (
        x.is_cuda
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
        and compute_dtype(x) in (torch.bfloat16, torch.float16)
        and config.positions != "relative"
        and config.head_width % 8 == 0
        and config.head_width <= 128
    )


def two_sided_context(x: Tensor, packing: Packing, config: TransformerConfig) -> Context:
    """An encoder's: every token sees its whole sequence."""
    if has_flash_attention(x, config):  # Even for a full batch, which then needs no graphs of its own.
        return Context(packing, starts=packing.starts())
    return Context(packing, packing.key_mask())


def causal_mask(length: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril()


def _by_head(packed: Tensor, packing: Packing) -> Tensor:
    """[tokens, heads, head size] to [batch, heads, length, head size]."""
    return packing.pad(packed).transpose(1, 2)


def _scale(config: TransformerConfig) -> float:
    return config.head_width**-0.5 if config.scale_attention else 1.0


class DotProduct(nn.Module):
    """softmax(QK')V. It has no parameters, and is the part that selective recomputation repeats."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.scale = _scale(config)
        self.dropout = Dropout(config.attention_dropout)

    @property
    def rate(self) -> float:
        return self.dropout.p if self.training else 0.0

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        """Takes [batch, heads, length, head size]; returns [batch, length, heads, head size]."""
        if mask is not None and mask.is_floating_point():
            mask = mask.to(query.dtype)
        if self.rate and is_eager_cpu(query):
            mask = causal_mask(query.shape[2], query.device) if causal else mask
            return self._spelled_out(query, key, value, mask).transpose(1, 2)
        grouped = query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, self.rate, causal, scale=self.scale, enable_gqa=grouped
        ).transpose(1, 2)

    def _spelled_out(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """The CPU has no fused kernel with dropout, and torch's fallback draws its masks slowly."""
        if (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        scores = (query * self.scale) @ key.contiguous().mT
        if mask is not None:
            scores += mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
        return self.dropout(scores.softmax(-1)) @ value


class SpanProduct(nn.Module):
    """Variable-length flash attention. Torch's public wrapper of it has no dropout, nor has FlexAttention."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.scale, self.rate = _scale(config), config.attention_dropout

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, context: Context, queries: Packing | None
    ) -> Tensor:
        """Takes and returns [tokens, heads, head size]. `queries` if they are not the keys' tokens."""
        rate = self.rate if self.training else 0.0
        starts = (context.starts if queries is None else queries.starts()), context.starts
        longest = (
            (context.packing if queries is None else queries).real.shape[1],
            context.packing.real.shape[1],
        )
        return torch.ops.aten._flash_attention_forward(
            query, key, value, *starts, *longest, rate, context.causal, False, scale=self.scale
        )[0]


class SelfAttention(nn.Module):
    """The rows of `qkv` go by key-value group: its query heads, its key, then its value."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        width = config.head_width
        self.group_shape = (config.num_heads // config.kv_heads + 2, width)
        self.qkv = nn.Linear(
            config.hidden_size, (config.num_heads + 2 * config.kv_heads) * width, config.bias
        )
        self.dot_product, self.span_product = DotProduct(config), SpanProduct(config)
        self.output = nn.Linear(config.num_heads * width, config.hidden_size, config.bias)

    def forward(self, x: Tensor, context: Context, selection: Selection | None = None) -> Tensor:
        """[tokens, hidden] to the same, or to [selected, hidden]."""
        packing = context.packing
        groups = packing.trim(self.qkv(x)).unflatten(-1, (-1, *self.group_shape))
        query, key, value = (part.flatten(1, 2) for part in groups.split([groups.shape[2] - 2, 1, 1], dim=2))
        if context.rotary is not None:
            query, key = rotate(query, *context.rotary), rotate(key, *context.rotary)
        if selection is not None:
            query = query.index_select(0, selection.rows)
        if context.starts is not None:
            queries = None if selection is None else selection.packing
            return self.output(self.span_product(query, key, value, context, queries).flatten(1))

        key, value = _by_head(key, packing), _by_head(value, packing)
        if context.cache is not None:
            if past := context.cache.get(self):
                key, value = torch.cat([past[0], key], dim=2), torch.cat([past[1], value], dim=2)
            context.cache[self] = key, value
        if selection is not None:
            packing = selection.packing
        mixed = self.dot_product(_by_head(query, packing), key, value, context.mask, context.causal)
        return self.output(packing.pack(mixed).flatten(1))


class CrossAttention(nn.Module):
    """The rows of `key_value` go by head: its key, then its value."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.width = config.head_width
        self.query = nn.Linear(config.hidden_size, config.num_heads * self.width, config.bias)
        self.key_value = nn.Linear(config.hidden_size, 2 * config.kv_heads * self.width, config.bias)
        self.dot_product = DotProduct(config)
        self.output = nn.Linear(config.num_heads * self.width, config.hidden_size, config.bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[tokens, hidden] to the same."""
        query = _by_head(context.packing.trim(self.query(x)).unflatten(-1, (-1, self.width)), context.packing)
        mixed = self.dot_product(query, *self._keys_and_values(context), context.memory_mask, False)
        return self.output(context.packing.pack(mixed).flatten(1))

    def _keys_and_values(self, context: Context) -> tuple[Tensor, Tensor]:
        if context.memory is None:
            assert context.cache is not None
            return context.cache[self]
        hidden, packing = context.memory
        key, value = self.key_value(hidden).unflatten(-1, (-1, 2, self.width)).unbind(2)
        key, value = _by_head(key, packing), _by_head(value, packing)
        if context.cache is not None:
            context.cache[self] = key.contiguous(), value.contiguous()
        return key, value
