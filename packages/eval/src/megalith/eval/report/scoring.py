"""Scores files in one pass, and builds the report that the command prints."""

import heapq
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from megalith.eval._common.errors import raised_as
from megalith.eval._common.text_files import STANDARD_INPUT
from megalith.eval.errors import EvalError, UnusablePrediction
from megalith.eval.examples.empty_rows import EMPTY_ROWS
from megalith.eval.examples.pairing import PAIR_BY
from megalith.eval.examples.reading import open_files, read_examples
from megalith.eval.files.fields import USUAL_NAMES
from megalith.eval.files.no_answer_scores import with_no_answer_scores
from megalith.eval.files.overwriting import check_per_example
from megalith.eval.files.records import FORMATS
from megalith.eval.files.rows import Example, Row, RowReader
from megalith.eval.files.writing import json_lines_writer
from megalith.eval.metrics.base import Judge, Metric
from megalith.eval.scorer import Scorer, check_choice, class_report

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
    label_separator: str | None = None,
    per_class: bool = False,
) -> dict[str, Any]:
    """Returns the report that `megalith eval --json` prints. The arguments are that command's options.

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
    if label_separator is not None and not (label_separator and scorer._set_metric):
        raise EvalError(
            "--label-separator takes what stands between two labels, for --metric micro_f1, f1 or accuracy"
        )
    for role in fields:
        check_choice("a key of fields", role, USUAL_NAMES)
    if bootstrap is not None and not 1 <= bootstrap <= _MOST_RESAMPLES:
        raise EvalError(
            f"bootstrap must be a positive number of resamples, up to {_MOST_RESAMPLES:,}, not {bootstrap:,}; "
            f"{DEFAULT_RESAMPLES:,} is usual"
        )

    with raised_as(EvalError), ExitStack() as files:
        label_file, systems = open_files(
            files, system_paths, format, reference_path, references_format, fields, metric
        )
        metric = with_no_answer_scores(metric, systems, scores_path)
        metric, examples = read_examples(
            label_file, systems, metric, pair_by, empty_rows, scorer._set_metric, label_separator
        )
        judges: list[Judge[Any]] = [metric.outcome] * len(systems)
        if metric.needs_all_labels or not metric.reads_text:
            examples = list(examples)
            metric = metric.for_labels(text for row, _ in examples for text in row.references)
            judges = _judges(metric, label_file, systems, examples)

        write = None if per_example is None else files.enter_context(json_lines_writer(per_example))
        tally, missing, mistakes = _judge_examples(
            metric, judges, label_file, systems, examples, worst, write
        )
        tallies = [_system_tally(tally, i) for i in range(len(systems))]
        settings = metric.settings(tallies[0])
        if metric.settings(tallies[-1]) != settings:
            raise EvalError(
                f"only one of {systems[0].name} and {systems[-1].name} has a single score for each example, so "
                "they would be averaged differently; give --average macro"
            )
        summaries = [_summary(metric, tallies[i], reader, missing[i]) for i, reader in enumerate(systems)]

    report: dict[str, Any] = {**summaries[0], "metric": scorer.name, **settings}
    if per_class:
        report["per_class"] = class_report(metric, tallies[0])
    if compare is not None:
        difference = {key: summaries[0][key] - summaries[1][key] for key in metric.keys}
        report["comparison"] = {"file": systems[1].name, "scores": summaries[1], "difference": difference}
    if bootstrap or compare is not None:
        _add_intervals(report, metric, tally, bootstrap or DEFAULT_RESAMPLES, seed)
    if worst:
        report["worst"] = mistakes
    return report


@contextmanager
def _errors_naming(reader: RowReader) -> Iterator[None]:
    """Puts the file's name before the message of any EvalError in the block."""
    try:
        yield
    except EvalError as error:
        raise EvalError(f"{reader.name}: {error}") from None


def _judges(
    metric: Metric[Any], label_file: RowReader, systems: list[RowReader], examples: list[Example]
) -> list[Judge[Any]]:
    """Checks the labels, and returns for each system the function that gives its examples' outcomes."""
    if metric.reads_text:
        return [metric.outcome] * len(systems)
    labels: Counter[Any] = Counter()
    for row, _ in examples:
        try:
            labels[metric.outcome(None, row.references)] += 1
        except EvalError as error:
            raise EvalError(f"{label_file.where(row.place)}: {error}") from None
    with _errors_naming(label_file):
        metric.check_labels(labels)
    judges = []
    for i, system in enumerate(systems):
        with _errors_naming(system):
            judges.append(metric.judge([predictions[i] for _, predictions in examples], labels))
    return judges


def _judge_examples(
    metric: Metric[Any],
    judges: list[Judge[Any]],
    label_file: RowReader,
    systems: list[RowReader],
    examples: Iterable[Example],
    worst: int | None,
    write: Callable[[object], object] | None,
) -> tuple[Counter[tuple[Any, ...]], Counter[int], list[dict[str, Any]]]:
    """Judges every example, and passes its details to `write` if that is given.

    Returns the tally of all systems' joint outcomes, each system's number of missing predictions, and the first
    system's `worst` examples.
    """
    tally: Counter[tuple[Any, ...]] = Counter()
    missing: Counter[int] = Counter()
    heap: list[tuple[float, int, dict[str, Any]]] = []
    for number, (row, predictions) in enumerate(examples, 1):
        judged = []
        for i, text in enumerate(predictions):
            try:
                judged.append(judges[i](text, row.references))
            except EvalError as error:
                is_elsewhere = isinstance(error, UnusablePrediction) and systems[i] is not label_file
                partner = f", and its partner in {systems[i].name}" if is_elsewhere else ""
                raise EvalError(f"{label_file.where(row.place)}{partner}: {error}") from None
        outcomes = tuple(judged)
        tally[outcomes] += 1
        if None in predictions:
            missing.update(system for system, prediction in enumerate(predictions) if prediction is None)
        if write:
            write(_detail(metric, number, row, predictions, outcomes))
        if worst and (error_size := metric.error(outcomes[0])):
            heapq.heappush(heap, (error_size, -number, _detail(metric, number, row, predictions, outcomes)))
            if len(heap) > worst:
                heapq.heappop(heap)
    return tally, missing, [detail for *_, detail in sorted(heap, reverse=True)]


def _detail(
    metric: Metric[Any], number: int, row: Row, predictions: Sequence[str | None], outcomes: tuple[Any, ...]
) -> dict[str, Any]:
    """Returns one example's texts and scores, as `--per-example` and `--worst` show them."""
    own, *others = (
        {"pred": prediction, **metric.example_scores(outcome)}
        for prediction, outcome in zip(predictions, outcomes, strict=True)
    )
    known = {key: value for key, value in (("id", row.id), ("input", row.input)) if value is not None}
    detail = {"example": number, **known, "label": list(row.references), **own}
    return detail | {"other": others[0]} if others else detail


def _system_tally(joint: Counter[tuple[Any, ...]], system: int) -> Counter[Any]:
    """Returns one system's tally, out of the joint tally of all systems."""
    tally: Counter[Any] = Counter()
    for outcomes, count in joint.items():
        tally[outcomes[system]] += count
    return tally


def _summary(metric: Metric[Any], tally: Counter[Any], reader: RowReader, missing: int) -> dict[str, float]:
    """Returns one system's scores, and logs the metric's warnings about them."""
    warnings = metric.warnings(tally)
    if missing:
        warnings.append(f"{missing:,} of {tally.total():,} examples have no prediction and score 0.")
    for warning in warnings:
        logger.warning("%s: %s", reader.name, warning)
    return metric.summarize(tally) | {"missing": missing}


def _add_intervals(
    report: dict[str, Any], metric: Metric[Any], tally: Counter[tuple[Any, ...]], resamples: int, seed: int
) -> None:
    """Adds bootstrap intervals to the report, and p-values if it compares two systems."""
    from megalith.eval.report.bootstrap import intervals, p_values, resample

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
