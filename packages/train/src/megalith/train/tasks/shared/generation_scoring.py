"""Scores a language model in `megalith test`: by its perplexity, or by the text that it generates."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from megalith.eval import Scorer
from megalith.train.config.registry import flag_of
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.evaluation import Direction
from megalith.train.interfaces.test_job import TestRequest, TestResult
from megalith.train.tasks.shared.generation import generate_all

logger = logging.getLogger("megalith.train")

LOSS_METRICS = ("loss", "perplexity", "word_perplexity", "bits_per_byte")
"""The values of --metric that follow from the loss, and so need no generated text."""

METRIC_OPTIONS = ("average", "positive_class", "language")
"""The options of `test` that are passed on to the metric."""

_LARGEST_EXPONENT = 700  # A float overflows soon after e^700.


def perplexity(mean_loss: float) -> float:
    """Returns the exponential of a mean loss, capped so that it stays finite."""
    return math.exp(min(mean_loss, _LARGEST_EXPONENT))


def asks_for_text_metric(request: TestRequest) -> bool:
    """Returns whether --metric names a metric that compares generated text with references."""
    return request.metric not in (None, *LOSS_METRICS)


def score_directions(scorer: Scorer) -> dict[str, Direction]:
    """Returns the scorer's scores that a run logs, each with "min" or "max", whichever is better."""
    better: Direction = "max" if scorer.higher_is_better else "min"
    directions: dict[str, Direction] = dict.fromkeys(scorer.keys, better)
    if scorer.counts_unknown:
        directions["unknown_predictions"] = "min"
    return directions | {scorer.name: better}


class TextMetric:
    """The metric that the request names for generated text, or else exact match."""

    def __init__(self, request: TestRequest) -> None:
        name = str(request.metric) if asks_for_text_metric(request) else "exact_string_match"
        options = {key: value for key in METRIC_OPTIONS if (value := getattr(request, key)) is not None}
        self.scorer = Scorer(name, labels_are_strings=True, **options)
        self.eval_options = " ".join(
            f"{flag_of(key)} {value}" for key, value in {"metric": name, **options}.items()
        )

    def result(
        self,
        inputs: Sequence[str],
        predictions: Sequence[Mapping[str, Any]],
        references: Sequence[str],
        other_scores: Mapping[str, float],
    ) -> TestResult:
        """Returns the metric's scores followed by the others, and a row for each prediction."""
        rows = [
            {"input": text, **prediction, "label": reference}
            for text, prediction, reference in zip(inputs, predictions, references, strict=True)
        ]
        scores = self.scorer.score([row["pred"] for row in rows], references)
        return TestResult({**scores, **other_scores}, rows)


def predict_greedily(
    runner: BatchRunner,
    prompts: Sequence[Sequence[int]],
    decode: Callable[[list[int]], dict[str, Any]],
    *,
    end_ids: Sequence[int],
    max_new_tokens: int,
) -> list[dict[str, Any]]:
    """Returns what `decode` makes of each prompt's new ids, with `truncated` added where they met a limit."""
    outputs = generate_all(runner, prompts, end_ids=end_ids, max_new_tokens=max_new_tokens)
    truncated = sum(output.ending == "limit" for output in outputs)
    if truncated and runner.is_first_rank:
        logger.warning(
            f"{truncated:,} of the {len(prompts):,} predictions had not ended after {max_new_tokens:,} tokens "
            "(--max-new-tokens), or at the model's last position."
        )
    return [decode(ids) | ({"truncated": True} if ending == "limit" else {}) for ids, _, ending in outputs]
