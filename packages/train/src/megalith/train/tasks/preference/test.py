"""Tests a GPT on preferences, measured from the model that its tuning started from."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from megalith import models
from megalith.train.checkpoint.pretrained import Pretrained
from megalith.train.errors import TrainError, is_user_error
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestRequest, TestResult
from megalith.train.tasks.preference.objective import AnswerEncoder, PreferenceObjective
from megalith.train.tasks.preference.reference import ReferenceModel, weights_digest
from megalith.train.tasks.preference.settings import LOSS_KEY, PreferenceLoss
from megalith.train.tasks.shared.preferences.objective import ComparisonSamples
from megalith.train.tasks.shared.preferences.scoring import (
    COLUMNS,
    SCORES,
    TEST_OPTIONS,
    ComparisonTest,
    holds_pairs,
)

logger = logging.getLogger("megalith.train")


class PreferenceTest(ComparisonTest):
    """Gives the scores of a preference run's validation. A model with no reference is scored by likelihood alone."""

    objective: PreferenceObjective

    @classmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Offers to score a GPT if the first file holds preferences."""
        if not (model.is_causal_lm and holds_pairs(model, request)):
            return None
        return Offer(Match.UNIQUE, "a GPT on preferences", (*TEST_OPTIONS, "reference_model"), COLUMNS)

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        self.samples = self.read(model, request, AnswerEncoder)
        settings = PreferenceLoss.model_validate_json(model.identity.get(LOSS_KEY) or "{}")
        recorded, named = ReferenceModel.recorded(model.identity), request.options.get("reference_model")
        self._reference: ReferenceModel | None = None
        self._reference_config = model.config
        if named:
            if not settings.has_reference:
                raise TrainError(
                    f"{model.name} was tuned with simpo, which has no reference; leave out --reference-model."
                )
            self._reference, self._reference_config = (
                ReferenceModel(named, None, 0),
                _named_config(named, model),
            )
        elif recorded is None:
            logger.warning(
                f"{model.name} records no reference, so an answer's reward is its mean log-probability per token. For "
                "DPO's scores, name the model that its tuning started from with --reference-model."
            )
            settings, self.metrics = PreferenceLoss(loss="simpo", beta=1), SCORES
        elif settings.has_reference:
            _check_unchanged(recorded, model)
            self._reference = recorded
        self.objective = PreferenceObjective(model.config, settings)

    def run(self, runner: BatchRunner) -> TestResult:
        """Runs the reference first. It keeps only that model's log-probabilities, which serve any later call too."""
        if self._reference:
            reference_runner = replace(
                runner, model=self._load(self._reference, runner.device), progress=None
            )
            values = self.values(reference_runner, self.objective.log_probs)["log_probs"].numpy()
            del reference_runner
            sets, self._reference = self.samples.sets, None
            by_set = dict(zip(sets, np.split(values, np.cumsum(self.samples.lengths)[:-1]), strict=True))
            self.samples = ComparisonSamples(sets, lambda pairs, numbers: by_set[pairs][numbers])
        return super().run(runner)

    def _load(self, reference: ReferenceModel, device: torch.device) -> Any:
        """Loads the reference model, or builds it from its seed if the run began with random weights."""
        config = self._reference_config
        if reference.location is None:
            return models.build_model(config, seed=reference.seed, device=device).eval()
        model = models.build_model(config, device="meta").to_empty(device=device).eval()
        weights = Pretrained(reference.location, reference.hparams).weights(config)
        models.load_weights(model, weights, fresh=("head.",))  # Tuning left any task's head behind.
        return model


def _named_config(name: str, model: OpenedModel) -> models.ModelConfig:
    """Returns the config of --reference-model. Raises unless it can score the model's tokens."""
    reference = OpenedModel(name)
    if not reference.is_causal_lm:
        raise TrainError(f"--reference-model is {name}, which is no GPT that predicts tokens; name another.")
    if change := reference.source.other_ids(model.tokenizer):
        raise TrainError(
            f"--reference-model is {name}, whose tokenizer is not that of {model.name}: {change}."
        )
    return reference.config


def _check_unchanged(reference: ReferenceModel, model: OpenedModel) -> None:
    """Raises unless the recorded reference is still where it was, with the weights that it had."""
    if reference.location is None:
        return
    try:
        source = Pretrained(reference.location, reference.hparams)
        problem = None if reference.digest in (None, weights_digest(source)) else "has other weights now"
    except Exception as error:
        if not is_user_error(error):
            raise
        problem = "cannot be read any more"
    if problem:
        raise TrainError(
            f"{model.name} was tuned from {reference.location}, which {problem}. Its rewards are measured from that "
            "model, so name a copy of it with --reference-model."
        )
