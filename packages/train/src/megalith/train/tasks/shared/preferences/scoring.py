"""Scores a model on pairs, in the same way during a run and in `megalith test`."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalith.eval import write_rows
from megalith.models import Readout
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.data import digest_of
from megalith.train.interfaces.evaluation import Direction, Evaluation, Runner
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestJob, TestRequest, TestResult
from megalith.train.tasks.shared.preferences.encoder import ComparisonEncoder
from megalith.train.tasks.shared.preferences.objective import (
    ComparisonObjective,
    ComparisonSamples,
    ComparisonSpec,
)
from megalith.train.tasks.shared.preferences.pairs import read_pairs
from megalith.train.tasks.shared.preferences.settings import (
    FORMAT_KEY,
    TIME_KEY,
    ComparisonColumns,
    ComparisonFormat,
)
from megalith.train.tasks.shared.preferences.table import has_pairs
from megalith.train.tasks.shared.scored_sets import ScoredSet

SCORES: Mapping[str, Direction] = {"accuracy": "max", "margin": "max"}
COLUMNS = tuple(ComparisonColumns.model_fields)
TEST_OPTIONS = ("predictions", "max_length", "plain_text")

Columns = Mapping[str, Tensor]
"""A value for each pair, by the name of a loss or a statistic."""


def joined(batches: Sequence[Columns]) -> Columns:
    """Returns the values of several micro-batches as those of one."""
    return {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}


def prediction_rows(samples: ComparisonSamples, indices: np.ndarray, values: Columns) -> list[dict[str, Any]]:
    """Returns a row for each pair. Its `input` is the pair's place, and its `pred` the answer that is preferred."""
    rewards = zip(
        *(values[name].tolist() for name in ("accuracy", "chosen_reward", "rejected_reward")), strict=True
    )
    return [
        {
            "input": samples.sets[owner].place(number),
            "pred": "chosen" if is_right else "rejected",
            "label": "chosen",
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        for owner, number, (is_right, chosen, rejected) in zip(*samples.locate(indices), rewards, strict=True)
    ]


class ComparisonEvaluation(Evaluation):
    """Logs the loss, the accuracy and the margin on one file, all from one pass."""

    metrics = SCORES
    scores_losses = True
    source: ComparisonSamples

    def __init__(
        self, samples: ComparisonSamples, objective: ComparisonObjective, scored: ScoredSet, loss: object
    ) -> None:
        """Makes the evaluation of one set. `loss` stands for the settings that decide what the scores mean."""
        digest = digest_of(samples.sets[0].digest, loss)
        super().__init__(samples, scored.name_if_needed, micro_size=scored.micro_size, digest=digest)
        self._objective, self._predictions_file = objective, scored.predictions_file()
        self.output_rows = objective.pair_input

    def score(self, runner: Runner) -> dict[str, float]:
        """Returns the means of the scores and of the loss's terms."""
        values = joined(runner.read(self, self._objective.read))
        if file := self._predictions_file:
            runner.once(lambda: write_rows(file, prediction_rows(self.source, self.indices, values)))
        return {name: float(values[name].double().mean()) for name in (*SCORES, *self._objective.losses)}


def like_training(
    model: OpenedModel, encoder_class: type[ComparisonEncoder], **changes: Any
) -> ComparisonEncoder:
    """Returns an encoder with the format of the model's run, if it had one, and the `changes` that are not None."""
    stored = ComparisonFormat.model_validate_json(model.identity.get(FORMAT_KEY) or "{}")
    given = {name: value for name, value in changes.items() if value is not None}
    if "plain_text" in given:
        if (word := str(given["plain_text"]).lower()) not in ("true", "false"):
            raise TrainError(f"--plain-text is {word}; give true or false.")
        given["plain_text"] = word == "true"
    if (length := given.get("max_length")) and not 4 <= length <= (model.config.position_limit or length):
        raise TrainError(
            f"--max-length is {length}; give 4 to {model.config.max_positions}, the model's positions."
        )
    began = model.identity.get(TIME_KEY)
    now = datetime.fromisoformat(began) if began else datetime.now()
    return encoder_class(model.tokenizer, model.config, stored.model_copy(update=given), now)


def columns_for(model: OpenedModel, file: str, options: Mapping[str, str]) -> ComparisonColumns:
    """Returns training's columns if the file has them, and otherwise the usual ones, with those of --column."""
    trained = ComparisonFormat.model_validate_json(model.identity.get(FORMAT_KEY) or "{}").columns
    named: dict[str, Any] = {role: name for role, name in options.items() if role in COLUMNS}
    named["ignore"] = [*(trained.ignore or ()), *filter(None, options.get("ignore", "").split(","))] or None
    like_trained = trained.model_copy(update=named)
    return like_trained if has_pairs(file, like_trained) else ComparisonColumns(**named)


def holds_pairs(model: OpenedModel, request: TestRequest) -> bool:
    """Returns whether --column, or else the first file's columns, say that its rows are preferences."""
    if request.columns.keys() & {"chosen", "rejected"}:
        return True
    file = request.files[0]
    columns = columns_for(model, file, request.columns)
    if (
        "reference_model" not in request.options
    ):  # A model that learnt the chosen answers as chats is tested on those.
        as_chats = json.loads(model.identity.get("chat_format") or "{}").get("columns", {})
        columns = columns.model_copy(
            update={"ignore": [*(columns.ignore or ()), *(as_chats.get("ignore") or ())]}
        )
    is_other = request.columns.keys() - set(COLUMNS) or request.header is False
    return not is_other and has_pairs(file, columns)


class ComparisonTest(TestJob):
    """Reads preferences as the model's training did, and scores them. A subclass sets `objective` and `samples`."""

    eval_options = "--metric accuracy --class-labels chosen,rejected"
    metrics: Mapping[str, Direction] = {"loss": "min", **SCORES}
    objective: ComparisonObjective
    samples: ComparisonSamples

    def read(
        self, model: OpenedModel, request: TestRequest, encoder_class: type[ComparisonEncoder]
    ) -> ComparisonSamples:
        """Returns the pairs of all the files."""
        changes = {"max_length": request.max_length, "plain_text": request.options.get("plain_text")}
        sets = []
        for file in request.files:
            columns = columns_for(model, file, request.columns)
            encoder = like_training(model, encoder_class, columns=columns, **changes)
            sets.append(read_pairs(file, encoder, is_training=False))
        return ComparisonSamples(sets)

    def run(self, runner: BatchRunner) -> TestResult:
        """Returns the means over the pairs, and each pair's rewards."""
        values = self.values(runner, self.objective.read)
        values = {**values, "loss": torch.stack([values[name] for name in self.objective.losses]).sum(0)}
        scores = {name: float(values[name].double().mean()) for name in self.metrics}
        rows = prediction_rows(self.samples, np.arange(len(self.samples)), values)
        return TestResult(scores | {"total": len(rows)}, rows)

    def values(self, runner: BatchRunner, readout: Readout) -> Columns:
        """Returns what the readout gives for each pair with the runner's model, in the files' order."""
        spec = ComparisonSpec(self.objective)

        def values_of(rows: np.ndarray) -> Columns:
            inputs = spec.prepare(self.samples.batch(rows)).inputs
            return read_out(runner, inputs, readout)

        batches = runner.batches([length for pairs in self.samples.sets for length in pairs.lengths()])
        order = torch.from_numpy(np.concatenate(batches).argsort())
        return {name: values[order] for name, values in joined(runner.map(values_of, batches)).items()}


def read_out(runner: BatchRunner, inputs: Mapping[str, Tensor], readout: Readout) -> Columns:
    """Returns, on the host, what the readout makes of one prepared batch, without the model's auxiliary outputs."""
    found: dict[str, Tensor] = {}

    def keep(*arguments: Any) -> dict[str, Tensor]:
        found.update(readout(*arguments))
        return {}

    runner.model(**{name: tensor.to(runner.device) for name, tensor in inputs.items()}, readout=keep)
    return {name: values.cpu() for name, values in found.items()}
