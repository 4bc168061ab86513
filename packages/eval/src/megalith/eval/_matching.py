"""Finds the row of predictions that belongs to each reference, from what the rows say about themselves."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain

from megalith.eval._errors import EvalError, quote, quote_some
from megalith.eval._links import (
    Link,
    Side,
    count_matches,
    counts_rows,
    id_link,
    input_link,
    label_link,
    other_links,
    row_numbers,
    serial_numbers,
    tells_rows_apart,
)

# For each reference, the position of its prediction; None where there is none.
Partners = Sequence[int | None]

_GIVE_IDS = "Give both files an id field, or give --pair-by order if their rows do correspond"


def match(left: Side, right: Side, pair_by: str | None) -> Partners | None:
    """None if the rows are to be paired by their order. `left` has the references."""
    ids = None if pair_by == "input" else id_link(left, right)
    if pair_by == "id":
        return _partners(ids.left, ids.right) if ids and ids.matched else _by_numbers(left, right)
    inputs = input_link(left, right)
    if pair_by == "input" and not (inputs and inputs.matched):
        raise EvalError(
            f"--pair-by input: {_both(left, right)} have no input in common; name the field with --input-field"
        )
    links = [inputs] if inputs and inputs.matched else []
    if ids and ids.matched:
        partners = _partners(ids.left, ids.right)
        # Ids that merely number the predictions give way to anything that says more.
        is_weak = counts_rows(ids.right)
        witnesses = chain(links, other_links(left, right)) if is_weak else links
        if (conflict := _conflict(witnesses, partners)) is None:
            if not links:
                _check_same_numbering(ids, left, right)
            return partners
        if not is_weak:
            raise EvalError(
                f"{_two_rows(left, right, *conflict)} have the same id, but the inputs of different examples; "
                "give --pair-by id or --pair-by input, whichever is right"
            )

    further = (
        other_links(left, right) if pair_by else chain(other_links(left, right), label_link(left, right))
    )
    for link in further:
        # A column may tell equal inputs apart, but not part rows that belong together.
        if not links or count_matches(*_keys([*links, link])) == links[0].matched:
            links.append(link)
    has_inputs = inputs is not None and inputs.matched and len(set(inputs.left)) > 1
    if not (has_inputs or (links and tells_rows_apart(_keys(links)[0]))):
        _check_order_is_plausible(left, right, ids, inputs, links)
    elif len(left.rows) != len(right.rows) or _conflict(links, range(len(right.rows))):
        return _by_links(links, left, right)
    return None


def _both(left: Side, right: Side) -> str:
    return f"{right.source.name} and {left.source.name}"


def _two_rows(left: Side, right: Side, i: int, j: int) -> str:
    return f"{right.source.where(right.rows[j].place)} and {left.source.where(left.rows[i].place)}"


def _keys(links: Sequence[Link]) -> tuple[list[Hashable], list[Hashable]]:
    return (
        list(zip(*(link.left for link in links), strict=True)),
        list(zip(*(link.right for link in links), strict=True)),
    )


def _groups(keys: Sequence[Hashable]) -> dict[Hashable, list[int]]:
    groups = defaultdict(list)
    for position, key in enumerate(keys):
        groups[key].append(position)
    return groups


def _partners(left: Sequence[Hashable], right: Sequence[Hashable]) -> Partners:
    """Rows with equal keys are paired in their order."""
    waiting = {key: iter(positions) for key, positions in _groups(right).items()}
    return [next(waiting[key], None) if key in waiting else None for key in left]


def _conflict(links: Iterable[Link], partners: Partners) -> tuple[int, int] | None:
    """Two rows that are paired although the prediction is for another reference. A mere respelling is not."""
    for link in links:
        known = set(link.left) - {""}
        for i, (own, j) in enumerate(zip(link.left, partners, strict=False)):
            if j is not None and link.right[j] != own and link.right[j] in known:
                return i, j
    return None


def _check_same_numbering(ids: Link, left: Side, right: Side) -> None:
    """Raises if numbers coincide only because each file counts for itself, as from 0 and from 1."""
    own, other = set(serial_numbers(ids.left)), set(serial_numbers(ids.right))
    if not (own and other) or ids.matched == min(len(own), len(other)):
        return
    shift = min(own) - min(other)
    if counts_rows(ids.right) or len(own & {number + shift for number in other}) > ids.matched:
        raise EvalError(
            f"the ids of {right.source.name} run from {min(other)} to {max(other)} and those of "
            f"{left.source.name} from {min(own)} to {max(own)}, and each has some that the other lacks. "
            "Give --pair-by order if the rows correspond, or --pair-by id if equal ids do"
        )


def _numbered(side: Side) -> tuple[str, list[int]] | None:
    """An id field that counts the rows, and its numbers; one that is out of order, if any is."""
    found = [(key, numbers) for key in side.source.ids if (numbers := row_numbers(side.column(key)))]
    return min(found, key=lambda entry: entry[1] == sorted(entry[1]), default=None)


def _by_numbers(left: Side, right: Side) -> Partners:
    """Takes ids for row numbers, where the other file has none or counts from elsewhere."""
    found = [_numbered(side) for side in (left, right)]
    if not any(found) or len(left.rows) != len(right.rows):
        raise EvalError(
            f"--pair-by id: {_both(left, right)} have no id in common, and no ids that number the rows of "
            "both; name the field with --id-field"
        )
    return _partners(*(entry[1] if entry else range(len(left.rows)) for entry in found))


def _check_order_is_plausible(
    left: Side, right: Side, ids: Link | None, inputs: Link | None, links: Sequence[Link]
) -> None:
    """Nothing says which rows belong together, so this raises if anything speaks against their order."""
    for noun, link in (("id", ids), ("input", inputs)):
        if link and not link.matched:
            own, other = (side.column(key)[0] for side, key in zip((left, right), link.names, strict=True))
            raise EvalError(
                f"{_both(left, right)} have no {noun} in common (one has {quote(other)}, the other "
                f"{quote(own)}); check that they are the same split, name the field with --{noun}-field, or "
                "give --pair-by order if their rows do correspond"
            )
    for link in links:
        if conflict := _conflict([link], range(len(right.rows))):
            raise EvalError(
                f"{_two_rows(left, right, *conflict)} differ in {quote(link.names[1])}, whose values come in "
                f"another order. {_GIVE_IDS}"
            )
    numbered = [_numbered(side) for side in (left, right)]
    if all(numbered) and len({tuple(entry[1]) for entry in numbered if entry}) == 1:
        return
    for side, entry in zip((left, right), numbered, strict=True):
        if entry and entry[1] != sorted(entry[1]):
            raise EvalError(
                f"{side.source.name}: the field {quote(entry[0])} numbers the rows in another order "
                f"({quote_some(side.column(entry[0]), 3)}), and the other file has no such ids. Give --pair-by "
                "id if these are the other file's row numbers, or --pair-by order if the rows correspond"
            )


def _by_links(links: Sequence[Link], left: Side, right: Side) -> Partners:
    own, other = _keys(links)
    partners = _partners(own, other)
    taken = [j for j in partners if j is not None]
    fields = quote_some(dict.fromkeys(link.names[1] for link in links))
    if len(taken) < min(len(own), len(other)):
        spare = min(set(range(len(other))).difference(taken))
        raise EvalError(
            f"{_two_rows(left, right, partners.index(None), spare)} have no partner with the same {fields}, "
            f"and the other rows do not line up. {_GIVE_IDS}"
        )
    keeps_order = taken == sorted(taken)
    candidates = _groups(other)
    for key, rows in _groups(own).items():
        if not (given := candidates.get(key)) or (keeps_order and len(given) == len(rows)):
            continue
        one_label = len({frozenset(left.rows[i].references) for i in rows}) == 1
        one_prediction = len({right.rows[j].prediction for j in given}) == 1
        # Which is whose does not matter if every choice gives the same score.
        if not ((one_label and len(given) <= len(rows)) or (one_prediction and len(given) >= len(rows))):
            raise EvalError(
                f"{_two_rows(left, right, rows[0], given[0])} share their {fields} with other rows, and the "
                f"files are not in the same order, so it is not known which belong together. {_GIVE_IDS}"
            )
    return partners
