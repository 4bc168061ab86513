"""Describes packed batches: hidden states are [tokens, hidden] without padding, and a `Packing` finds the sequences."""

from typing import NamedTuple

import torch
from torch import Tensor


class Packing(NamedTuple):
    """Says where each packed token sits in a right-padded batch, which may be wider than its longest sequence."""

    real: Tensor
    """[batch, length], true where there is a token."""
    slots: Tensor
    """[tokens], the index of each token in the flattened batch."""

    @classmethod
    def from_lengths(cls, lengths: Tensor, length: int) -> "Packing":
        """Returns the packing of [batch] lengths in rows of `length`. On a GPU this makes the host wait."""
        real = torch.arange(length, device=lengths.device) < lengths[:, None]
        return cls(real, real.flatten().nonzero().squeeze(1))

    @classmethod
    def of(cls, tokens: Tensor, lengths: Tensor | None = None) -> "Packing":
        """Returns the packing of [batch, length] tokens, all of which are real unless lengths are given."""
        if lengths is not None:
            return cls.from_lengths(lengths, tokens.shape[1])
        # Without a wait for the device, since decoding asks for this at every token.
        return cls(
            tokens.new_ones(tokens.shape, dtype=torch.bool),
            torch.arange(tokens.numel(), device=tokens.device),
        )

    def is_full(self) -> bool:
        """Returns whether the batch has no padding. This depends only on shapes."""
        # Not a property, which older compilers cannot trace on a named tuple.
        return self.slots.shape[0] == self.real.numel()

    def positions(self) -> Tensor:
        """Returns [tokens], each token's position in its sequence."""
        return self.slots % self.real.shape[1]

    def starts(self) -> Tensor:
        """Returns [batch + 1] int32 offsets: where each sequence begins among the tokens, and where the last ends."""
        return torch.nn.functional.pad(self.real.sum(1).cumsum(0), (1, 0)).int()

    def trim(self, packed: Tensor) -> Tensor:
        """Drops the rows that sequence parallelism has added to make a multiple of its ranks."""
        return packed if packed.shape[0] == self.slots.shape[0] else packed[: self.slots.shape[0]]

    def pack(self, padded: Tensor) -> Tensor:
        """Turns [batch, length, ...] into [tokens, ...] by dropping the padding."""
        flat = padded.flatten(0, 1)
        return flat if self.is_full() else flat.index_select(0, self.slots)

    def pad(self, packed: Tensor) -> Tensor:
        """Turns [tokens, ...] into [batch, length, ...], with zeros as padding."""
        if not self.is_full():
            zeros = packed.new_zeros(self.real.numel(), *packed.shape[1:])
            packed = zeros.index_copy_(0, self.slots, packed)
        return packed.unflatten(0, self.real.shape)


class Selection(NamedTuple):
    """Names the only tokens whose output is needed, so that the last block can skip the rest."""

    rows: Tensor
    """[selected], rising indices into the packed tokens."""
    packing: Packing
    """How the selected tokens form a padded batch of their own."""
