"""Finds the prediction that belongs to each reference: by ids, or else by equal inputs, or else by order.

Nothing else pairs rows. Any other sign that the order is wrong stops the command, and the user decides.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from megalith.eval._common.columns import keys_named
from megalith.eval.errors import EvalError, quote
from megalith.eval.examples.columns import (
    Table,
    counts_rows,
    has_many_values,
    inputs_agree,
    misplaced_row,
    serial_numbers,
)

# For each reference, the position of its prediction, or None if it has none.
Partners = Sequence[int | None]

_WHOLE_NUMBER = re.compile(r"\+?0*(\d+?)([.,]0+)?")
_OR_ORDER = "or give --pair-by order if the rows do correspond"


def find_partners(references: Table, predictions: Table, pair_by: str | None) -> Partners | None:
    """Returns each reference's partner, or None if the rows are paired by their order.

    `pair_by` is "id" or "input" if the user has chosen, which turns off the checks against other fields.
    """
    if pair_by != "input" and (ids := _shared_ids(references, predictions)):
        return _by_ids(references, predictions, *ids, is_chosen=pair_by == "id")
    if pair_by != "id" and inputs_agree(references, predictions):
        if pair_by is None and not predictions.has_unique_inputs():  # Equal inputs may have changed places.
            _check_fields(references, predictions)
        return None
    if pair_by != "id" and references.input_key and predictions.input_key:
        return _by_inputs(references, references.input_key, predictions, predictions.input_key)
    if pair_by:
        raise EvalError(
            f"--pair-by {pair_by}: {predictions.reader.name} and {references.reader.name} do not both have {pair_by}s; "
            f"name the field with --{pair_by}-field"
        )
    if len(references.rows) == len(predictions.rows):
        _check_fields(references, predictions)
        _check_row_numbers(references, predictions)
    return None


def _shared_ids(references: Table, predictions: Table) -> tuple[list[str], list[str]] | None:
    """Returns both files' ids: the `id` fields, or else a field such as `qid` that both have and that is unique."""
    left, right = references.reader, predictions.reader
    pairs = [(key, same) for key in left.id_keys for same in keys_named(key, right.id_keys)]
    if "id" in left.keys and "id" in right.keys:
        pairs = [(left.keys["id"], right.keys["id"])]
    for left_key, right_key in pairs:
        ids = references.column(left_key), predictions.column(right_key)
        if not _one_has_all(*ids):
            normalized = list(map(_normalize_id, ids[0])), list(map(_normalize_id, ids[1]))
            ids = normalized if all(map(_is_unique, normalized)) else ids
        if all(map(_is_unique, ids)):
            return ids
    return None


def _normalize_id(text: str) -> str:
    """Returns an id in lower case, or a number in its shortest form, since spreadsheets turn 007 into 7 or 7.0."""
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(text)) else text.casefold()


def _by_ids(
    references: Table, predictions: Table, own: list[str], other: list[str], is_chosen: bool
) -> Partners:
    """Pairs rows with equal ids. Unless the user has chosen that, it raises if they seem to be different examples."""
    partners = _partners(own, other)
    both = f"{predictions.reader.name} and {references.reader.name}"
    firsts = f"(they start with {quote(other[0])} and {quote(own[0])})"
    if set(own).isdisjoint(other):
        raise EvalError(
            f"{both} have no id in common {firsts}. Check that they are the same split, name the field with "
            f"--id-field, give --pair-by input, {_OR_ORDER}"
        )
    if is_chosen:
        return partners
    only_count = counts_rows(other)  # Such ids may have been made up for this file alone, from 0 or from 1.
    if only_count and not _one_has_all(own, other):
        raise EvalError(
            f"{both} each have ids that the other lacks {firsts}. Give --pair-by id if equal ids are the same "
            f"example, {_OR_ORDER}"
        )
    left = Table(
        references.reader, [row for row, j in zip(references.rows, partners, strict=True) if j is not None]
    )
    right = Table(predictions.reader, [predictions.rows[j] for j in partners if j is not None])
    if references.input_key and predictions.input_key:
        known = set(references.column(references.input_key)) - {""}
        inputs = zip(left.column(references.input_key), right.column(predictions.input_key), strict=True)
        for row, (expected, found) in enumerate(inputs):
            if found != expected and found in known:
                raise EvalError(
                    f"{right.where(row)} and {left.where(row)} have the same id, but the inputs of different "
                    "examples; give --pair-by id or --pair-by input, whichever is right"
                )
    if only_count:
        _check_fields(left, right)
    return partners


def _by_inputs(references: Table, left_key: str, predictions: Table, right_key: str) -> Partners | None:
    """Pairs rows with equal inputs, and raises if that leaves rows over in both files, or leaves a choice.

    Returns None if the rows are in order and only a few inputs were altered, as by a tokenizer's <unk>.
    """
    own, other = references.column(left_key), predictions.column(right_key)
    if not _one_has_all(own, other):
        own = list(map("".join, references.normalized(left_key)))
        other = list(map("".join, predictions.normalized(right_key)))
    partners = _partners(own, other)
    if None in partners and (spare := set(range(len(other))).difference(partners)):
        altered = [text for expected, text in zip(own, other, strict=False) if text != expected]
        if len(own) == len(other) > 2 * len(altered) and set(own).isdisjoint(altered):
            _check_fields(references, predictions)
            return None
        raise EvalError(
            f"{predictions.where(min(spare))} and {references.where(partners.index(None))} have no partner with the "
            f"same input, in {quote(right_key)} and {quote(left_key)}. Check that the files are the same split, give "
            f"both an id field, name the inputs with --input-field, {_OR_ORDER}"
        )
    if _is_unique(own) and _is_unique(other):
        return partners
    candidates = _positions(other)
    for text, rows in _positions(own).items():
        given = candidates.get(text, [])
        # Which row gets which prediction does not matter if all of them have the same label.
        if given and (
            len(given) > len(rows) or len({frozenset(references.rows[i].references) for i in rows}) > 1
        ):
            raise EvalError(
                f"{predictions.where(given[0])} and {references.where(rows[0])} share their input with other rows, "
                "and the files are not in the same order, so it is not known which belong together. Give both files "
                f"an id field, {_OR_ORDER}"
            )
    return partners


def _check_fields(references: Table, predictions: Table) -> None:
    """Raises if a field of one file has the values of a field of the other in another order."""
    left, right = references.reader, predictions.reader
    columns = {key: references.column(key) for key in (*left.other_keys, *left.label_keys)}
    for right_key in (*right.other_keys, *right.label_keys):
        other, is_label = predictions.column(right_key), right_key in right.label_keys
        if other in columns.values() or (counts_rows(other) and not is_label):
            continue
        # Unrelated fields with few values can have the same ones by chance, so those are compared only by name.
        comparable = left.other_keys if has_many_values(other) else keys_named(right_key, left.other_keys)
        for left_key in left.label_keys if is_label else comparable:
            if (row := misplaced_row(columns[left_key], other)) is not None:
                raise EvalError(
                    f"{predictions.where(row)} and {references.where(row)} differ in {quote(right_key)} and "
                    f"{quote(left_key)}, whose values come in another order. Name the field that identifies a row "
                    f"with --id-field or --input-field, {_OR_ORDER}"
                )


def _check_row_numbers(references: Table, predictions: Table) -> None:
    """Raises if a field numbers one file's rows in another order, unless the other file has the same numbers."""
    for table, other in ((references, predictions), (predictions, references)):
        for key in table.reader.numbering_keys:
            ids = table.column(key)
            numbers = serial_numbers(ids)
            has_no_gap = numbers and max(numbers) - min(numbers) + 1 == len(set(numbers)) == len(numbers)
            if (
                has_no_gap
                and not counts_rows(ids)
                and ids not in map(other.column, other.reader.numbering_keys)
            ):
                raise EvalError(
                    f"{table.reader.name}: the field {quote(key)} numbers the rows in another order. Name the ids of "
                    f"both files with --id-field, sort this one, {_OR_ORDER}"
                )


def _partners(left: Sequence[str], right: Sequence[str]) -> Partners:
    """Returns for each text of `left` the position of an equal text in `right`. Repeated texts pair in their order."""
    if _is_unique(right):  # This takes much less memory than a list for each text.
        positions = {text: position for position, text in enumerate(right)}
        return [positions.pop(text, None) for text in left]
    waiting = {text: iter(found) for text, found in _positions(right).items()}
    return [next(waiting[text], None) if text in waiting else None for text in left]


def _positions(column: Sequence[str]) -> dict[str, list[int]]:
    """Returns the positions at which each text stands."""
    positions = defaultdict(list)
    for position, text in enumerate(column):
        positions[text].append(position)
    return positions


def _is_unique(column: Sequence[str]) -> bool:
    return len(set(column)) == len(column)


def _one_has_all(left: Sequence[str], right: Sequence[str]) -> bool:
    """Returns whether one column has every value of the other."""
    return set(left).issuperset(right) or set(right).issuperset(left)
