"""Joins the references with each system's predictions, to make examples."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from megalith.eval._common.text_files import Place, describe
from megalith.eval.errors import EvalError, quote, quote_some
from megalith.eval.examples.columns import Table
from megalith.eval.examples.matching import Partners, find_partners
from megalith.eval.files.rows import Content, Example, Row, RowReader

logger = logging.getLogger(__name__)

PAIR_BY = ("id", "input", "order")


def pair(
    references: RowReader, systems: list[RowReader], pair_by: str | None, empty_rows: str | None
) -> Iterator[Example]:
    """Returns the examples, as a stream if possible. The first system may be `references` itself, with both roles."""
    is_one_file = systems[0] is references
    examples: Iterator[Example] = ((row, (row.prediction,) if is_one_file else ()) for row in references)
    for system in systems[1:] if is_one_file else systems:
        examples = _add_system(examples, references, system, pair_by, empty_rows)
    return examples


def _add_system(
    examples: Iterable[Example],
    references: RowReader,
    system: RowReader,
    pair_by: str | None,
    empty_rows: str | None,
) -> Iterator[Example]:
    """Returns the examples with one more prediction each."""
    rows: Iterable[Row] = system
    if pair_by in ("id", "input") or (pair_by is None and _can_show_order(references, system)):
        examples, rows = list(examples), list(rows)
        tables = Table(references, [row for row, _ in examples]), Table(system, rows)
        if examples and rows and (partners := find_partners(*tables, pair_by)) is not None:
            return _by_partners(examples, rows, partners, references, system)
    if references.is_csv or system.is_csv:
        examples, rows = _without_gaps(list(examples), list(rows), references, system, empty_rows)
    return _by_order(iter(examples), iter(rows), references, system)


def _can_show_order(references: RowReader, system: RowReader) -> bool:
    """Returns whether the files have any field that could pair their rows or contradict their order."""
    has_shared_fields = system.label_keys or (
        (references.other_keys or references.input_keys) and system.other_keys
    )
    return bool(has_shared_fields or references.numbering_keys or system.numbering_keys)


def _with_prediction(example: Example, partner: Row, references: RowReader, system: RowReader) -> Example:
    """Returns the example with its partner's prediction, and with the partner's input if it has none."""
    row, predictions = example
    if "label" in system.keys and set(partner.references) != set(row.references):
        raise EvalError(
            f"{system.where(partner.place)} has the label {quote(list(partner.references))}, but "
            f"{references.where(row.place)} has {quote(list(row.references))}; a comparison needs the same "
            "examples, or one file of answers in --references"
        )
    if row.input is None and partner.input is not None:
        row = row._replace(input=partner.input)
    if partner.content > row.content:
        row = row._replace(content=partner.content)
    return row, (*predictions, partner.prediction)


def _by_partners(
    examples: list[Example], rows: list[Row], partners: Partners, references: RowReader, system: RowReader
) -> Iterator[Example]:
    """Yields each example with its partner's prediction, and then warns of predictions that have no reference."""
    for (row, predictions), partner in zip(examples, partners, strict=True):
        if partner is None:
            yield row, (*predictions, None)
        else:
            yield _with_prediction((row, predictions), rows[partner], references, system)
    taken = set(partners)
    if unused := [row for j, row in enumerate(rows) if j not in taken and row.content is Content.FULL]:
        logger.warning(
            "%s: %s predictions have no reference in %s, and are not scored: %s.",
            system.name,
            f"{len(unused):,}",
            references.name,
            quote_some([row.id or describe(row.place) for row in unused], 3),
        )


def _without_gaps(
    examples: list[Example], rows: list[Row], references: RowReader, system: RowReader, choice: str | None
) -> tuple[list[Example], list[Row]]:
    """Returns both files without their tables' empty rows, if those are gaps and not empty predictions or labels.

    They are gaps if only that reading gives every row a partner. If both readings do, the user must choose.
    """
    kept_examples = [example for example in examples if example[0].content > Content.LEFTOVER]
    kept_rows = [row for row in rows if row.content > Content.LEFTOVER]
    if choice == "score" or (len(kept_examples), len(kept_rows)) == (len(examples), len(rows)):
        return examples, rows
    with_gaps = _paired_places([row for row, _ in examples], rows)
    without_gaps = _paired_places([row for row, _ in kept_examples], kept_rows)
    if without_gaps in (None, with_gaps):
        return examples, rows
    if with_gaps is None or choice == "skip":
        return kept_examples, kept_rows
    raise EvalError(
        f"{system.name} and {references.name} have empty rows in different places. Give --empty-rows skip if "
        "these are not examples, or --empty-rows score if they are empty predictions and labels"
    )


def _paired_places(left: Sequence[Row], right: Sequence[Row]) -> list[tuple[Place, Place]] | None:
    """Returns the places of the rows that their order would pair, or None if it would leave a full row over."""
    if any(row.content is Content.FULL for row in chain(left[len(right) :], right[len(left) :])):
        return None
    return [
        (own.place, other.place)
        for own, other in zip(left, right, strict=False)
        if Content.FULL in (own.content, other.content)
    ]


def _by_order(
    examples: Iterator[Example], partners: Iterator[Row], references: RowReader, system: RowReader
) -> Iterator[Example]:
    """Yields each example with the prediction at its position, and raises if the files differ in length."""
    paired = 0
    for example in examples:
        if (partner := next(partners, None)) is None:
            _check_surplus((row for row, _ in chain([example], examples)), references, system, paired)
            return
        paired += 1
        yield _with_prediction(example, partner, references, system)
    _check_surplus(partners, system, references, paired)


def _check_surplus(rows: Iterator[Row], longer: RowReader, shorter: RowReader, paired: int) -> None:
    """Raises if `longer` has rows left, other than the empty ones that editors and spreadsheets leave."""
    if (first := next(rows, None)) is None:
        return
    contents = [row.content for row in chain([first], rows)]
    if Content.FULL in contents:
        raise EvalError(
            f"{longer.name} has {paired + len(contents):,} rows but {shorter.name} has {paired:,}, so "
            f"{describe(first.place)} of the first has no partner. Rows are paired by their order: give "
            "both files one row for each example, or a field of ids (--id-field)"
        )
    if not longer.is_csv:
        logger.warning(
            "%s and all after it are blank, have no partner, and are left out.", longer.where(first.place)
        )
