"""The base of the losses on pairs, and the samples and the model spec that feed them."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalith.indexed_data import Concatenation
from megalith.models import FinalStates, ModelConfig
from megalith.train.interfaces.objective import Objective, Positions
from megalith.train.interfaces.spec import Prepared
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.tasks.shared.preferences.pairs import ComparisonSet

# A smaller lead is rounding. Without this, a model that equals its reference would get a random accuracy.
_TIE = 1e-5

Baseline = Callable[[ComparisonSet, np.ndarray], np.ndarray]
"""Returns [pairs, 2] for some pairs of a set: what is subtracted from the model's score of each answer."""


class PairValues(NamedTuple):
    """Holds the rewards and the losses of some pairs."""

    rewards: Tensor
    """[pairs, 2], of the chosen answer and of the rejected one."""
    losses: Mapping[str, Tensor]
    """[pairs] for each term of the loss."""


class ComparisonSamples(Concatenation):
    """The pairs of several files. A batch has each pair's sequences, its margin and its baseline."""

    def __init__(self, sets: Sequence[ComparisonSet], baseline: Baseline | None = None) -> None:
        sources: Any = sets
        super().__init__(sources)
        self.sets, self._baseline = sets, baseline

    def batch(self, indices: np.ndarray) -> dict[str, Any]:
        """Returns these pairs, in the form that `ComparisonSpec.prepare` takes."""
        owners, numbers = self.locate(indices)
        margins, baseline = np.zeros(len(indices), np.float32), np.zeros((len(indices), 2), np.float32)
        for owner in np.unique(owners):
            pairs, is_own = self.sets[owner], owners == owner
            margins[is_own] = pairs.margins(numbers[is_own])
            if self._baseline:
                baseline[is_own] = self._baseline(pairs, numbers[is_own])
        sequences = [self.sets[owner][number] for owner, number in zip(owners, numbers, strict=True)]
        lengths = [len(chosen.ids) + len(rejected.ids) for chosen, rejected in sequences]
        return {"pairs": sequences, "lengths": lengths, "margins": margins, "baseline": baseline}


class ComparisonObjective(Objective):
    """A loss that is a mean over pairs. Each step also logs the accuracy, the margin and both answers' rewards."""

    statistics = dict.fromkeys(("accuracy", "margin", "chosen_reward", "rejected_reward"), torch.zeros(()))
    fields = ("pair_inputs",)
    pair_input: str
    """The name of one of its inputs that has a row for each pair."""

    def __init__(self, model: ModelConfig) -> None:
        self.model = model

    @abstractmethod
    def lay_out(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the model's batch for some pairs, with its own [pairs, ...] tensors as `pair_inputs`."""

    @abstractmethod
    def pair_values(self, states: FinalStates, inputs: Mapping[str, Tensor]) -> PairValues:
        """Returns each pair's rewards and losses."""

    def prepare(self, batch: Mapping[str, Any], positions: Positions) -> tuple[Any, dict[str, int]]:
        """Returns the inputs that `lay_out` made. Each loss has a term for each pair."""
        inputs = batch["pair_inputs"]
        return inputs, dict.fromkeys(self.losses, len(next(iter(inputs.values()))))

    def __call__(self, states: FinalStates, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the sums over the micro-batch's pairs."""
        rewards, losses = self.pair_values(states, inputs)
        return {name: values.sum() for name, values in {**losses, **statistics_of(rewards.detach())}.items()}

    def read(self, states: FinalStates, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns each pair's losses and statistics, unsummed. This is the readout of an evaluation."""
        rewards, losses = self.pair_values(states, inputs)
        return {**losses, **statistics_of(rewards)}


class ComparisonSpec(TransformerSpec):
    """A model that takes the batches of `ComparisonSamples`."""

    objective: ComparisonObjective

    def __init__(self, objective: ComparisonObjective) -> None:
        super().__init__(objective.model, objective)

    def prepare(self, batch: Mapping[str, Any]) -> Prepared:
        """Returns the model's inputs for some pairs."""
        return super().prepare(self.objective.lay_out(batch))


def statistics_of(rewards: Tensor) -> dict[str, Tensor]:
    """Returns each of `ComparisonObjective.statistics` for each pair of [pairs, 2] rewards. A tie counts as wrong."""
    chosen, rejected = rewards.unbind(1)
    values = (chosen - rejected > _TIE).float(), chosen - rejected, chosen, rejected
    return dict(zip(ComparisonObjective.statistics, values, strict=True))


def padded(rows: Sequence[np.ndarray], fill: int = 0) -> np.ndarray:
    """Returns the rows as one [rows, longest] array, filled on the right."""
    result = np.full((len(rows), max(map(len, rows))), fill, np.int64)
    for number, row in enumerate(rows):
        result[number, : len(row)] = row
    return result
