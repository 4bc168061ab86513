"""Names the values that evaluations log, and says for each whether lower or higher is better."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, get_args

from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.evaluation import Direction, Evaluation, Part
from megalith.train.interfaces.spec import ModelSpec

_LOSS_PREFIX = {"validation": "val", "test": "test"}
_TRAINING_VALUES: dict[str, Direction] = {"loss": "min", "step": "max"}
_LARGEST_EXPONENT = 20


class Metric(NamedTuple):
    """A logged value, which is the mean of one result over some evaluations."""

    key: str
    """The result's name in each evaluation: "loss", a term of the loss, or a score."""
    direction: Direction
    evaluations: list[int]
    """The numbers of the evaluations to average."""
    is_exponential: bool = False
    """Whether the mean's exponential is logged, as for a perplexity."""

    def value(self, results: Sequence[Mapping[str, float]]) -> float:
        """Returns the value to log, from the results of all the part's evaluations."""
        mean = fmean(results[number][self.key] for number in self.evaluations)
        return math.exp(min(mean, _LARGEST_EXPONENT)) if self.is_exponential else mean


def subset_key(name: str) -> str:
    """Returns the key of a subset's loss among the results of its evaluation."""
    return f"loss of {name}"


def name_metrics(
    config: RunConfig, part: Part, evaluations: Sequence[Evaluation], spec: ModelSpec
) -> dict[str, Metric]:
    """Returns the part's metrics by their logged names, in order: the means first, and then each named set's own."""
    prefix = _LOSS_PREFIX[part]
    terms = [name for name in spec.losses if name not in spec.regularisers]
    every_set = list(range(len(evaluations)))
    means = {f"{prefix}_{key}": Metric(key, "min", every_set) for key in ("loss", *terms) if evaluations}
    per_set: dict[str, Metric] = {}
    for number, evaluation in enumerate(evaluations):
        _check_evaluation(evaluation, {"loss", *terms}, [other.name for other in evaluations[:number]])
        scores: dict[str, Direction] = {"loss": "min"} if evaluation.name else {}
        for name in evaluation.subsets:
            per_set[f"{prefix}_loss_{name}"] = Metric(subset_key(name), "min", [number])
        for key, direction in (scores | dict(evaluation.metrics)).items():
            mean = means.setdefault(f"{part}_{key}", Metric(key, direction, []))
            if number not in mean.evaluations:
                mean.evaluations.append(number)
            if evaluation.name:
                per_set[f"{part}_{key}_{evaluation.name}"] = Metric(key, direction, [number])
    is_wanted = config.log.perplexity or config.checkpoint.monitor == "val_perplexity"
    if evaluations and is_wanted and spec.perplexity_loss:
        means[f"{prefix}_perplexity"] = Metric(spec.perplexity_loss, "min", every_set, is_exponential=True)
    return means | per_set


def monitored_direction(config: RunConfig, validation: Mapping[str, Metric]) -> Direction:
    """Returns whether `checkpoint.monitor` is better when lower or higher. Raises if that value is never logged."""
    checkpoint = config.checkpoint
    known = {name: metric.direction for name, metric in validation.items()} | _TRAINING_VALUES
    if config.duration.patience and checkpoint.monitor not in validation:
        raise TrainError(
            f"`duration.patience` follows `checkpoint.monitor`, which is {checkpoint.monitor}; use one of "
            f"{', '.join(validation)}."
            if validation
            else "`duration.patience` counts validations, and this run has none; add validation data, or remove it."
        )
    # Many config files name a monitor and have no validation data. Their newest checkpoint counts as the best.
    if checkpoint.enabled and validation and checkpoint.monitor not in (*known, "val_loss"):
        raise TrainError(
            f"`checkpoint.monitor` is {checkpoint.monitor}, which is never logged; use one of {', '.join(known)}."
        )
    return known.get(checkpoint.monitor, "min") if checkpoint.mode == "auto" else checkpoint.mode


def _check_evaluation(evaluation: Evaluation, losses: set[str], earlier_names: list[str | None]) -> None:
    """Raises if an evaluation's name is taken, or if its metrics are not declared properly."""
    if evaluation.name and evaluation.name in earlier_names:
        raise TrainError(f"two evaluations are called {evaluation.name}; give each a name of its own.")
    if not isinstance(evaluation.metrics, Mapping) or any(
        key in losses or direction not in get_args(Direction) for key, direction in evaluation.metrics.items()
    ):
        raise TrainError(
            f'the metrics are {evaluation.metrics}; give each name, which no loss may have, with "min" or "max".'
        )
