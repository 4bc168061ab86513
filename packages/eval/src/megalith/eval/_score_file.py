"""Scores files in one pass, and builds the report that the command prints."""

import heapq
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from megalith.eval._class_examples import class_examples
from megalith.eval._classification import Classification
from megalith.eval._empty_rows import EMPTY_ROWS, real_examples
from megalith.eval._errors import EvalError, UnusablePrediction
from megalith.eval._fields import USUAL_NAMES, DatasetFields, keys_called
from megalith.eval._lines import STANDARD_INPUT
from megalith.eval._metric import Judge, Metric
from megalith.eval._no_answer_scores import with_no_answer_scores
from megalith.eval._overwrite import check_per_example
from megalith.eval._pairing import PAIR_BY, pair
from megalith.eval._scorer import Scorer, check_choice
from megalith.eval._source import FORMATS, Example, Row, Source
from megalith.eval._write import json_lines_writer

logger = logging.getLogger(__name__)

DEFAULT_RESAMPLES = 1000
_MOST_RESAMPLES = 1_000_000

FilePath = str | os.PathLike[str]


def score_file(
    predictions: FilePath,
    references: FilePath | None = None,
    *,
    scorer: Scorer | None = None,
    format: str | None = None,
    references_format: str | None = None,
    fields: Mapping[str, str] | None = None,
    pair_by: str | None = None,
    empty_rows: str | None = None,
    compare: FilePath | None = None,
    bootstrap: int | None = None,
    seed: int = 0,
    worst: int | None = None,
    per_example: FilePath | None = None,
    no_answer_scores: FilePath | None = None,
) -> dict[str, Any]:
    """The report that `megalith eval --json` prints; the arguments are that command's options.

    `scorer` defaults to SQuAD's metric. `fields` maps any of "pred", "label", "id" and "input" to the
    name that the files use for it.
    """
    scorer, fields = scorer or Scorer(), fields or {}
    metric = scorer._metric
    system_paths = [os.fspath(path) for path in (predictions, compare) if path is not None]
    reference_path = None if references is None else os.fspath(references)
    scores_path = None if no_answer_scores is None else os.fspath(no_answer_scores)
    inputs = [*system_paths, *filter(None, [reference_path, scores_path])]
    if inputs.count(STANDARD_INPUT) > 1:
        raise EvalError("only one file can come from standard input; give the others by name")
    if per_example is not None:
        check_per_example(os.fspath(per_example), inputs)
    for argument, value, choices in (
        ("format", format, FORMATS),
        ("references_format", references_format, FORMATS),
        ("pair_by", pair_by, PAIR_BY),
        ("empty_rows", empty_rows, EMPTY_ROWS),
    ):
        if value is not None:
            check_choice(argument, value, choices)
    for role in fields:
        check_choice("a key of fields", role, USUAL_NAMES)
    if bootstrap is not None and not 1 <= bootstrap <= _MOST_RESAMPLES:
        raise EvalError(
            f"bootstrap must be a positive number of resamples, up to {_MOST_RESAMPLES:,}, not {bootstrap:,}; "
            f"{DEFAULT_RESAMPLES:,} is usual"
        )

    open_system = partial(
        Source, kind=format, named=fields, takes_scores=not metric.reads_text, takes_tags=metric.reads_tags
    )
    if reference_path is None:
        answers = open_system(system_paths[0], needed=["pred", "label"])
        systems = [
            answers,
            *(open_system(path, needed=["pred"], optional=["label"]) for path in system_paths[1:]),
        ]
    else:
        systems = [open_system(path, needed=["pred"]) for path in system_paths]
        named = DatasetFields(fields, metric.reads_text)
        answers = Source(reference_path, references_format, named, ["label"], takes_tags=metric.reads_tags)
    _check_fields_are_used(fields, [answers, *systems])
    metric = with_no_answer_scores(metric, systems, scores_path)

    paired = pair(answers, systems, pair_by, empty_rows)
    # A class or a number cannot be empty, so for those an empty row is no example.
    examples: Iterable[Example] = real_examples(
        paired, answers, empty_rows or (None if metric.reads_text else "skip")
    )
    judges: list[Judge[Any]] = [metric.outcome] * len(systems)
    if reference_path is not None and metric.reads_text:
        examples = _as_tested(examples, answers, scorer.name == "exact_string_match")
    if isinstance(metric, Classification):
        examples = class_examples(list(examples), answers, metric.declared_classes)
    elif answers.class_names and (metric.reads_text or metric.reads_tags):
        examples = ((row._replace(references=answers.named(row.references)), own) for row, own in examples)
    if metric.needs_all_labels or not metric.reads_text:
        examples = list(examples)
        metric = metric.for_labels(text for row, _ in examples for text in row.references)
        judges = (
            [metric.outcome] * len(systems)
            if metric.reads_text
            else _judges(metric, answers, systems, examples)
        )

    with nullcontext() if per_example is None else json_lines_writer(per_example) as write:
        tally, missing, mistakes = _judge(metric, judges, answers, systems, examples, worst, write)
        tallies = [_own_tally(tally, i) for i in range(len(systems))]
        settings = metric.settings(tallies[0])
        if metric.settings(tallies[-1]) != settings:
            raise EvalError(
                f"only one of {systems[0].name} and {systems[-1].name} has a single score for each example, so "
                "they would be averaged differently; give --average macro"
            )
        summaries = [_summary(metric, tallies[i], source, missing[i]) for i, source in enumerate(systems)]

    report: dict[str, Any] = {**summaries[0], "metric": scorer.name, **settings}
    if compare is not None:
        difference = {key: summaries[0][key] - summaries[1][key] for key in metric.keys}
        report["comparison"] = {"file": systems[1].name, "scores": summaries[1], "difference": difference}
    if bootstrap or compare is not None:
        _add_intervals(report, metric, tally, bootstrap or DEFAULT_RESAMPLES, seed)
    if worst:
        report["worst"] = mistakes
    return report


def _as_tested(examples: Iterable[Example], answers: Source, is_exact: bool) -> Iterator[Example]:
    """As in `megalith test`, a blank input with a blank target is no example, and a target's outer spaces are free."""
    for row, own in examples:
        if (
            answers.kind == "text"
            and isinstance(row.input, str)
            and not (row.input + row.references[0]).strip()
        ):
            continue
        if is_exact:
            row = row._replace(
                references=list(dict.fromkeys([*row.references, *map(str.strip, row.references)]))
            )
        yield row, own


def _check_fields_are_used(fields: Mapping[str, str], sources: list[Source]) -> None:
    keys = [key for source in sources if source.has_named_fields for key in source.keys.values()]
    for role, name in fields.items():
        if not keys_called(name, keys) and not (role == "label" and sources[0].kind == "conll"):
            files = " or ".join(dict.fromkeys(source.name for source in sources))
            raise EvalError(f"no field {name!r} in {files}; correct --{role}-field, or leave it out")


@contextmanager
def _naming(source: Source) -> Iterator[None]:
    try:
        yield
    except EvalError as error:
        raise EvalError(f"{source.name}: {error}") from None


def _judges(
    metric: Metric[Any], answers: Source, systems: list[Source], examples: list[Example]
) -> list[Judge[Any]]:
    """How to read each system's predictions, once the labels are known to be sound."""
    labels: Counter[Any] = Counter()
    for row, _ in examples:
        try:
            labels[metric.outcome(None, row.references)] += 1
        except EvalError as error:
            raise EvalError(f"{answers.where(row.place)}: {error}") from None
    with _naming(answers):
        metric.check_labels(labels)
    judges = []
    for i, system in enumerate(systems):
        with _naming(system):
            judges.append(metric.judge([predictions[i] for _, predictions in examples], labels))
    return judges


def _judge(
    metric: Metric[Any],
    judges: list[Judge[Any]],
    answers: Source,
    systems: list[Source],
    examples: Iterable[Example],
    worst: int | None,
    write: Callable[[object], object] | None,
) -> tuple[Counter[tuple[Any, ...]], Counter[int], list[dict[str, Any]]]:
    """The joint tally of all systems, their missing predictions, and the first system's worst examples."""
    tally: Counter[tuple[Any, ...]] = Counter()
    missing: Counter[int] = Counter()
    heap: list[tuple[float, int, dict[str, Any]]] = []
    for number, (row, predictions) in enumerate(examples, 1):
        judged = []
        for i, text in enumerate(predictions):
            try:
                judged.append(judges[i](text, row.references))
            except EvalError as error:
                is_elsewhere = isinstance(error, UnusablePrediction) and systems[i] is not answers
                partner = f", and its partner in {systems[i].name}" if is_elsewhere else ""
                raise EvalError(f"{answers.where(row.place)}{partner}: {error}") from None
        outcomes = tuple(judged)
        tally[outcomes] += 1
        if None in predictions:
            missing.update(system for system, prediction in enumerate(predictions) if prediction is None)
        if write:
            write(_detail(metric, number, row, predictions, outcomes))
        if worst and (badness := metric.error(outcomes[0])):
            heapq.heappush(heap, (badness, -number, _detail(metric, number, row, predictions, outcomes)))
            if len(heap) > worst:
                heapq.heappop(heap)
    return tally, missing, [detail for *_, detail in sorted(heap, reverse=True)]


def _detail(
    metric: Metric[Any], number: int, row: Row, predictions: Sequence[str | None], outcomes: tuple[Any, ...]
) -> dict[str, Any]:
    own, *others = (
        {"pred": prediction, **metric.example_scores(outcome)}
        for prediction, outcome in zip(predictions, outcomes, strict=True)
    )
    known = {key: value for key, value in (("id", row.id), ("input", row.input)) if value is not None}
    detail = {"example": number, **known, "label": list(row.references), **own}
    return detail | {"other": others[0]} if others else detail


def _own_tally(joint: Counter[tuple[Any, ...]], system: int) -> Counter[Any]:
    tally: Counter[Any] = Counter()
    for outcomes, count in joint.items():
        tally[outcomes[system]] += count
    return tally


def _summary(metric: Metric[Any], tally: Counter[Any], source: Source, missing: int) -> dict[str, float]:
    warnings = metric.warnings(tally)
    if missing:
        warnings.append(f"{missing:,} of {tally.total():,} examples have no prediction and score 0.")
    for warning in warnings:
        logger.warning("%s: %s", source.name, warning)
    return metric.summarize(tally) | {"missing": missing}


def _add_intervals(
    report: dict[str, Any], metric: Metric[Any], tally: Counter[tuple[Any, ...]], resamples: int, seed: int
) -> None:
    from megalith.eval._bootstrap import intervals, p_values, resample

    draws = resample(metric, tally, resamples, seed)
    report["bootstrap"] = {
        "resamples": resamples,
        "seed": seed,
        "intervals": intervals(metric.keys, draws[0]),
    }
    if "comparison" in report:
        differences = draws[0] - draws[1]
        report["comparison"]["intervals"] = intervals(metric.keys, differences)
        report["comparison"]["p_values"] = p_values(metric.keys, differences)
