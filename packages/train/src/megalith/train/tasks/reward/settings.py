"""The settings of a reward model's training."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import NonNegativeFloat

from megalith.train.tasks.shared.preferences.settings import ComparisonData

CENTER_KEY = "center_weight"
"""The key of `Task.identity` under which a reward model keeps `data.center_weight`."""


class RewardData(ComparisonData):
    """The `data` section for training a reward model."""

    families: ClassVar[tuple[str, ...]] = ("gpt", "bert")

    kind: Literal["reward"] = "reward"
    center_weight: NonNegativeFloat = 0
    """Add this times the squared sum of a pair's two scores, which keeps the scores around 0."""

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds a usual rate for training a head with the model under it."""
        return {**super().defaults(values), "optimizer.lr": 2e-5}
