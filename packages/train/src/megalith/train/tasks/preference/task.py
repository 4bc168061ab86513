"""Tunes a GPT to prefer each pair's chosen answer to its rejected one."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from megalith.models import ModelConfig
from megalith.train.checkpoint.pretrained import starting_model
from megalith.train.errors import TrainError
from megalith.train.interfaces.task import RunStart
from megalith.train.tasks.preference.objective import AnswerEncoder, PreferenceObjective
from megalith.train.tasks.preference.reference import REFERENCE_KEY, Reference
from megalith.train.tasks.preference.settings import LOSS_KEY, PreferenceData, PreferenceLoss
from megalith.train.tasks.shared.chats.tokenizer import with_turn_end
from megalith.train.tasks.shared.preferences.objective import ComparisonSamples
from megalith.train.tasks.shared.preferences.pairs import ComparisonSet
from megalith.train.tasks.shared.preferences.task import ComparisonTask

# The reference of so few pairs is computed even if the run ends before it meets them, so that it can be extended.
_FEW_PAIRS = 256


class PreferenceTask(ComparisonTask):
    """Trains by DPO, IPO or SimPO. The reference is the model that the run started from, even after a resume."""

    encoder_class = AnswerEncoder
    data: PreferenceData
    objective: PreferenceObjective

    def open(self) -> None:
        """Opens the data and the model, and takes over the reference from a resumed checkpoint."""
        self._reference = Reference(self.config, self.resumed)
        super().open()

    def make_objective(self, model: ModelConfig, uses_template: bool) -> PreferenceObjective:
        """Returns the loss, for a model that stops at the token that ends a turn."""
        if uses_template:
            self._refuse_other_format()
            model = with_turn_end(model, self.encoder.tokenizer, self.encoder.chats.end_id)
        return PreferenceObjective(model, self.data)

    def loss_settings(self) -> str:
        """Returns the settings of the loss, as JSON."""
        return self.data.model_dump_json(include=set(PreferenceLoss.model_fields), exclude_defaults=True)

    def samples_of(self, sets: list[ComparisonSet]) -> ComparisonSamples:
        """Returns the samples of some files, with the reference's log-probabilities if the loss has any."""
        return ComparisonSamples(sets, self._reference if self.data.has_reference else None)

    def start(self, start: RunStart) -> None:
        """Finds the reference's log-probabilities of the pairs that the run will train on or evaluate."""
        if not self.data.has_reference:
            return
        rows, total = start.samples_ahead(), len(self.samples)
        if not self.resumed and total <= max(_FEW_PAIRS, 2 * len(rows)):
            rows = np.concatenate([rows, np.setdiff1d(np.arange(total), rows)])
        needed = [(self.samples, rows)]
        for evaluation in start.evaluations:
            assert isinstance(evaluation.source, ComparisonSamples)
            needed.append((evaluation.source, evaluation.indices))
        self._reference.complete(needed, self.objective, start)

    def save_state(self, folder: Path) -> None:
        """Writes the reference's log-probabilities, so that a resume needs neither that model nor the cache."""
        self._reference.save(folder)

    def identity(self) -> dict[str, str | None]:
        """Adds the loss and the reference, with which `test` gives the scores of validation."""
        return super().identity() | {
            LOSS_KEY: self.loss_settings(),
            REFERENCE_KEY: self._reference.model.as_json(),
        }

    def describe(self) -> Iterator[str]:
        """Yields the loss and its reference, and then what the files hold."""
        data = self.data
        reference = (
            (self._reference.model.location or "the initial weights") if data.has_reference else "none"
        )
        yield f"Loss: {data.loss}, with beta {data.reward_scale:g}. Reference: {reference}"
        yield from super().describe()

    def _refuse_other_format(self) -> None:
        """Raises if the model has learnt a prompt template, which these pairs would not be put into."""
        if self.resumed or not self.config.init_from or self.data.plain_text is not None:
            return
        learnt = json.loads(starting_model(self.config).identity().get("chat_format") or "{}")
        if template := learnt.get("prompt_template"):
            raise TrainError(
                f"{self.config.init_from} was tuned on the prompt template {template!r}, and not on chats. Write that "
                "into the prompts and add `data.plain_text`=true, or add `data.plain_text`=false to train on chats."
            )
