"""What the vocabulary losses are told about the logits: how they are made, capped, split and normalised."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from .devices import Linear


class VocabularyShard(Protocol):
    """The consecutive token ids that this rank's head holds. All ranks of the split call each method together."""

    first_id: int

    def localise(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each id's index in this shard, and whether it lies in this shard."""

    def combine(self, log_sums: Tensor, label_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log-sum-exp of `log_sums` over all shards, and the sum of `label_logits`."""

    def whole(self, logits: Tensor) -> Tensor:
        """Gathers [rows, this shard] logits into [rows, vocabulary]."""


class Operands(NamedTuple):
    """The logits are linear(hidden, weight, bias)."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None

    def cast(self) -> "Operands":
        """Returns the operands with the weight and the bias in the dtype of the hidden states."""
        hidden, weight, bias = self
        return Operands(hidden, weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype))

    def of_columns(self, columns: slice) -> "Operands":
        """Returns the operands of some consecutive logits of each row."""
        return Operands(self.hidden, self.weight[columns], None if self.bias is None else self.bias[columns])


class Softmax(NamedTuple):
    """The settings of a vocabulary head's loss."""

    part: VocabularyShard | None = None
    """None if the head holds the whole vocabulary."""
    in_fp32: bool = True
    compile_backend: str | None = None
    """If set, torch.compile fuses the fp32 passes over the logits."""
    cap: float | None = None
    """The logits z become cap x tanh(z / cap)."""
    z_weight: float = 0
    """The weight of the z-loss, which is each row's squared log-sum-exp."""
    faster_linear: Callable[[Tensor, Tensor], Linear | None] | None = None
    """Given a chunk's hidden states and the weight, it may return a function to use in place of `F.linear`."""
    reference: bool = False
    """Whether to use the plain formulas, with autograd's gradients."""

    def linear_for(self, operands: Operands) -> Linear | None:
        """Returns a faster function than `F.linear` for these operands, if there is one."""
        return self.faster_linear(operands.hidden, operands.weight) if self.faster_linear else None

    def logits(self, operands: Operands) -> Tensor:
        """Returns this rank's logits, [rows, columns], with the cap applied."""
        return soft_capped((self.linear_for(operands) or F.linear)(*operands), self.cap)

    def own_columns(self, labels: Tensor) -> Tensor:
        """Returns each label's column among this rank's logits, or -1 if it has none."""
        if self.part is None:
            return labels
        columns, is_here = self.part.localise(labels)
        return columns.where(is_here, -1)

    def combine(self, log_sums: Tensor, summands: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log-sum-exp of `log_sums` over all shards, and the sum of `summands`, of the same shape."""
        return self.part.combine(log_sums, summands) if self.part else (log_sums, summands)

    def sum_over_shards(self, summands: Tensor) -> Tensor:
        return self.combine(torch.zeros_like(summands), summands)[1]


class Teacher(NamedTuple):
    """The model that a student learns from: its head's operands for the same rows and the same token ids."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None = None
    """A bias of -inf gives a token no probability, even under a cap."""
    cap: float | None = None
    temperature: float = 1.0
    ce_weight: float = 0.0
    kl_weight: float = 1.0

    def of_rows(self, rows: slice) -> "Teacher":
        return self._replace(hidden=self.hidden[rows])


def soft_capped(logits: Tensor, cap: float | None) -> Tensor:
    """Returns cap x tanh(logits / cap), or the logits if there is no cap."""
    return cap * (logits / cap).tanh() if cap else logits


def teacher_logits(logits: Tensor, cap: float | None, temperature: float) -> Tensor:
    """Returns a teacher's logits in fp32, capped and divided by the temperature.

    -inf becomes a large negative number, so that a probability of 0 times its logit is 0.
    """
    return (soft_capped(logits.float(), cap) / temperature).masked_fill_(logits.isneginf(), -1e30)


def logits_at(logits: Tensor, columns: Tensor) -> Tensor:
    """Picks [rows, 1] columns from [rows, width] logits. A column outside them gives 0."""
    inside = columns.clamp(0, logits.shape[1] - 1)
    return logits.gather(1, inside).where(inside == columns, 0)
