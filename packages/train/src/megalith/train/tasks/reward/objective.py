"""The Bradley-Terry loss of a reward model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from megalith.models import FinalStates, ModelConfig
from megalith.train.tasks.shared.preferences.encoder import Tokens
from megalith.train.tasks.shared.preferences.objective import ComparisonObjective, PairValues, padded


class RewardObjective(ComparisonObjective):
    """A pair's loss is -log sigmoid(chosen score - rejected score - margin). Each sequence is a row of its own."""

    losses, pair_input = ("reward_loss",), "margins"

    def __init__(self, model: ModelConfig, center_weight: float) -> None:
        super().__init__(model)
        self._center_weight = center_weight

    def lay_out(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the rows, with each chosen sequence before its rejected one."""
        rows = rows_of([one for pair in batch["pairs"] for one in pair], self.model)
        return rows | {"pair_inputs": {"margins": torch.from_numpy(batch["margins"])}}

    def pair_values(self, states: FinalStates, inputs: Mapping[str, Tensor]) -> PairValues:
        """Returns each pair's two scores and its loss."""
        margins = inputs["margins"]
        scores = states.head_logits()[: 2 * len(margins)].view(-1, 2)  # Any further rows are filler.
        losses = -F.logsigmoid(scores[:, 0] - scores[:, 1] - margins)
        return PairValues(scores, {"reward_loss": losses + self._center_weight * scores.sum(1).square()})


def rows_of(sequences: Sequence[Tokens], model: ModelConfig) -> dict[str, Any]:
    """Returns the batch in which a model's head scores each of these sequences."""
    rows = {
        "tokens": padded([one.ids for one in sequences]),
        "lengths": np.array([len(one.ids) for one in sequences]),
        "labels": np.zeros(len(sequences), np.float32),
    }
    return rows if model.has_decoder else rows | {"token_types": padded([one.marks for one in sequences])}


def scores_answers(model: ModelConfig) -> bool:
    """Returns whether the model's head gives a text one number, as a reward model's does."""
    head = getattr(model, "head", None)
    return head is not None and head.kind == "regression"
