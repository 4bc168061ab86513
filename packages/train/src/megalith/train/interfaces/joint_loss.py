"""The interface of a loss that compares all samples of a global batch with each other, as a contrastive loss does.

The trainer differentiates such a loss by gradient caching, so that it needs the memory of only one micro-batch, and
no layout changes the result. A task gives `JointSamples`, and a `TransformerSpec` with a `CachedGradient`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalith.models import Filler, FinalStates
from megalith.train.interfaces.objective import Objective, Positions

LOSS = "task_loss"
GRADIENT = "output_gradient"
"""The model's input that holds the gradient of the loss by the head's outputs, [rows, width]."""


class JointBatch(ABC):
    """A global batch, cut into micro-batches, and its loss. It must be picklable.

    The head gives one output for each row of a micro-batch. Rows need not be samples: a sample may have several, and
    samples may share one. Outputs are numbered through all micro-batches, in their order.
    """

    sizes: Sequence[int]
    """The rows of each micro-batch. Only the last ones may have none, and the first has some."""

    @abstractmethod
    def micro_batch(self, number: int) -> Any:
        """Returns one micro-batch, in the form that the spec's `prepare` takes."""

    @abstractmethod
    def loss_parts(self, outputs: Tensor, samples: range) -> Iterator[Tensor]:
        """Yields scalars that add up to the summed loss of some of the samples, given all outputs as [rows, width].

        `samples` is not empty. Each part is differentiated before the next is asked for, which bounds the memory, so
        parts must not share intermediate results.
        """


class JointSamples(ABC):
    """The interface of `Samples` whose loss depends on the whole global batch."""

    @abstractmethod
    def joint_batch(self, indices: np.ndarray, micro_batches: int) -> JointBatch:
        """Returns the global batch of these samples in so many micro-batches, whose number must not change the loss."""


class CachedGradient(Objective):
    """Passes the gradient of a `JointBatch`'s loss into the model. `width` is that of the head's outputs."""

    losses = (LOSS,)
    fillers: Mapping[str, Filler] = {GRADIENT: Filler("rows")}

    def __init__(self, width: int) -> None:
        self._width = width

    def prepare(
        self, batch: Mapping[str, Any], positions: Positions
    ) -> tuple[Mapping[str, Any], Mapping[str, int]]:
        """Returns a placeholder for the gradient, which the trainer replaces."""
        rows = len(batch["lengths"])
        return {GRADIENT: torch.ones(rows, self._width)}, {LOSS: rows}

    def __call__(self, states: FinalStates, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns a number that has the gradient of the loss, though not its value."""
        return {LOSS: (states.head_logits() * inputs[GRADIENT]).sum()}
