"""Work on whole parameters, by ranks that each hold parts of them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megalith.parallel import Shard, World

Shape = tuple[int, ...]

# A result goes to each copy singly, so more replicas than this form teams that each do all the work.
_MOST_COPIES = 8


class _Box(NamedTuple):
    offsets: Shape
    shape: Shape


class _Job(NamedTuple):
    """A whole parameter, or some whole members of a stack, and the rank that works on it."""

    name: str
    shape: Shape
    holders: Mapping[int, _Box]
    """By rank; the offsets count from the job's own corner."""
    owner: int

    def senders(self) -> list[int]:
        """One rank for each box, which is the owner where it can be."""
        by_box = {box: rank for rank, box in self.holders.items()} | {self.holders[self.owner]: self.owner}
        return sorted(by_box.values())

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        return whole[
            tuple(slice(start, start + size) for start, size in zip(*self.holders[rank], strict=True))
        ]


class Parts:
    """Knows which rank has which part of each trained parameter. Every rank must call each method."""

    def __init__(self, shards: Mapping[str, Shard], stacks: Collection[str], world: World) -> None:
        self._ranks, self._device = world.everyone, world.device
        own = {
            name: (shard.whole_shape, name in stacks, _Box(shard.offsets, tuple(shard.tensor.shape)))
            for name, shard in shards.items()
        }
        self._shapes: dict[str, Shape] = {}
        self._stacks: set[str] = set()
        self._holders: dict[str, dict[_Box, list[int]]] = defaultdict(lambda: defaultdict(list))
        self._split: dict[str, Shape] = {}
        for rank, held in enumerate(self._ranks.gather(own)):
            for name, (shape, is_stack, box) in held.items():
                self._shapes[name] = shape
                self._stacks.update([name] * is_stack)
                if box.shape != shape:
                    self._split[name] = shape
                if math.prod(box.shape):
                    self._holders[name][box].append(rank)
        self._counted = {
            name
            for name, (_, _, box) in own.items()
            if self._holders[name].get(box, [])[:1] == [self._ranks.rank]
        }

    def sum(self, values: Mapping[str, Tensor], length: Callable[[Shape], int]) -> dict[str, Tensor]:
        """From a vector for each of this rank's parameters, its sum over the parts, with copies counted once.

        `length` gives the vector's length from the whole parameter's shape. It takes one collective.
        """
        if not self._split:
            return dict(values)
        lengths = [length(shape) for shape in self._split.values()]
        flat = torch.zeros(sum(lengths), dtype=torch.float64, device=self._device)
        totals = dict(zip(self._split, flat.split(lengths), strict=True))
        for name in self._counted & totals.keys():
            totals[name].copy_(values[name])
        self._ranks.sum(flat)
        return {name: totals.get(name, value).to(value.dtype) for name, value in values.items()}

    def deal_out(self, names: Collection[str]) -> "Dealt":
        """Shares the work on these parameters among the ranks that hold them. Each rank names its own."""
        wanted = {name for own in self._ranks.gather(set(names)) for name in own}
        teams = [team for name in self._shapes if name in wanted for team in self._teams(name)]
        loads = [0] * self._ranks.size
        queues: list[list[_Job]] = [[] for _ in loads]
        for name, shape, holders in sorted(teams, key=lambda team: -_cost(team[1])):
            owner = min(holders, key=lambda rank: (loads[rank], rank))
            loads[owner] += _cost(shape)
            queues[owner].append(_Job(name, shape, holders, owner))
        rounds = [[job for job in jobs if job] for jobs in itertools.zip_longest(*queues)]
        return Dealt(rounds, self._ranks.rank, self._exchange)

    def _teams(self, name: str) -> Iterator[tuple[str, Shape, dict[int, _Box]]]:
        """Each is what a job works on, and the ranks that share it."""
        whole = self._shapes[name]
        pieces: dict[tuple[int, Shape], dict[_Box, list[int]]] = defaultdict(dict)
        for box, ranks in self._holders[name].items():
            if name in self._stacks:
                from_corner = box._replace(offsets=(0, *box.offsets[1:]))
                pieces[box.offsets[0], (box.shape[0], *whole[1:])][from_corner] = ranks
            else:
                pieces[0, whole][box] = ranks
        for (_, shape), boxes in pieces.items():
            copies = min(map(len, boxes.values()))
            count = -(-copies // _MOST_COPIES)
            for team in range(count):
                yield (
                    name,
                    shape,
                    {
                        rank: box
                        for box, ranks in boxes.items()
                        for rank in ranks[team * len(ranks) // count : (team + 1) * len(ranks) // count]
                    },
                )

    def _exchange(self, sent: Mapping[int, Tensor], shapes: Mapping[int, Shape]) -> dict[int, Tensor]:
        """Both are by the other rank: what goes to it, and the shape of what comes from it."""
        ranks = range(self._ranks.size)
        outgoing = [sent[rank].numel() if rank in sent else 0 for rank in ranks]
        incoming = [math.prod(shapes[rank]) if rank in shapes else 0 for rank in ranks]
        received = torch.empty(sum(incoming), device=self._device)
        flat = torch.cat([received[:0], *(sent[rank].flatten().float() for rank in sorted(sent))])
        dist.all_to_all_single(received, flat, incoming, outgoing, group=self._ranks.group)
        parts = received.split(incoming)
        return {rank: parts[rank].view(shape) for rank, shape in shapes.items()}


_Exchange = Callable[[Mapping[int, Tensor], Mapping[int, Shape]], dict[int, Tensor]]


class Dealt:
    """In each round a rank works on one job at most, so that few whole tensors exist at once."""

    def __init__(self, rounds: list[list[_Job]], rank: int, exchange: _Exchange) -> None:
        self._rank, self._exchange = rank, exchange
        self._rounds = [
            (
                [(job, job.senders()) for job in jobs if rank in job.holders],
                any(len(job.senders()) > 1 for job in jobs),
                any(len(job.holders) > 1 for job in jobs),
            )
            for jobs in rounds
        ]

    def apply(self, function: Callable[[str, Tensor], Tensor], parts: Mapping[str, Tensor]) -> None:
        """Replaces each part with its share of `function(name, whole)`, which keeps the shape.

        Of a stack, the function may be given only some members. Every rank must call this.
        """
        me = self._rank
        for jobs, gathers, scatters in self._rounds:
            own, senders = next(((job, senders) for job, senders in jobs if job.owner == me), (None, []))
            others = [job for job, _ in jobs if job.owner != me]
            sent = {job.owner: parts[job.name] for job, ranks in jobs if job.owner != me and me in ranks}
            shapes = {rank: own.holders[rank].shape for rank in senders if own and rank != me}
            received = self._exchange(sent, shapes) if gathers else {}
            results = {}
            if own:
                whole = part = parts[own.name]
                if received:
                    whole = part.new_empty(own.shape)
                    for rank, piece in (received | {me: part}).items():
                        own.cut(whole, rank).copy_(piece)
                whole = function(own.name, whole)
                part.copy_(own.cut(whole, me))
                results = {rank: own.cut(whole, rank) for rank in own.holders if rank != me}
            if scatters:
                received = self._exchange(results, {job.owner: job.holders[me].shape for job in others})
                for job in others:
                    parts[job.name].copy_(received[job.owner])


def _cost(shape: Shape) -> int:
    """Of a product of a matrix with itself."""
    return math.prod(shape) * min(shape[-2:], default=1)
