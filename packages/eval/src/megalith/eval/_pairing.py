"""Gives each reference its predictions: by ids or inputs where the files have them, and otherwise by position."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from megalith.eval._content import Content
from megalith.eval._errors import EvalError, quote, quote_some
from megalith.eval._fields import describe
from megalith.eval._links import Side
from megalith.eval._matching import Partners, match
from megalith.eval._source import Example, Row, Source

logger = logging.getLogger(__name__)

PAIR_BY = ("id", "input", "order")


def pair(
    references: Source, systems: list[Source], pair_by: str | None, empty_rows: str | None
) -> Iterator[Example]:
    """The examples, streamed if possible. The first system may be `references` itself, with both columns."""
    own = systems[0] is references
    examples: Iterator[Example] = ((row, (row.prediction,) if own else ()) for row in references)
    for system in systems[1:] if own else systems:
        examples = _join(examples, references, system, pair_by, empty_rows)
    return examples


def _join(
    examples: Iterable[Example],
    references: Source,
    system: Source,
    pair_by: str | None,
    empty_rows: str | None,
) -> Iterator[Example]:
    rows: Iterable[Row] = system
    has_clues = references.ids or system.ids or system.labels or (references.others and system.others)
    if pair_by != "order" and (pair_by or has_clues):
        examples, rows = list(examples), list(rows)
        left, right = Side(references, [row for row, _ in examples]), Side(system, rows)
        if examples and rows and (partners := match(left, right, pair_by)) is not None:
            return _by_partners(examples, partners, references, right)
    if references.is_table or system.is_table:
        examples, rows = _lined_up(list(examples), list(rows), references, system, empty_rows)
    return _by_position(iter(examples), iter(rows), references, system)


def _extended(example: Example, partner: Row, references: Source, system: Source) -> Example:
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
    examples: list[Example], partners: Partners, references: Source, right: Side
) -> Iterator[Example]:
    system, rows = right
    for example, j in zip(examples, partners, strict=True):
        yield (
            (example[0], (*example[1], None))
            if j is None
            else _extended(example, rows[j], references, system)
        )
    taken = set(partners)
    if unused := [row for j, row in enumerate(rows) if j not in taken and row.content is Content.FULL]:
        logger.warning(
            "%s: %s predictions have no reference in %s, and are not scored: %s.",
            system.name,
            f"{len(unused):,}",
            references.name,
            quote_some([row.id or describe(row.place) for row in unused], 3),
        )


def _lined_up(
    examples: list[Example], rows: list[Row], references: Source, system: Source, choice: str | None
) -> tuple[list[Example], list[Row]]:
    """A table's empty row either holds an example's place or is a gap. The other file's length tells which."""
    closed_up = (
        [example for example in examples if not _is_gap(example[0])],
        [row for row in rows if not _is_gap(row)],
    )
    as_they_are, without_gaps = (
        _pairs_of_places([row for row, _ in left], right) for left, right in ((examples, rows), closed_up)
    )
    if without_gaps is None or without_gaps == as_they_are or choice == "score":
        return examples, rows
    if as_they_are is None or choice == "skip":
        return closed_up
    raise EvalError(
        f"{system.name} and {references.name} have empty rows in different places. Give --empty-rows skip if "
        "these are not examples, or --empty-rows score if they are empty predictions and labels"
    )


def _is_gap(row: Row) -> bool:
    return row.content < Content.LINE


def _pairs_of_places(left: Sequence[Row], right: Sequence[Row]) -> list[tuple[object, object]] | None:
    """The rows that their order would pair, or None if it would leave an example over."""
    if any(row.content is Content.FULL for row in chain(left[len(right) :], right[len(left) :])):
        return None
    return [
        (own.place, other.place)
        for own, other in zip(left, right, strict=False)
        if Content.FULL in (own.content, other.content)
    ]


def _by_position(
    examples: Iterator[Example], partners: Iterator[Row], references: Source, system: Source
) -> Iterator[Example]:
    paired = 0
    for example in examples:
        if (partner := next(partners, None)) is None:
            _check_surplus((row for row, _ in chain([example], examples)), references, system, paired)
            return
        paired += 1
        yield _extended(example, partner, references, system)
    _check_surplus(partners, system, references, paired)


def _check_surplus(rows: Iterator[Row], longer: Source, shorter: Source, paired: int) -> None:
    """Raises if `longer` has rows left, other than the empty ones that editors and spreadsheets leave."""
    if (first := next(rows, None)) is None:
        return
    contents = [row.content for row in chain([first], rows)]
    if Content.FULL in contents:
        raise EvalError(
            f"{longer.name} has {paired + len(contents):,} rows but {shorter.name} has {paired:,}, so "
            f"{describe(first.place)} of the first has no partner. Rows are paired by their order: give "
            "both files one row for each example, or an id field"
        )
    if not longer.is_table:
        logger.warning(
            "%s and all after it are blank, have no partner, and are left out.", longer.where(first.place)
        )
