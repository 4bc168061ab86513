"""Finds each prediction's no-answer score, in its own row or in a file of ids and scores."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from itertools import count
from typing import Any

from megalith.eval.errors import EvalError, quote
from megalith.eval.files.fields import Fields
from megalith.eval.files.rows import Content, Row, RowReader
from megalith.eval.metrics.base import Metric
from megalith.eval.metrics.best_threshold import BestThreshold, ScoredAnswer
from megalith.eval.metrics.numbers import read_number
from megalith.eval.metrics.squad import Squad

logger = logging.getLogger(__name__)

_SCORE, _SPAN = "no_answer_score", "best_span"


def with_no_answer_scores(metric: Metric[Any], systems: list[RowReader], path: str | None) -> Metric[Any]:
    """Returns the metric to use, which searches for the best threshold if there are no-answer scores.

    In that case it sets up each of `systems` to attach the scores to its predictions.
    """
    if isinstance(metric, Squad) and metric.version == "2.0":
        searching = BestThreshold(metric)
    elif isinstance(metric, BestThreshold):
        searching = metric
    elif path is None:
        return metric
    else:
        raise EvalError("--no-answer-scores is for the metric squad, by the rules of v2.0; leave it out")

    lacking = [system for system in systems if _SCORE not in system.other_keys]
    for system in systems:
        # They belong to the prediction, so they must not pair rows.
        system.other_keys = [key for key in system.other_keys if key not in (_SCORE, _SPAN)]
    if path is not None:
        if len(systems) > 1:
            raise EvalError(
                f"--no-answer-scores has one system's scores, but --compare needs both; give each row a {_SCORE!r}"
            )
        if "id" not in systems[0].keys:
            raise EvalError(
                f"{systems[0].name} has no ids, by which --no-answer-scores gives its scores; name their field "
                f"with --id-field, or give each row a {_SCORE!r}"
            )
        with ExitStack() as files:
            listing = RowReader(files, path, "json", Fields({}), ["pred"])
            systems[0].finish_row = partial(_from_listing, _read_listing(listing), listing.name)
        return searching
    if not lacking:
        for system in systems:
            system.finish_row = partial(_from_field, count())
        return searching
    if metric is searching:
        raise EvalError(f"{lacking[0].name} has no field {_SCORE!r}; add it, or give no_answer_scores")
    if len(lacking) < len(systems):
        logger.warning("%s has no field %r, so no best threshold is reported.", lacking[0].name, _SCORE)
    for system in lacking:
        system.finish_row = _without_score
    return metric


def _number(value: object) -> float:
    if not isinstance(value, str) or (number := read_number(value)) is None:
        raise EvalError(
            f"the no-answer score is {'null' if value is None else quote(value)}; give a finite number"
        )
    return number


def _read_listing(listing: RowReader) -> dict[str | None, tuple[float, int]]:
    """Returns the score of each id in a file of scores, and its position there."""
    if "id" not in listing.keys:
        raise EvalError(f'{listing.name} has no ids; write it like {{"<id>": 0.5, ...}}')
    scores: dict[str | None, tuple[float, int]] = {}
    for position, row in enumerate(listing):
        try:
            scores[row.id] = _number(row.prediction), position
        except EvalError as error:
            raise EvalError(f"{listing.where(row.place)}: {error}") from None
    return scores


def _scored(row: Row, text: str, score: float, position: int) -> Row:
    """Returns the row with a prediction that carries its no-answer score."""
    span = row.record.get(_SPAN)
    if not isinstance(span, str | None):
        raise EvalError(f"{_SPAN!r} is {quote(span)}; it must be the answer's text")
    return row._replace(prediction=ScoredAnswer.of(text, text if span is None else span, score, position))


def _from_listing(scores: Mapping[str | None, tuple[float, int]], name: str, row: Row) -> Row:
    """Returns the row with the score that a file of scores has for its id."""
    if row.prediction is None:
        return row
    if row.id not in scores:
        raise EvalError(f"the id {quote(row.id)} has no score in {name}; add one")
    return _scored(row, row.prediction, *scores[row.id])


def _from_field(positions: Iterator[int], row: Row) -> Row:
    """Returns the row with the score in its own field."""
    # A table's empty row may be padding, which is left out later.
    if row.prediction is None or row.content < Content.PLACEHOLDER:
        return row
    return _scored(row, row.prediction, _number(row.record[_SCORE]), next(positions))


def _without_score(row: Row) -> Row:
    """Returns the row, and raises if it has a score although the first row had none."""
    if _SCORE in row.record:
        raise EvalError(f"this row has a {_SCORE!r} but the first has none; give every row one")
    return row
