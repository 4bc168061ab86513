"""Finds each prediction's no-answer score, in its own row or in a file of ids and scores."""

import logging
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import count
from typing import Any

from megalith.eval._best_threshold import BestThreshold, ScoredAnswer
from megalith.eval._content import Content
from megalith.eval._errors import EvalError, quote
from megalith.eval._metric import Metric
from megalith.eval._numbers import read_number
from megalith.eval._source import Row, Source
from megalith.eval._text_metrics import Squad

logger = logging.getLogger(__name__)

_SCORE, _SPAN = "no_answer_score", "best_span"


def with_no_answer_scores(metric: Metric[Any], systems: list[Source], path: str | None) -> Metric[Any]:
    """The metric to use. If there are scores it searches for a threshold, and `systems` now yield them."""
    if isinstance(metric, Squad) and metric.version == "2.0":
        searching = BestThreshold(metric)
    elif isinstance(metric, BestThreshold):
        searching = metric
    elif path is None:
        return metric
    else:
        raise EvalError("--no-answer-scores is for the metric squad, by the rules of v2.0; leave it out")

    lacking = [system for system in systems if _SCORE not in system.others]
    for system in systems:
        # They belong to the prediction, so they must not pair rows.
        system.others = [key for key in system.others if key not in (_SCORE, _SPAN)]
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
        listing = Source(path, "json", {}, ["pred"])
        systems[0].finish = partial(_from_listing, _read_listing(listing), listing.name)
        return searching
    if not lacking:
        for system in systems:
            system.finish = partial(_from_field, count())
        return searching
    if metric is searching:
        raise EvalError(f"{lacking[0].name} has no field {_SCORE!r}; add it, or give no_answer_scores")
    if len(lacking) < len(systems):
        logger.warning("%s has no field %r, so no best threshold is reported.", lacking[0].name, _SCORE)
    for system in lacking:
        system.finish = _without_score
    return metric


def _number(value: object) -> float:
    if not isinstance(value, str) or (number := read_number(value)) is None:
        raise EvalError(
            f"the no-answer score is {'null' if value is None else quote(value)}; give a finite number"
        )
    return number


def _read_listing(listing: Source) -> dict[str | None, tuple[float, int]]:
    """The score of each id, and its position in the file."""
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
    span = row.record.get(_SPAN)
    if not isinstance(span, str | None):
        raise EvalError(f"{_SPAN!r} is {quote(span)}; it must be the answer's text")
    return row._replace(prediction=ScoredAnswer.of(text, text if span is None else span, score, position))


def _from_listing(scores: Mapping[str | None, tuple[float, int]], name: str, row: Row) -> Row:
    if row.prediction is None:
        return row
    if row.id not in scores:
        raise EvalError(f"the id {quote(row.id)} has no score in {name}; add one")
    return _scored(row, row.prediction, *scores[row.id])


def _from_field(positions: Iterator[int], row: Row) -> Row:
    # A table's empty row may be padding, which is left out later.
    if row.prediction is None or row.content < Content.LINE:
        return row
    return _scored(row, row.prediction, _number(row.record[_SCORE]), next(positions))


def _without_score(row: Row) -> Row:
    if _SCORE in row.record:
        raise EvalError(f"this row has a {_SCORE!r} but the first has none; give every row one")
    return row
