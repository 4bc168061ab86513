"""The key-value cache, and attention over it for a pass of prompt tokens and for a decoding step."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.decoding import lazy_zeros
from ..ops.padded_attention import AttentionRule

PositionBias = Callable[[Tensor], Tensor]
"""Maps [batch, queries, keys] offsets, each a key's position minus a query's, to [batch, heads, queries, keys]."""


class SlotCache:
    """The keys and values of several sequences, each in a slot of fixed capacity.

    A layer's two tensors, [slots, key-value heads, capacity, width], are allocated when it first runs. So a rank holds
    only its own layers and heads, and the layers' shapes may differ.
    """

    def __init__(self, slots: int, capacity: int) -> None:
        self.slots, self.capacity = slots, capacity
        self.layers: dict[nn.Module, list[Tensor]] = {}

    def of(self, layer: nn.Module, *like: Tensor) -> list[Tensor]:
        """Returns a layer's keys and values. The first call needs examples of both, as [tokens, heads, width]."""
        if layer not in self.layers:
            self.layers[layer] = [
                lazy_zeros(part, self.slots, part.shape[1], self.capacity, part.shape[2]) for part in like
            ]
        return self.layers[layer]

    def copy(self, pairs: Tensor, length: int) -> None:
        """Copies the first `length` positions of some slots to others. `pairs` is [2, copies]: from, and to."""
        sources, targets = pairs
        for parts in self.layers.values():
            for part in parts:
                part[targets, :, :length] = part[sources, :, :length]


class Tile:
    """Computes attention for some consecutive queries of a forward pass, in one call of the kernel.

    `offsets` is [batch, queries, keys]: each key's position minus the query's. A key is visible if its offset is 0 or
    less, so a key of another sequence is hidden by giving it a positive one.
    """

    def __init__(self, rows: slice, offsets: Tensor, position_bias: PositionBias | None) -> None:
        self.rows, self._offsets, self._position_bias = rows, offsets, position_bias
        self._masks: dict[tuple[int | None, int, int], Tensor] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule) -> Tensor:
        """Returns [own rows, heads, value width] from the pass's queries and [batch, kv heads, keys, width] tensors.

        The heads that share a key-value head are treated as further queries of it. So the keys are read once, and
        the GPU's masked kernel, which has no grouped form, can be used.
        """
        (batch, queries, _), kv_heads = self._offsets.shape, key.shape[1]
        group = query.shape[1] // kv_heads
        if (kind := (rule.window, kv_heads, group)) not in self._masks:
            self._masks[kind] = self._mask(*kind).to(query.dtype)
        mask = rule.scaled(self._masks[kind], query.dtype)
        query = query[self.rows].view(batch, queries, kv_heads, group, -1).permute(0, 2, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(query.flatten(2, 3), key, value, mask, scale=rule.scale)
        return (
            mixed.unflatten(2, (group, queries))
            .permute(0, 3, 1, 2, 4)
            .reshape(batch * queries, -1, value.shape[3])
        )

    def _mask(self, window: int | None, kv_heads: int, group: int) -> Tensor:
        """Returns what is added to the scores, as [batch, 1 or kv heads, group * queries, keys]."""
        offsets = self._offsets
        visible = (offsets <= 0) & (offsets > -window) if window else offsets <= 0
        mask = torch.where(visible, 0.0, -torch.inf)[:, None]
        if self._position_bias is None:
            return mask.repeat(1, 1, group, 1)
        return (self._position_bias(offsets) + mask).unflatten(1, (kv_heads, group)).flatten(2, 3)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class PromptPass(NamedTuple):
    """The cache as the layers see it in a pass over prompt tokens.

    The pass's nodes are the cached tokens that it reuses, followed by its new tokens.
    """

    cache: SlotCache
    reused: Tensor
    """[2, reused nodes]: the slot and position of each."""
    stored: Tensor
    """[3, stored]: a slot, a position, and the node whose key and value go there."""
    tiles: Sequence[tuple[Tile, Tensor]]
    """Each tile with the nodes that are its keys."""

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule
    ) -> Tensor:
        """Stores the new keys and values, and returns the attention's result. See `KeyValueCache`."""
        by_head = []
        for cached, new in zip(self.cache.of(layer, key, value), (key, value), strict=True):
            nodes = torch.cat([cached[self.reused[0], :, self.reused[1]], new])
            cached[self.stored[0], :, self.stored[1]] = nodes.index_select(0, self.stored[2])
            by_head.append(nodes)
        mixed = []
        for tile, seen in self.tiles:
            keys, values = (nodes.index_select(0, seen).transpose(0, 1)[None] for nodes in by_head)
            mixed.append(tile.attend(query, keys, values, rule))
        return _joined(mixed)

    def attend_to_memory(
        self, layer: nn.Module, query: Tensor, memory: tuple[Tensor, Tensor] | None, rule: AttentionRule
    ) -> Tensor:
        """Raises, since a decoder that has cross-attention only takes steps."""
        raise TypeError("a pass over prompts has no cross-attention")


class Run(NamedTuple):
    """A range of a step's rows that lie in consecutive slots, so that their keys are read without a copy."""

    rows: slice
    slots: slice
    keys: int
    """At least the length of the longest of them."""


def plan_runs(slots: Sequence[int], lengths: Sequence[int], call_keys: float) -> list[Run]:
    """Returns the runs for rows in these slots. A run ends where its padding would cost more than another call."""
    runs: list[Run] = []
    for row, (slot, length) in enumerate(zip(slots, lengths, strict=True)):
        if runs and runs[-1].slots.stop == slot:
            rows, own, keys = runs[-1]
            padding = keys - length if length <= keys else (length - keys) * (row - rows.start)
            if padding <= call_keys / 4:
                runs[-1] = Run(slice(rows.start, row + 1), slice(own.start, slot + 1), max(keys, length))
                continue
        runs.append(Run(slice(row, row + 1), slice(slot, slot + 1), length))
    return runs


class SlotReader:
    """Attends from one token of each row to that row's slot, up to and including the position in `last` [rows]."""

    def __init__(
        self, cache: SlotCache, runs: Sequence[Run], last: Tensor, position_bias: PositionBias | None = None
    ) -> None:
        self.cache, self._runs = cache, runs
        offsets = torch.arange(max(run.keys for run in runs), device=last.device) - last[:, None, None]
        self._tiles = [Tile(run.rows, offsets[run.rows, :, : run.keys], position_bias) for run in runs]

    def store(self, layer: nn.Module, places: Tensor, key: Tensor, value: Tensor) -> None:
        """Writes [tokens, heads, width] keys and values at `places` [2, tokens], their slots and positions."""
        slots, positions = places
        for cached, new in zip(self.cache.of(layer, key, value), (key, value), strict=True):
            cached[slots, :, positions] = new

    def attend(self, layer: nn.Module, query: Tensor, rule: AttentionRule) -> Tensor:
        """Returns [rows, heads, value width] for [rows, heads, width] queries."""
        key, value = self.cache.of(layer)
        mixed = []
        for (_, slots, keys), tile in zip(self._runs, self._tiles, strict=True):
            mixed.append(tile.attend(query, key[slots, :, :keys], value[slots, :, :keys], rule))
        return _joined(mixed)


class Step(NamedTuple):
    """The cache as the layers see it in a decoding step, which has one new token for each row."""

    own: SlotReader
    places: Tensor
    """[2, rows]: the slot and position at which each new token is stored."""
    memory: SlotReader | None = None
    memory_places: Tensor | None = None
    """The same for the encoder's tokens, in the step that comes with them."""

    def attend(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, rule: AttentionRule
    ) -> Tensor:
        """Stores the new keys and values, and returns the attention's result. See `KeyValueCache`."""
        self.own.store(layer, self.places, key, value)
        return self.own.attend(layer, query, rule)

    def attend_to_memory(
        self, layer: nn.Module, query: Tensor, memory: tuple[Tensor, Tensor] | None, rule: AttentionRule
    ) -> Tensor:
        """Stores the encoder's keys and values if they are given, and attends to them. See `KeyValueCache`."""
        assert self.memory is not None
        if memory is not None:
            assert self.memory_places is not None
            self.memory.store(layer, self.memory_places, *memory)
        return self.memory.attend(layer, query, rule)
