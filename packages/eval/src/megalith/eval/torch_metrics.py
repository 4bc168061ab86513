"""Exact match and F1 as `torchmetrics.Metric` classes, for other training loops. Importing this loads torch.

Each takes `update(predictions, labels)` with the arguments of `Scorer.score`, or with the dicts of torchmetrics'
own SQuAD metric. The state is two sums, so `compute()` is right however unevenly the examples are spread.
"""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from typing import Any

from megalith.eval.errors import EvalError
from megalith.eval.scorer import Scorer

if find_spec("torchmetrics") is None:
    raise EvalError(
        "megalith.eval.torch_metrics needs torchmetrics, which is not installed. "
        "Run `pip install torchmetrics`, or install megalith-eval with its [torchmetrics] extra."
    )

import torch
from torchmetrics import Metric

__all__ = ["ExactStringMatch", "SquadExactMatch", "SquadF1"]


class _MeanScore(Metric):
    """Averages one of a scorer's scores over all the examples that it is given."""

    is_differentiable = False
    higher_is_better = True
    full_state_update = False

    def __init__(self, scorer: Scorer, key: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._scorer, self._key = scorer, key
        # MetricCollection updates only one of several metrics whose states have equal names and values after
        # the first batch, so metrics that differ must name their states differently.
        settings = scorer._metric.settings({})
        rules = (settings.get("language", ""), settings.get("squad_version", "").replace(".", ""))
        self._sum_and_count = "_".join([key, *rules, "sum_and_count"])
        self.add_state(self._sum_and_count, torch.zeros(2, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, predictions: Any, labels: Any) -> None:
        """Adds a batch of predictions and their labels."""
        predictions, labels = (
            [given] if isinstance(given, Mapping) else given for given in (predictions, labels)
        )
        if any(isinstance(item, Mapping) for item in (*predictions, *labels)):
            predictions, labels = _paired_by_id(predictions, labels)
        if len(predictions) == len(labels) == 0:
            return
        scores = self._scorer._metric.summarize(self._scorer._tally_pairs(predictions, labels))
        state = getattr(self, self._sum_and_count)
        batch = state.new_tensor([scores[self._key] * scores["total"], scores["total"]])
        setattr(self, self._sum_and_count, state + batch)

    def compute(self) -> torch.Tensor:
        """Returns the mean over all examples of all ranks, or 0 if there were none."""
        total, count = getattr(self, self._sum_and_count)
        return total / count.clamp(min=1)


def _paired_by_id(
    predictions: Sequence[Any], labels: Sequence[Any]
) -> tuple[list[str | None], list[list[str]]]:
    """Returns the texts of torchmetrics' SQuAD dicts. A question without a prediction gets None, and scores 0."""
    try:
        by_id = {prediction["id"]: prediction["prediction_text"] for prediction in predictions}
        return [by_id.get(label["id"]) for label in labels], [
            list(label["answers"]["text"]) for label in labels
        ]
    except (KeyError, TypeError) as error:
        raise EvalError(
            'give texts on both sides, or dicts on both: {"id": ..., "prediction_text": ...} for each prediction, '
            'and {"id": ..., "answers": {"text": [...]}} for each label'
        ) from error


class SquadExactMatch(_MeanScore):
    """Computes SQuAD's exact match, from 0 to 100."""

    def __init__(self, *, language: str | None = None, squad_version: str = "2.0", **kwargs: Any) -> None:
        super().__init__(Scorer(language=language, squad_version=squad_version), "exact_match", **kwargs)


class SquadF1(_MeanScore):
    """Computes SQuAD's token F1, from 0 to 100."""

    def __init__(self, *, language: str | None = None, squad_version: str = "2.0", **kwargs: Any) -> None:
        super().__init__(Scorer(language=language, squad_version=squad_version), "f1", **kwargs)


class ExactStringMatch(_MeanScore):
    """The share of predictions that equal a label, from 0 to 1."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(Scorer("exact_string_match"), "exact_string_match", **kwargs)
