"""The one source of the names under which evaluations are logged, and of their directions."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple, get_args

from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.evaluation import Direction, Evaluation, Part
from megalith.train.interfaces.spec import ModelSpec

_LOSS_PREFIX = {"validation": "val", "test": "test"}
_OF_TRAINING: dict[str, Direction] = {"loss": "min", "step": "max"}
_LARGEST_EXPONENT = 20


class Metric(NamedTuple):
    """The mean of one value over some evaluations."""

    key: str
    """loss, a term of it, or a score."""
    direction: Direction
    evaluations: list[int]
    is_exponential: bool = False

    def value(self, results: Sequence[Mapping[str, float]]) -> float:
        mean = fmean(results[number][self.key] for number in self.evaluations)
        return math.exp(min(mean, _LARGEST_EXPONENT)) if self.is_exponential else mean


def name_metrics(
    config: RunConfig, part: Part, evaluations: Sequence[Evaluation], spec: ModelSpec
) -> dict[str, Metric]:
    """In the order in which they are logged."""
    prefix, terms = _LOSS_PREFIX[part], [name for name in spec.losses if name not in spec.regularisers]
    everyone = list(range(len(evaluations)))
    means = {f"{prefix}_{key}": Metric(key, "min", everyone) for key in ("loss", *terms) if evaluations}
    own: dict[str, Metric] = {}
    for number, evaluation in enumerate(evaluations):
        _check(evaluation, {"loss", *terms}, [other.name for other in evaluations[:number]])
        scores: dict[str, Direction] = {"loss": "min"} if evaluation.name else {}
        for key, direction in (scores | dict(evaluation.metrics)).items():
            mean = means.setdefault(f"{part}_{key}", Metric(key, direction, []))
            if number not in mean.evaluations:
                mean.evaluations.append(number)
            if evaluation.name:
                own[f"{part}_{key}_{evaluation.name}"] = Metric(key, direction, [number])
    is_wanted = config.log.perplexity or config.checkpoint.monitor == "val_perplexity"
    if evaluations and is_wanted and spec.perplexity_loss:
        means[f"{prefix}_perplexity"] = Metric(spec.perplexity_loss, "min", everyone, is_exponential=True)
    return means | own


def monitored_direction(config: RunConfig, validation: Mapping[str, Metric]) -> Direction:
    """Raises if the monitored value is never logged."""
    checkpoint, known = (
        config.checkpoint,
        {name: one.direction for name, one in validation.items()} | _OF_TRAINING,
    )
    if config.duration.patience and checkpoint.monitor not in validation:
        raise TrainError(
            f"`duration.patience` follows `checkpoint.monitor`, which is {checkpoint.monitor}; use one of "
            f"{', '.join(validation)}."
            if validation
            else "`duration.patience` counts validations, and this run has none; add validation data, or remove it."
        )
    # A monitor stands in many files that have no validation data; there, newer is better.
    if checkpoint.enabled and validation and checkpoint.monitor not in known:
        raise TrainError(
            f"`checkpoint.monitor` is {checkpoint.monitor}, which is never logged; use one of {', '.join(known)}."
        )
    return known.get(checkpoint.monitor, "min") if checkpoint.mode == "auto" else checkpoint.mode


def _check(evaluation: Evaluation, losses: set[str], earlier_names: list[str | None]) -> None:
    if evaluation.name and evaluation.name in earlier_names:
        raise TrainError(f"two evaluations are called {evaluation.name}; give each a name of its own.")
    if not isinstance(evaluation.metrics, Mapping) or any(
        key in losses or direction not in get_args(Direction) for key, direction in evaluation.metrics.items()
    ):
        raise TrainError(
            f'the metrics are {evaluation.metrics}; give each name, which no loss may have, with "min" or "max".'
        )
