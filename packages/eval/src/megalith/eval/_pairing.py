"""Finds the prediction for each reference: by id where both files have ids, and otherwise by position."""

import logging
from collections.abc import Iterator
from itertools import chain

from megalith.eval._errors import EvalError, quote, quote_some
from megalith.eval._fields import describe
from megalith.eval._source import Row, Source

logger = logging.getLogger(__name__)

# The row of the references, and the prediction of each system; None where one is missing.
Example = tuple[Row, tuple[str | None, ...]]


def pair(references: Source, systems: list[Source]) -> Iterator[Example]:
    """Streams the examples. The first system may be `references` itself, a file with both columns."""
    own = systems[0] is references
    examples: Iterator[Example] = ((row, (row.prediction,) if own else ()) for row in references)
    for system in systems[1:] if own else systems:
        join = _by_id if "id" in references.keys and "id" in system.keys else _by_position
        examples = join(examples, references, system)
    return examples


def _extended(example: Example, partner: Row, references: Source, system: Source) -> Example:
    row, predictions = example
    if "label" in system.keys and set(partner.references) != set(row.references):
        raise EvalError(
            f"{system.where(partner.place)} has the label {quote(list(partner.references))}, but "
            f"{references.where(row.place)} has {quote(list(row.references))}; a comparison needs the same "
            "examples in the same order, or ids"
        )
    if row.input is None and partner.input is not None:
        row = row._replace(input=partner.input)
    return row, (*predictions, partner.prediction)


def _by_id(examples: Iterator[Example], references: Source, system: Source) -> Iterator[Example]:
    unused = {row.id: row for row in system}
    available = len(unused)
    for example in examples:
        row, predictions = example
        partner = unused.pop(row.id, None)
        yield _extended(example, partner, references, system) if partner else (row, (*predictions, None))
    if len(unused) == available:
        raise EvalError(
            f"{system.name} and {references.name} have no id in common (one has "
            f"{quote(next(iter(unused)))}, the other {quote(row.id)}); check that they are the same split, "
            "or name the field with --id-field"
        )
    if unused:
        logger.warning(
            "%s: %s predictions have an id that %s lacks, and are not scored: %s.",
            system.name,
            f"{len(unused):,}",
            references.name,
            quote_some(unused, 3),
        )


def _by_position(examples: Iterator[Example], references: Source, system: Source) -> Iterator[Example]:
    partners = iter(system)
    paired, last = 0, None
    for example in examples:
        if (partner := next(partners, None)) is None:
            left = chain([example], examples)
            # A blank label that another system has answered is a real example.
            rows = (row._replace(prediction="".join(filter(None, given))) for row, given in left)
            _check_surplus(rows, references, system, paired)
            break
        paired, last = paired + 1, example[0]
        yield _extended(example, partner, references, system)
    else:
        _check_surplus(partners, system, references, paired)
    for source in (references, system):
        if "id" in source.keys:
            logger.warning("Only %s has ids, so rows are paired by their order.", source.name)
    if references.kind == "text" and last and _is_blank(last):
        logger.warning(
            "%s is blank and is scored as an empty label. Delete it if it is not an example.",
            references.where(last.place),
        )


def _is_blank(row: Row) -> bool:
    return not (row.id or row.input or "".join([row.prediction or "", *row.references]).strip())


def _check_surplus(rows: Iterator[Row], longer: Source, shorter: Source, paired: int) -> None:
    """Raises if `longer` has rows left, other than the blank lines that editors leave at the end."""
    if (first := next(rows, None)) is None:
        return
    count, all_blank = 0, not longer.kind.startswith("json")
    for row in chain([first], rows):
        count += 1
        all_blank = all_blank and _is_blank(row)
    if not all_blank:
        raise EvalError(
            f"{longer.name} has {paired + count:,} rows but {shorter.name} has {paired:,}, so "
            f"{describe(first.place)} of the first has no partner. Rows are paired by their order: give "
            "both files one row for each example, or an id field"
        )
    logger.warning(
        "%s and all after it are blank, have no partner, and are left out.", longer.where(first.place)
    )
