"""Runs a GPT over sequences so that what they have in common at their start is computed once.

The tokens of one forward pass form a tree. Sequences are taken in sorted order, and each adds only the tokens after the
longest prefix that it shares with the one before it, or with one that the cache still holds.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..families.gpt import Gpt
from ..layers.attention import Context
from ..ops.decoding import decoding_sizes
from ..packing import Packing
from .cache import PositionBias, PromptPass, SlotCache, Tile


class Request(NamedTuple):
    """A sequence to read, the slot that keeps its keys and values, and the first position whose output is wanted."""

    tokens: Sequence[int]
    slot: int
    first_wanted: int


class Outputs(NamedTuple):
    """The wanted outputs of one forward pass."""

    hidden: Tensor
    """[outputs, hidden]"""
    owners: list[tuple[int, range]]
    """In the outputs' order, each request's number with its positions."""


class _Branch(NamedTuple):
    """A request's part of one pass. A node is a new token's row, or the complement (~) of a place in the cache."""

    tokens: np.ndarray
    nodes: np.ndarray
    """The node of each of the tokens."""
    shared: int
    """How many of them are not its own."""
    number: int
    slot: int
    wanted: range


class PromptReader:
    """Reads sequences into a cache, and remembers which tokens each slot holds."""

    def __init__(self, model: Gpt, cache: SlotCache) -> None:
        self._model, self._cache = model, cache
        self._device = model.embedding.weight.device
        self._sizes = decoding_sizes(self._device)
        self._position_bias: PositionBias | None = (
            model.decoder.position_bias if model.config.has_position_bias else None
        )
        self.held = np.full((cache.slots, cache.capacity), -1, np.int32)
        """The prompt tokens in each slot, followed by -1."""

    def read(self, requests: Sequence[Request]) -> Iterator[Outputs]:
        """Yields the outputs of each pass. A long sequence spans several, and a slot keeps its last one."""
        branches: list[_Branch] = []
        rows, limit = 0, self._sizes.pass_tokens
        for number in sorted(range(len(requests)), key=lambda number: tuple(requests[number].tokens)):
            _, slot, first_wanted = requests[number]
            tokens, done = np.asarray(requests[number].tokens, np.int64), 0
            while done < len(tokens):
                first_wanted = max(first_wanted, done)
                prefix = self._shared_nodes(tokens, first_wanted, branches[-1] if branches else None)
                done = min(len(tokens), len(prefix) + limit)
                nodes = np.concatenate([prefix, rows + np.arange(done - len(prefix))])
                branches.append(
                    _Branch(tokens[:done], nodes, len(prefix), number, slot, range(first_wanted, done))
                )
                rows += done - len(prefix)
                if rows >= limit:
                    yield self._run(branches)
                    branches, rows = [], 0
        if branches:
            yield self._run(branches)

    def _shared_nodes(self, tokens: np.ndarray, first_wanted: int, previous: _Branch | None) -> np.ndarray:
        """Returns the nodes of the longest prefix that is already there. The cache has no outputs, only keys."""
        lengths = _common_lengths(self.held, tokens[:first_wanted])
        slot = int(lengths.argmax())
        cached = ~(slot * self._cache.capacity + np.arange(lengths[slot]))
        if previous is None:
            return cached
        nodes = previous.nodes[: _common_lengths(previous.tokens[None], tokens)[0]]
        if (nodes[first_wanted:] < 0).any():
            nodes = nodes[:first_wanted]
        return nodes if len(nodes) >= len(cached) else cached

    def _run(self, branches: list[_Branch]) -> Outputs:
        """Runs the decoder on the branches' own tokens, and stores each slot's last branch."""
        tokens = np.concatenate([branch.tokens[branch.shared :] for branch in branches])
        positions = np.concatenate([np.arange(branch.shared, len(branch.tokens)) for branch in branches])
        wanted = np.concatenate([branch.nodes[branch.wanted.start :] for branch in branches])
        inputs = self._tensor(np.stack([tokens, positions]))
        context = Context(Packing.of(inputs[:1]), cache=self._plan(branches, positions))
        hidden, _ = self._model.decoder(self._model.embedding(inputs[0]), context, positions=inputs[1])
        for branch in branches:
            self.held[branch.slot, : len(branch.tokens)] = branch.tokens
            self.held[branch.slot, len(branch.tokens) :] = -1
        owners = [(branch.number, branch.wanted) for branch in branches if branch.wanted]
        return Outputs(hidden.index_select(0, self._tensor(wanted)), owners)

    def _plan(self, branches: list[_Branch], positions: np.ndarray) -> PromptPass:
        """Returns what the pass reads from the cache, what it stores there, and what each new token sees."""
        capacity = self._cache.capacity
        nodes = np.unique(np.concatenate([branch.nodes for branch in branches]))
        reused = np.stack(np.divmod(~nodes[nodes < 0], capacity))
        paths = [np.searchsorted(nodes, branch.nodes) for branch in branches]

        stored = []
        for slot, number in {branch.slot: number for number, branch in enumerate(branches)}.items():
            own = branches[number].nodes
            moved = np.flatnonzero(own != ~(slot * capacity + np.arange(len(own))))
            stored.append(np.stack([np.full_like(moved, slot), moved, paths[number][moved]]))

        node_positions = np.concatenate([reused[1], positions])
        owners = np.repeat(np.arange(len(branches)), [len(one.tokens) - one.shared for one in branches])
        tiles = []
        for start in range(0, len(positions), self._sizes.tile_queries):
            rows = slice(start, start + self._sizes.tile_queries)
            numbers, owner = np.unique(owners[rows], return_inverse=True)
            seen = np.unique(np.concatenate([paths[number] for number in numbers]))
            seen = seen[seen < reused.shape[1] + rows.stop]
            # For each branch, its keys' positions. Those of other branches come after every query.
            key_positions = np.stack(
                [np.where(np.isin(seen, paths[number]), node_positions[seen], capacity) for number in numbers]
            )
            keys, queries = (self._tensor(part.astype(np.int32)) for part in (key_positions, positions[rows]))
            offsets = keys.index_select(0, self._tensor(owner)) - queries[:, None]
            tiles.append((Tile(rows, offsets[None], self._position_bias), self._tensor(seen)))
        return PromptPass(self._cache, self._tensor(reused), self._tensor(np.concatenate(stored, 1)), tiles)

    def _tensor(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _common_lengths(rows: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Returns, for each row, how many of its first entries equal those of `tokens`."""
    length = min(rows.shape[1], len(tokens))
    return np.logical_and.accumulate(rows[:, :length] == tokens[:length], axis=1).sum(1)
