"""Trains a head, and the model under it, to score each pair's chosen answer above its rejected one."""

from megalith.models import ModelConfig, task_head
from megalith.train.tasks.reward.encoder import RewardEncoder
from megalith.train.tasks.reward.objective import RewardObjective
from megalith.train.tasks.reward.settings import CENTER_KEY, RewardData
from megalith.train.tasks.shared.preferences.task import ComparisonTask


class RewardTask(ComparisonTask):
    """Trains a reward model, which is a sequence classifier with one output."""

    encoder_class = RewardEncoder
    data: RewardData

    def make_objective(self, model: ModelConfig, uses_template: bool) -> RewardObjective:
        """Returns the loss, for the model with the head that transformers gives its architecture."""
        head = task_head(model, "regression", ()).model_copy(update={"dropout": 0.0})
        return RewardObjective(model.model_copy(update={"head": head}), self.data.center_weight)

    def loss_settings(self) -> float:
        """Returns the one setting of the loss."""
        return self.data.center_weight

    def identity(self) -> dict[str, str | None]:
        """Returns the task's record with the loss's setting added, which also marks the model as a reward model."""
        return super().identity() | {CENTER_KEY: str(self.data.center_weight)}
