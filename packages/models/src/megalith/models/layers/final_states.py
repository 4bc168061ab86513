"""A model's final hidden states with access to its head, from which a task computes a loss of its own."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..packing import Packing
from .heads import TaskHead, VocabularyCall, token_sums


@dataclass(frozen=True)
class FinalStates:
    """Holds the last layer's output at the n positions that `prepare_batch` chose, in the batch's row-major order.

    Under tensor and context parallelism every rank has all of them, and all ranks must make the same calls.
    """

    hidden: Tensor
    """[n, hidden]."""
    labels: Tensor
    """The batch's labels at those positions. -1 marks a position that only fills a fixed shape."""
    packing: Packing
    """The layout of the batch's tokens."""
    rows: Tensor
    """[n], the index of each position among the packed tokens."""
    head: nn.Module | None
    """The task's head, or else the head that predicts tokens."""
    embedding: Tensor | None
    """The embedding matrix, which a tied vocabulary head is handed at each call."""

    @property
    def sequences(self) -> Tensor:
        """Returns [n], the number of the sequence that each position belongs to."""
        return self.packing.slots.index_select(0, self.rows) // self.packing.real.shape[1]

    def model_losses(self) -> dict[str, Tensor]:
        """Returns the summed losses that the model's head has when no task replaces them."""
        assert self.head is not None
        if isinstance(self.head, TaskHead):
            return {"task_loss": self.head.loss(self.head_logits(), self.labels)}
        return token_sums(self.head(self.hidden, self.embedding, self.labels))

    def head_logits(self) -> Tensor:
        """Returns the output of the task's head in fp32, which is [n, outputs] except for spans."""
        assert isinstance(self.head, TaskHead), "the model has no task's head"
        return self.head(self.hidden, self.packing)

    def over_vocabulary(
        self, function: Callable[..., Tensor], *row_inputs: Tensor, summed: bool = False
    ) -> Tensor:
        """Returns `function(hidden, weight, bias, labels, softmax, *row_inputs)` in the vocabulary head.

        The first five arguments are those of `linear_cross_entropy`, so `weight` is this tensor rank's part. Each of
        `row_inputs` is [n, ...]. The function returns [n, ...] or, with `summed`, a sum over the rows whose label is
        not -1. Context ranks each compute some of the rows, and all get the whole result.
        """
        assert self.head is not None and not isinstance(self.head, TaskHead), "the model predicts no tokens"
        call = VocabularyCall(function, self.labels, row_inputs, summed)
        return self.head(self.hidden, self.embedding, None, call)


Readout = Callable[[FinalStates, Mapping[str, Any]], dict[str, Tensor]]
"""Turns the final states, and the inputs that the model itself does not read, into the model's outputs."""


def own_losses(states: FinalStates, task_inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the summed losses of the model's own head. This is the readout of a model that is given no other."""
    if task_inputs:
        raise TypeError(f"the model has no use for the input {next(iter(task_inputs))!r}")
    return states.model_losses()


def state_positions(inputs: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Returns the sequence and the column of each of the `FinalStates` that these prepared inputs will give."""
    prefix = "decoder_" if "decoder_slots" in inputs else ""
    rows = inputs["selected"][inputs["predicted"]] if "selected" in inputs else inputs["predicted"]
    slots, width = inputs[f"{prefix}slots"][rows], inputs[f"{prefix}real"].shape[1]
    return torch.div(slots, width, rounding_mode="floor"), slots % width
