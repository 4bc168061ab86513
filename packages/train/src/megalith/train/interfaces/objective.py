"""The interface by which a task gives one of Megalith's own models a loss of its own."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from megalith.models import Filler, FinalStates

Positions = tuple[Tensor, Tensor]
"""The sequence and the column of each final state. `values[positions]` gathers from a [batch, length] tensor."""


class Objective(ABC):
    """Replaces the loss of a model's head, on every layout. `TransformerSpec(config, objective)` takes it.

    The model's auxiliary losses, of its experts and of BERT's sentence head, stay as they are.
    """

    losses: Sequence[str]
    """The names of its summed losses. Each is divided by its count in the global batch, and they are added up."""
    statistics: Mapping[str, Tensor] = {}
    """Its further outputs, as zeros of their shape and type. Each is summed over the step, and logged."""
    fields: Collection[str] = ()
    """The entries of a batch that only it reads. They may hold anything, since the model is not given them."""
    trains_only = False
    """Whether evaluations leave it out, and report the head's own losses. In training it must then have an input."""
    fillers: Mapping[str, Filler] = {}
    """How those of its inputs grow that must match the filler of a rounded batch. The others stay as they are."""

    @abstractmethod
    def prepare(
        self, batch: Mapping[str, Any], positions: Positions
    ) -> tuple[Mapping[str, Any], Mapping[str, float]]:
        """Returns its own inputs for a micro-batch, and how many terms each of its losses has.

        It runs on the host, in the background. The inputs' names must differ from those of the model's own.
        """

    @abstractmethod
    def __call__(self, states: FinalStates, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the summed losses and the statistics of a micro-batch. `inputs` are those of `prepare`.

        It runs inside the model's forward pass, on the last pipeline stage. Tensor and context ranks all compute the
        same values. So that a CUDA graph can record it, it must never read a tensor's values on the host.
        """
