"""Attention on padded tensors, [batch, heads, length, width], which works on any device and in any dtype."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from . import devices
from .dropout import dropout
from .sequences import Sequences, locate

CAUSAL_BAND = 128
SMALLEST_WINDOW_BLOCK = 32


class AttentionRule(NamedTuple):
    """Describes what a layer's attention computes, whichever kernel runs it."""

    scale: float
    causal: bool = False
    window: int | None = None
    """A query sees the keys that are less than this far from it."""
    dropout: float = 0.0
    bias_scale: float = 1.0

    def allows(self, offsets: Tensor) -> Tensor:
        """Returns whether a key is visible, given its position minus the query's."""
        visible = offsets <= 0 if self.causal else torch.ones_like(offsets, dtype=torch.bool)
        return visible & (offsets.abs() < self.window) if self.window else visible

    def scaled(self, bias: Tensor, dtype: torch.dtype) -> Tensor:
        return (bias if self.bias_scale == 1 else bias * self.bias_scale).to(dtype)


def attend_in_rows(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, rule: AttentionRule
) -> Tensor:
    """Pads packed [tokens, heads, width] tensors into their rows, attends, and returns the packed result."""
    queries, keys, bias = sequences.queries, sequences.keys, sequences.bias_table(rule.causal)
    parts = queries.pad(query).transpose(1, 2), keys.pad(key).transpose(1, 2), keys.pad(value).transpose(1, 2)
    # A causal mask already hides the padding from every real query.
    if not sequences.has_documents and (rule.causal or keys.is_full()):
        return queries.pack(attend_unpadded(*parts, bias, rule))

    if sequences.has_documents or rule.window:
        visible, positions = _visible_in_rows(sequences, rule)
        if bias is not None and sequences.has_documents:
            bias = bias[0][:, positions[:, :, None], positions[:, None, :]].transpose(0, 1)
    else:
        visible = keys.real[:, None, None, :]
    # A softmax over no keys is undefined, so such queries see the padding instead.
    is_padding = ~keys.real[:, None, None, :]
    visible = visible | (is_padding & ~visible.any(-1, keepdim=True))
    mask = visible if bias is None else rule.scaled(bias, query.dtype).masked_fill(~visible, -torch.inf)
    return queries.pack(attend_masked(*parts, mask, rule))


def _visible_in_rows(sequences: Sequences, rule: AttentionRule) -> tuple[Tensor, Tensor]:
    """Returns self-attention's mask, [batch, 1, length, length], and each token's position, [batch, length]."""
    packing = sequences.queries
    runs, places = locate(sequences.query_starts, len(packing.slots))
    shared = (sequences.key_starts - sequences.query_starts).diff()[runs]
    # Padding gets run 0 and position 0, so it forms a run of its own.
    runs, positions, shared = packing.pad(torch.stack([runs + 1, places + shared, shared], dim=1)).unbind(2)
    visible = runs[:, :, None] == runs[:, None, :]
    if sequences.key_rows is not None:
        visible = visible | (torch.arange(runs.shape[1], device=runs.device) < shared[:, :, None])
    positions = positions.int()
    return (visible & rule.allows(positions[:, None, :] - positions[:, :, None]))[:, None], positions


def attend_unpadded(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, rule: AttentionRule
) -> Tensor:
    """Attends within rows that need no padding mask, and returns [batch, length, heads, width].

    `bias` is as `Sequences.bias_table` returns it, and may be larger than the rows.
    """
    queries, keys = query.shape[2], key.shape[2]
    has_window = rule.window is not None and keys > rule.window
    if bias is None and (queries == keys or not (rule.causal or has_window)):
        if not has_window:
            return attend_masked(query, key, value, None, rule, rule.causal)
        if 4 * keys > 5 * sum(_window_blocks(rule)):
            return _attend_in_windows(query, key, value, rule)
    if bias is not None:
        bias = rule.scaled(bias[..., keys - queries : keys, :keys], query.dtype)
        if not has_window:
            return attend_masked(query, key, value, bias, rule)
    positions = torch.arange(keys, dtype=torch.int32, device=key.device)
    visible = rule.allows(positions - positions[keys - queries :, None])
    mask = visible if bias is None else bias.masked_fill(~visible, -torch.inf)
    return attend_masked(query, key, value, mask, rule)


def attend_masked(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rule: AttentionRule, causal: bool = False
) -> Tensor:
    """Returns softmax(QK' x scale + mask) V as [batch, length, heads, width]. It reads the rule's scale and dropout.

    `mask` is true where a key is visible, or is added to the scores. `causal` takes the place of a mask.
    """
    if rule.dropout and devices.is_eager_cpu(query):
        key, value = (part.contiguous() for part in repeat_key_heads(query, key, value))
        if causal:
            return _attend_in_causal_bands(query, key, value, rule)
        return _attend_with_cpu_dropout(query, key, value, mask, rule)
    if mask is not None and query.is_cuda:  # The GPU's kernel for masks takes no grouped keys.
        key, value = repeat_key_heads(query, key, value)
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, mask, rule.dropout, causal, scale=rule.scale, enable_gqa=grouped
    ).transpose(1, 2)


def repeat_key_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the keys and values with a head for each of the query's. Heads are dimension 1."""
    if (repeats := query.shape[1] // key.shape[1]) == 1:
        return key, value
    return key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)


def _window_blocks(rule: AttentionRule) -> tuple[int, int, int]:
    """Returns how many keys a block of queries needs before itself, its own size, and how many keys after."""
    assert rule.window is not None
    reach = rule.window - 1
    return reach, max(SMALLEST_WINDOW_BLOCK, rule.window // 2), 0 if rule.causal else reach


def _attend_in_windows(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
    """Cuts the queries into blocks, each of which meets only the keys that its window can reach."""
    (before, size, after), (batch, _, length, _) = _window_blocks(rule), query.shape
    surplus = -length % size

    def blocks(part: Tensor, left: int, right: int) -> Tensor:
        """Returns overlapping blocks, [batch x blocks, heads, left + size + right, width]."""
        padded = F.pad(part.transpose(1, 2), (0, 0, 0, 0, left, surplus + right))
        if left + right == 0:
            return padded.unflatten(1, (-1, size)).flatten(0, 1).transpose(1, 2)
        return padded.unfold(1, left + size + right, size).flatten(0, 1).mT

    columns = torch.arange(-before, size + after, dtype=torch.int32, device=key.device)
    offsets = columns - columns[before : before + size, None]
    positions = torch.arange(0, length, size, device=key.device).repeat(batch)[:, None, None, None] + columns
    # Each surplus query keeps its own key, so that no row of the mask is empty.
    mask = rule.allows(offsets) & (((positions >= 0) & (positions < length)) | (offsets == 0))
    parts = blocks(query, 0, 0), blocks(key, before, after), blocks(value, before, after)
    return attend_masked(*parts, mask, rule).unflatten(0, (batch, -1)).flatten(1, 2)[:, :length]


def _attend_in_causal_bands(query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
    """Gives each band of queries only the keys up to its end, which skips up to half of the scores."""
    length = query.shape[2]
    mask, outputs, end = query.new_full((length, length), -torch.inf).triu_(1), [], 0
    for band in query.split(CAUSAL_BAND, dim=2):
        start, end = end, end + band.shape[2]
        seen = key[:, :, :end], value[:, :, :end], mask[start:end, :end]
        outputs.append(_attend_with_cpu_dropout(band, *seen, rule))
    return torch.cat(outputs, dim=1)


def _attend_with_cpu_dropout(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, rule: AttentionRule
) -> Tensor:
    """Writes the scores out, since the CPU has no fused kernel with dropout and torch's fallback draws slowly."""
    scores = (query * rule.scale) @ key.mT
    if mask is not None:
        scores += mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
    return (dropout(scores.softmax(-1), rule.dropout) @ value).transpose(1, 2)
