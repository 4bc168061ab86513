"""The training loss of a head for classes or tags, with class weights and label smoothing."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megalith.models import FinalStates, HeadConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.objective import Objective, Positions
from megalith.train.tasks.labelled.label_index import LabelIndex
from megalith.train.tasks.labelled.settings import ClassWeights
from megalith.train.tasks.shared.cells import label_name


class WeightedLoss(Objective):
    """Gives torch's `cross_entropy(weight=..., label_smoothing=...)` of the whole global batch.

    That divides by the summed weights of the batch's labels. For several labels it gives
    `binary_cross_entropy_with_logits(pos_weight=...)`, which is a plain mean.
    """

    losses = ("task_loss",)
    trains_only = True

    def __init__(
        self, head: HeadConfig, weights: Sequence[float] | None = None, smoothing: float = 0
    ) -> None:
        self._is_one_class, self._smoothing = bool(head.labels) and not head.multi_label, smoothing
        self._weights = torch.tensor(weights or [1.0] * head.outputs, dtype=torch.float32)
        if self._is_one_class:
            # Only their ratios matter, and the trainer takes a count below 1 for an empty batch.
            self._weights /= self._weights[self._weights > 0].min()

    def prepare(
        self, batch: Mapping[str, Any], positions: Positions
    ) -> tuple[Mapping[str, Any], Mapping[str, float]]:
        """Returns the weights, and this micro-batch's part of the loss's divisor."""
        labels = torch.as_tensor(batch["labels"])
        divisor = self._weights[labels[labels >= 0]].double().sum() if self._is_one_class else len(labels)
        return {"class_weights": self._weights}, {"task_loss": float(divisor)}

    def __call__(self, states: FinalStates, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the summed loss."""
        return {"task_loss": self.of_logits(states.head_logits(), states, inputs)}

    def of_logits(self, logits: Tensor, states: FinalStates, inputs: Mapping[str, Any]) -> Tensor:
        """Returns the summed loss of the head's logits, which are [n, labels]."""
        head: Any = states.head
        return head.loss(logits, states.labels, inputs["class_weights"], self._smoothing)


def class_weights(setting: ClassWeights, counts: Mapping[str, int], rows: int | None) -> list[float]:
    """Returns a weight for each label, as `data.class_weights` says.

    `counts` has how often training sees each of the head's labels, in order. `rows` is the number of training rows if
    a row may have several labels, and otherwise None.
    """
    labels, total = list(counts), sum(counts.values())
    if setting == "balanced":
        if rows is not None:  # A label's positive examples then weigh as much as its negative ones.
            return [(rows - count) / count if 0 < count < rows else 1.0 for count in counts.values()]
        return [total / (len(labels) * count) if count else 1.0 for count in counts.values()]
    if isinstance(setting, list):
        if len(setting) != len(labels):
            raise TrainError(
                f"`data.class_weights` has {len(setting)} numbers, but there are {len(labels):,} labels "
                f"({', '.join(labels[:12])}). Give one for each, in that order."
            )
        weights = setting
    else:
        weights, index = [1.0] * len(labels), LabelIndex(labels)
        for name, weight in setting.items():
            if (number := index.find(label_name(name))) is None:
                raise TrainError(
                    f"`data.class_weights` names {name!r}, which is none of the labels ({', '.join(labels[:12])}). "
                    "Correct it."
                )
            weights[number] = weight
    if not any(weight and count for weight, count in zip(weights, counts.values(), strict=True)):
        raise TrainError("`data.class_weights` is 0 for every label of the training files; raise one.")
    return weights
