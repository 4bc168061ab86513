"""Lets an optimizer compute on whole parameters, although each rank holds only shards of them."""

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
    """Says where a shard starts in its whole tensor, and what shape it has."""

    offsets: Shape
    shape: Shape


class _Job(NamedTuple):
    """Assigns a whole parameter, or some whole experts of a stack, to the rank `owner`, which computes on it."""

    name: str
    shape: Shape
    holders: Mapping[int, _Box]
    """Each rank's shard. The offsets count from the start of the job's own tensor."""
    owner: int

    def senders(self) -> list[int]:
        """Returns one rank for each box, which is the owner where it can be."""
        by_box = {box: rank for rank, box in self.holders.items()} | {self.holders[self.owner]: self.owner}
        return sorted(by_box.values())

    def cut(self, whole: Tensor, rank: int) -> Tensor:
        """Returns that rank's shard of the job's whole tensor, as a view."""
        return whole[
            tuple(slice(start, start + size) for start, size in zip(*self.holders[rank], strict=True))
        ]


class Parts:
    """Knows which rank has which part of each trained parameter. Every rank must call each method."""

    def __init__(self, shards: Mapping[str, Shard], stacks: Collection[str], world: World) -> None:
        self._world, self._ranks, self._device = world, world.everyone, world.device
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

    @property
    def are_split(self) -> bool:
        """Returns whether any rank has only a part of some parameter."""
        return bool(self._split)

    def sum(self, values: Mapping[str, Tensor], length: Callable[[Shape], int]) -> dict[str, Tensor]:
        """Takes a vector for each of this rank's parameters, and returns its sum over the parts. Copies count once.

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

    def deal_out(self, names: Collection[str], batch_entries: int = 0) -> "Dealt":
        """Divides the work on these parameters among the ranks that hold them. Each rank names its own.

        A rank works on one parameter at a time, or on as many as have `batch_entries` entries in all.
        """
        wanted = {name for own in self._ranks.gather(set(names)) for name in own}
        teams = [team for name in self._shapes if name in wanted for team in self._teams(name)]
        loads = [0] * self._ranks.size
        queues: list[list[list[_Job]]] = [[] for _ in loads]
        for name, shape, holders in sorted(teams, key=lambda team: (-_cost(team[1]), team[1])):
            owner = min(holders, key=lambda rank: (loads[rank], rank))
            loads[owner] += _cost(shape)
            batches = queues[owner]
            if (
                not batches
                or sum(math.prod(job.shape) for job in batches[-1]) + math.prod(shape) > batch_entries
            ):
                batches.append([])
            batches[-1].append(_Job(name, shape, holders, owner))
        rounds = [[*itertools.chain(*batches)] for batches in itertools.zip_longest(*queues, fillvalue=())]
        return Dealt(rounds, self._world)

    def _teams(self, name: str) -> Iterator[tuple[str, Shape, dict[int, _Box]]]:
        """Yields each job's parameter, the shape that it works on, and the ranks that share it."""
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


class Dealt:
    """Works through the jobs in rounds, each of which gives a rank one batch, so that few whole tensors exist."""

    def __init__(self, rounds: list[list[_Job]], world: World) -> None:
        self._world = world
        self._rounds = [
            (
                [(job, job.senders()) for job in jobs if world.rank in job.holders],
                any(len(job.senders()) > 1 for job in jobs),
                any(len(job.holders) > 1 for job in jobs),
            )
            for jobs in rounds
        ]

    def apply(self, function: Callable[[str, Tensor], Tensor], parts: Mapping[str, Tensor]) -> None:
        """Replaces each part with its share of `function(name, whole)`, which keeps the shape.

        Of a stack, the function may be given only some members. Every rank must call this.
        """
        self.apply_to_batches(lambda wholes: {name: function(name, wholes[name]) for name in wholes}, parts)

    def apply_to_batches(
        self, function: Callable[[Mapping[str, Tensor]], Mapping[str, Tensor]], parts: Mapping[str, Tensor]
    ) -> None:
        """Does what `apply` does, with a function of several wholes by name. That may change them in place."""
        me = self._world.rank
        for jobs, gathers, scatters in self._rounds:
            own = [(job, senders) for job, senders in jobs if job.owner == me]
            others = [(job, senders) for job, senders in jobs if job.owner != me]
            wholes = {}
            for job, senders in own:
                wholes[job.name] = part = parts[job.name]
                if len(senders) > 1:
                    wholes[job.name] = part.new_empty(job.shape)
                    job.cut(wholes[job.name], me).copy_(part)
            if gathers:
                self._exchange(
                    [(job.owner, parts[job.name]) for job, senders in others if me in senders],
                    [
                        (rank, job.cut(wholes[job.name], rank))
                        for job, senders in own
                        for rank in senders
                        if rank != me
                    ],
                )
            results = function(wholes)
            for job, _ in own:
                if results[job.name] is not parts[job.name]:
                    parts[job.name].copy_(job.cut(results[job.name], me))
            if scatters:
                self._exchange(
                    [
                        (rank, job.cut(results[job.name], rank))
                        for job, _ in own
                        for rank in job.holders
                        if rank != me
                    ],
                    [(job.owner, parts[job.name]) for job, _ in others],
                )

    def _exchange(self, sent: list[tuple[int, Tensor]], targets: list[tuple[int, Tensor]]) -> None:
        """Sends each tensor to its rank, and fills each target from its rank, in order, with one collective."""
        sent, targets = (sorted(pairs, key=lambda pair: pair[0]) for pairs in (sent, targets))
        outgoing, incoming = ([0] * self._world.size for _ in range(2))
        for counts, pairs in ((outgoing, sent), (incoming, targets)):
            for rank, tensor in pairs:
                counts[rank] += tensor.numel()
        received = torch.empty(sum(incoming), device=self._world.device)
        flat = torch.cat([received[:0], *(tensor.flatten().float() for _, tensor in sent)])
        dist.all_to_all_single(received, flat, incoming, outgoing, group=self._world.everyone.group)
        for (_, target), values in zip(targets, received.split([t.numel() for _, t in targets]), strict=True):
            target.copy_(values.view(target.shape))


def _cost(shape: Shape) -> int:
    """Returns the multiplications in the product of a matrix of that shape with its transpose."""
    return math.prod(shape) * min(shape[-2:], default=1)
