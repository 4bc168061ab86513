"""Decides which prompts are decoded together (continuous batching).

A `Search` is one prompt's decoding, with its unfinished (`open`) beams. A slot is one sequence's place in the
key-value cache. A finished prompt's slots go to the next prompt.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from ..families.gpt import Gpt
from ..families.t5 import T5
from ..ops import devices
from ..ops.decoding import decoding_sizes
from .decoders import Decoder, Tokens, make_decoder
from .search import Search, candidates_of

# Where the cache's limit leaves no room for whole answers, each row still has room for this many new tokens.
_LEAST_ROOM = 256
# New prompts cost a forward pass of their own, so they wait until this share of the batch is free.
_REFILL_SHARE = 1 / 8


def cached_tokens(model: Gpt | T5, cache_bytes: int) -> int:
    """Returns how many tokens' keys and values fit in that much memory, if one rank held all of them."""
    config = model.config
    width = 2 * len(model.decoder.blocks) * config.kv_heads * config.head_width
    return cache_bytes // (width * devices.compute_dtype(model.embedding.weight).itemsize)


@dataclass(frozen=True)
class Scheduler:
    """Runs searches in rounds, each with one cache that is allocated once.

    Usually there is one round. If the cache's limit is met, very long prompts get a round of their own, with fewer
    rows, and so do answers that outgrow their slots.
    """

    model: Gpt | T5
    prompts: Sequence[Tokens]
    propose: Callable[[Tensor, list[Search]], Tensor]
    """Returns [rows, count] candidate tokens, from [rows, vocabulary] logits and each row's search."""
    beams: int
    batch_size: int | None
    cuda_graphs: bool

    def run(self, searches: list[Search]) -> Iterator[Search]:
        """Yields each search when it has finished."""
        sizes = decoding_sizes(self.model.embedding.weight.device)
        limit = cached_tokens(self.model, sizes.cache_bytes) // self.beams
        least_room = _LEAST_ROOM
        while searches := sorted(
            (search for search in searches if search.open), key=self._length, reverse=True
        ):
            longest = self._length(searches[0])
            wanted = min(len(searches), self.batch_size or max(1, sizes.rows // self.beams))
            prompt = 0 if isinstance(self.model, Gpt) else longest  # A T5 caches that apart.
            needed = max(prompt + self._own_length(search, search.budget - 1) for search in searches)
            size = min(needed, max(limit // wanted, longest + least_room))
            rows = wanted if self.batch_size else max(1, min(wanted, limit // size))
            now = [search for search in searches if rows == wanted or 2 * self._length(search) > longest]
            decoder = make_decoder(self.model, rows * self.beams, longest, size - prompt, self.cuda_graphs)
            yield from self._round(decoder, deque(now), rows, size - prompt)
            del decoder  # Two caches are never held at once.
            if any(search.open for search in now):
                least_room = 2 * max(least_room, size - longest)

    def _length(self, search: Search) -> int:
        """Returns the length of a search's prompt plus the tokens that it has generated."""
        return len(self.prompts[search.number]) + search.written

    def _own_length(self, search: Search, written: int) -> int:
        """Returns how many tokens the decoder's slot holds, once it has read this many new ones."""
        return written + (len(self.prompts[search.number]) if isinstance(self.model, Gpt) else 1)

    def _round(self, decoder: Decoder, waiting: deque[Search], rows: int, capacity: int) -> Iterator[Search]:
        """Decodes the waiting searches with one cache, and yields those that finish.

        Row r owns the `beams` slots from r * beams on. A search that outgrows `capacity` is left for a later round.
        """
        running: dict[int, Search] = {}
        while waiting or running:
            logits = []
            if running:
                running = dict(sorted(running.items()))
                beams = [beam for search in running.values() for beam in search.open]
                logits.append(
                    self._step(decoder, [beam.slot for beam in beams], [beam.tokens[-1] for beam in beams])
                )
            if waiting and rows - len(running) >= min(len(waiting), rows * _REFILL_SHARE):
                free = [row for row in range(rows) if row not in running]
                new = {row: waiting.popleft() for row in free[: len(waiting)]}
                logits.append(self._start(decoder, new))
                running |= new
            every = (torch.cat(logits) if len(logits) > 1 else logits[0]).float()
            owners = [search for search in running.values() for _ in search.open]
            candidates = iter(candidates_of(every, self.propose(every, owners)))
            for row, search in list(running.items()):
                search.extend(list(islice(candidates, len(search.open))))
                if not search.open:
                    yield running.pop(row)
                elif self._own_length(search, search.written) > capacity:
                    del running[row]
                    if isinstance(self.model, T5):  # Only a GPT can read what it has written as a prompt.
                        search.restart()
            self._fork(decoder, running)

    def _start(self, decoder: Decoder, searches: dict[int, Search]) -> Tensor:
        """Gives the searches' open beams the slots of their rows, and returns their logits."""
        slots, prompts = [], []
        for row, search in searches.items():
            search.open = [
                beam._replace(slot=slot) for slot, beam in enumerate(search.open, row * self.beams)
            ]
            slots += [beam.slot for beam in search.open]
            prompts += [[*self.prompts[search.number], *beam.tokens] for beam in search.open]
        return decoder.start(slots, prompts)

    def _step(self, decoder: Decoder, slots: list[int], tokens: list[int]) -> Tensor:
        """Returns the logits of a step in the order given, which for beams is not that of their slots."""
        order = sorted(range(len(slots)), key=slots.__getitem__)
        logits = decoder.step([slots[row] for row in order], [tokens[row] for row in order])
        return logits if self.beams == 1 else logits[sorted(range(len(order)), key=order.__getitem__)]

    def _fork(self, decoder: Decoder, running: dict[int, Search]) -> None:
        """Gives each beam a slot of its own. Of those that continue one beam, the first keeps its slot."""
        sources, targets = [], []
        for row, search in running.items() if self.beams > 1 else ():
            parents = [beam.slot for beam in search.open]
            free = (slot for slot in range(row * self.beams, (row + 1) * self.beams) if slot not in parents)
            for number, beam in enumerate(search.open):
                if beam.slot in parents[:number]:
                    sources.append(beam.slot)
                    targets.append(next(free))
                    search.open[number] = beam._replace(slot=targets[-1])
        if sources:
            decoder.fork(sources, targets)
