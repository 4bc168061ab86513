"""The settings of preference tuning."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from megalith.train.config.section import Section
from megalith.train.tasks.shared.preferences.settings import ComparisonData

LOSS_KEY = "preference_loss"
"""The key of `Task.identity` under which a model keeps its `PreferenceLoss`."""


class PreferenceLoss(Section):
    """The settings of the loss. They are stored with the model, so that `test` gives the scores of its validation."""

    loss: Literal["dpo", "ipo", "simpo"] = "dpo"
    """The loss of a pair. dpo and ipo measure each answer from the run's initial model, and simpo does not."""
    beta: PositiveFloat | None = None
    """A reward is this times a log-probability; higher stays nearer the start. Null is 0.1, or 2 for simpo."""
    gamma: NonNegativeFloat = 0.5
    """simpo: the margin by which the chosen answer's reward should lead."""
    per_token: bool | None = None
    """Divide an answer's log-probability by its number of tokens; null does so for ipo and simpo."""
    sft_weight: NonNegativeFloat = 0
    """Add this times the chosen answer's next-token loss, which keeps that answer likely."""
    sft_per_token: bool = True
    """Take that loss as a mean over the answer's tokens, and not as their sum."""

    @property
    def has_reference(self) -> bool:
        """Returns whether log-probabilities are measured from those of a reference model."""
        return self.loss != "simpo"

    @property
    def reward_scale(self) -> float:
        """Returns `beta`, with its default filled in."""
        return self.beta or (2.0 if self.loss == "simpo" else 0.1)

    @property
    def is_per_token(self) -> bool:
        """Returns `per_token`, with its default filled in."""
        return self.loss != "dpo" if self.per_token is None else self.per_token

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        if self.loss != "simpo":
            self.refuse_changed("data", ("gamma",), "needs `data.loss`=simpo")
        if not self.sft_weight:
            self.refuse_changed("data", ("sft_per_token",), "needs `data.sft_weight`")
        return self


class PreferenceData(PreferenceLoss, ComparisonData):
    """The `data` section for preference tuning of a GPT."""

    families: ClassVar[tuple[str, ...]] = ("gpt",)
    predicts_tokens: ClassVar[bool] = True
    lora_defaults: ClassVar[Mapping[str, Any]] = {"optimizer.lr": 5e-5}

    kind: Literal["preference"] = "preference"

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds a rate far below that of chat tuning, at which a model does not lose its language."""
        return {**super().defaults(values), "optimizer.lr": 1e-6}
