"""The flat buffers of some parameters that are cast, gathered and reduced together."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.dlpack import from_dlpack, to_dlpack

from megalith.parallel.communication.world import Axis
from megalith.parallel.data_parallel.units import sharded_dimension

# Each parameter starts at a multiple of so many entries, which a GPU's fastest kernels need.
_ALIGNMENT = 64


class _Slot(NamedTuple):
    """Says where a parameter lies in a bucket's buffers.

    A buffer of shards has this rank's part at `start`. A buffer of whole parameters is as many times as long as there
    are ranks, and has the parameter at `start` times the ranks.
    """

    start: int
    shape: torch.Size
    dim: int
    """The dimension along which the ranks divide it."""
    ranks: Axis

    @property
    def shard_length(self) -> int:
        """Returns the number of entries of the largest shard. The others are padded to that."""
        if self.ranks.size == 1:
            return self.shape.numel()
        others = math.prod(size for dim, size in enumerate(self.shape) if dim != self.dim)
        return others * -(-self.shape[self.dim] // self.ranks.size)

    def own_part(self, whole: Tensor) -> Tensor:
        """Returns this rank's shard of a tensor that is shaped like the parameter."""
        if self.ranks.size == 1:
            return whole
        part = self.ranks.part(self.shape[self.dim])
        return whole.narrow(self.dim, part.start, len(part))

    def whole_in(self, buffer: Tensor) -> Tensor:
        """Returns the parameter's view of a buffer of whole parameters."""
        return buffer.narrow(0, self.start * self.ranks.size, self.shape.numel()).view(self.shape)

    def shard_in(self, buffer: Tensor) -> Tensor:
        """Returns the parameter's view of a buffer of shards."""
        shape = self.own_part(torch.empty(self.shape, device="meta")).shape
        return buffer.narrow(0, self.start, shape.numel()).view(shape)

    def by_rank(self, wholes: Tensor, shards: Tensor) -> tuple[Tensor, Tensor]:
        """Returns matching views of a buffer of whole parameters, and of every rank's buffer of shards end to end."""
        ranks, length, outer = self.ranks.size, self.shard_length, math.prod(self.shape[: self.dim])
        in_wholes = wholes.narrow(0, self.start * ranks, length * ranks).view(outer, ranks, length // outer)
        in_shards = (
            shards.view(ranks, -1).narrow(1, self.start, length).unflatten(1, (outer, length // outer))
        )
        return in_wholes.transpose(0, 1), in_shards


class Bucket:
    """Holds the master weights, working copies and gradients of parameters of one dtype, all trained or all frozen.

    The ranks of `shards` each keep a part of the masters, and the ranks of `copies` the same part. No buffer ever
    moves. A trained working copy has its gradient in `main_grad`, in the masters' dtype.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        shards: Axis,
        copies: Axis,
        device: torch.device,
        weight_dtype: torch.dtype | None,
    ) -> None:
        self._shards, self._copies = shards, copies
        self._slots: dict[str, _Slot] = {}
        length = 0
        for name, parameter in parameters.items():
            dim = sharded_dimension(parameter.shape, shards.size)
            self._slots[name] = slot = _Slot(length, parameter.shape, dim, shards)
            length += -(-slot.shard_length // _ALIGNMENT) * _ALIGNMENT
        first = next(iter(parameters.values()))
        self.is_trained = first.requires_grad
        dtype = weight_dtype if weight_dtype and first.is_floating_point() else first.dtype
        self._masters = torch.zeros(length, dtype=first.dtype, device=device)
        needs_copy = shards.size > 1 or dtype != first.dtype
        self._working = (
            self._masters.new_zeros(length * shards.size, dtype=dtype) if needs_copy else self._masters
        )
        self._gradients = self._masters.new_zeros(length * shards.size * self.is_trained)
        # One operator copies a whole bucket to or from the order of the collectives. Only a parameter that is sharded
        # along a later dimension needs a copy of its own afterwards.
        self._working_pieces = self._pieces(self._working) if shards.size > 1 else []
        self._gradient_pieces = self._pieces(self._gradients) if shards.size > 1 and self.is_trained else []
        self._interleaved = [slot for slot in self._slots.values() if slot.dim > 0]

        self.masters: dict[str, Tensor] = {}
        """This rank's part of each master weight."""
        self.working: dict[str, nn.Parameter] = {}
        """The whole weights that the model computes with."""
        self.gradients: dict[str, Tensor] = {}
        """The gradients of `masters`, once they are reduced. Until then, their memory is that of the `main_grad`s."""
        for name, slot in self._slots.items():
            # `data` gives each view a version counter of its own.
            self.masters[name] = slot.shard_in(self._masters).data
            self.working[name] = nn.Parameter(slot.whole_in(self._working).data, self.is_trained)
            if not parameters[name].is_meta:
                self.masters[name].copy_(slot.own_part(parameters[name].detach()))
            if self.is_trained:
                vars(self.working[name])["main_grad"] = _with_own_storage(slot.whole_in(self._gradients))
                self.gradients[name] = slot.shard_in(self._gradients)

    def gather(self) -> Iterator[None]:
        """Makes the working copies from the master weights. It pauses once, while any collective is under way."""
        if self._shards.size == 1:
            yield
            if self._working is not self._masters:
                self._working.copy_(self._masters)
            return
        own, gathered = self._masters.to(self._working.dtype), torch.empty_like(self._working)
        work = self._shards.start_gather(gathered, own)
        yield
        work.wait()
        pieces = self._working_pieces
        widths = [piece.shape[1] for piece in pieces]
        torch.split_with_sizes_copy(gathered.view(self._shards.size, -1), widths, dim=1, out=pieces)
        for slot in self._interleaved:
            in_working, in_gathered = slot.by_rank(self._working, gathered)
            in_working.copy_(in_gathered)

    def reduce(self, dtype: torch.dtype) -> Iterator[None]:
        """Sums the `main_grad`s over the ranks into `gradients`, sending `dtype`. It pauses during each collective."""
        result = self._gradients[: len(self._masters)]
        if self._shards.size > 1:
            staged = torch.empty_like(self._gradients, dtype=dtype)
            torch.cat(self._gradient_pieces, dim=1, out=staged.view(self._shards.size, -1))
            for slot in self._interleaved:
                in_gradients, in_staged = slot.by_rank(self._gradients, staged)
                in_staged.copy_(in_gradients)
            total = result if dtype == result.dtype else torch.empty_like(result, dtype=dtype)
            work = self._shards.start_sum_share(total, staged)
            yield
            work.wait()
        else:
            total = result.to(dtype) if self._copies.size > 1 else result
        if self._copies.size > 1:
            work = self._copies.start_sum(total)
            yield
            work.wait()
        if total is not result:
            result.copy_(total)

    def zero_gradients(self) -> None:
        """Zeroes the gradients in place."""
        self._gradients.zero_()

    def _pieces(self, wholes: Tensor) -> list[Tensor]:
        """Cuts a buffer of whole parameters into a view of [ranks, shard length] for each, and for each gap between."""
        lengths = [
            n
            for slot in self._slots.values()
            for n in (slot.shard_length, -slot.shard_length % _ALIGNMENT)
            if n
        ]
        ranks = self._shards.size
        return [piece.view(ranks, -1) for piece in wholes.split([ranks * length for length in lengths])]

    def restore_views(self) -> None:
        """Points the working copies at the buffer again, after a module has moved them elsewhere."""
        for name, slot in self._slots.items():
            self.working[name].data = slot.whole_in(self._working)


def _with_own_storage(view: Tensor) -> Tensor:
    """Returns the same memory as a tensor that torch does not know to be a view.

    Inductor writes to an input in place only if no other input shares its storage. A tensor subclass, such as a fake
    tensor, has no memory to share in this way.
    """
    return from_dlpack(to_dlpack(view)) if type(view) is Tensor and view.numel() else view.data
