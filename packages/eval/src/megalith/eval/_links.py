"""Finds the columns in which two files say which example a row is: ids, inputs, and whatever else they share."""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

from megalith.eval._chats import content_of, messages_in
from megalith.eval._fields import is_id_name, plain
from megalith.eval._source import Row, Source

_WHOLE_NUMBER = re.compile(r"\+?0*(\d+?)([.,]0+)?")
_NUMBER = re.compile(r"[-+\d.,e]*")
_WORD_OR_SIGN = re.compile(r"\w+|\S")


class Side(NamedTuple):
    source: Source
    rows: list[Row]

    def column(self, key: str) -> list[str]:
        return [_cell(row.record.get(key)) for row in self.rows]


class Link(NamedTuple):
    """A column of the references and one of the predictions, spelled so that partners are equal."""

    names: tuple[str, str]
    left: Sequence[str]
    right: Sequence[str]
    matched: int


def _cell(value: Any) -> str:
    if isinstance(value, list) and (messages := messages_in(value)):  # As `predict --chat` writes its inputs.
        return "\n".join(map(content_of, messages)).strip()
    if isinstance(value, list | tuple) and len(value) == 1:
        value = value[0]
    return value.strip() if isinstance(value, str) else "" if value is None else json.dumps(value)


def count_matches(left: Sequence[Hashable], right: Sequence[Hashable]) -> int:
    return (Counter(left) & Counter(right)).total()


def _link(names: tuple[str, str], left: Sequence[str], right: Sequence[str]) -> Link:
    return Link(names, left, right, count_matches(left, right))


def _is_complete(link: Link) -> bool:
    return link.matched == min(len(link.left), len(link.right))


def _is_unique(column: Sequence[str]) -> bool:
    return len(set(column)) == len(column)


def _is_numeric(column: Sequence[str]) -> bool:
    return all(map(_NUMBER.fullmatch, column))


def _respelled(link: Link, spell: Callable[[str], str]) -> Link:
    return _link(link.names, list(map(spell, link.left)), list(map(spell, link.right)))


def _plain_id(text: str) -> str:
    """Spreadsheets and data frames turn 007 into 7 or 7.0."""
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(text)) else text.casefold()


def _plain_text(text: str) -> str:
    """What a tokenizer leaves of a text, with a space at either end so that only whole words match."""
    return f" {' '.join(_WORD_OR_SIGN.findall(unicodedata.normalize('NFKC', text).casefold()))} "


def serial_numbers(column: Sequence[str]) -> list[int]:
    """The numbers in ids that differ in nothing else, as q3, q1 and q7 do; otherwise none."""
    parts = [part for text in column if (part := re.fullmatch(r"(\D*)(\d{1,18})(\.0+)?", text))]
    is_serial = len(parts) == len(column) and len({part[1] for part in parts}) == 1
    return [int(part[2]) for part in parts] if is_serial else []


def row_numbers(column: Sequence[str]) -> list[int] | None:
    """The position that each id has among the others, if they count without a gap."""
    numbers = serial_numbers(column)
    lowest = min(numbers, default=0)
    positions = [number - lowest for number in numbers]
    return positions if sorted(positions) == list(range(len(column))) else None


def counts_rows(column: Sequence[str]) -> bool:
    """Whether the ids say no more than the order does."""
    return row_numbers(column) == list(range(len(column)))


def _id_link(names: tuple[str, str], left: Side, right: Side) -> Link:
    exact = _link(names, left.column(names[0]), right.column(names[1]))
    if _is_complete(exact):
        return exact
    loose = _respelled(exact, _plain_id)
    return (
        loose
        if loose.matched > exact.matched and _is_unique(loose.left) and _is_unique(loose.right)
        else exact
    )


def _are_the_same_ids(link: Link) -> bool:
    """Judges fields that are only named like ids."""
    if not (_is_unique(link.left) and _is_unique(link.right)):
        return False
    if not is_id_name(link.names[1]):  # A data frame's index is often new in each file.
        return _is_complete(link) and not counts_rows(link.right)
    if plain(link.names[0]) == plain(link.names[1]) or _is_complete(link):
        return True
    return link.matched > 0 and not _is_numeric(link.right)  # Unrelated numbers overlap by chance.


def id_link(left: Side, right: Side) -> Link | None:
    """The ids of the two files. They may have nothing in common."""
    found = []
    for names in product(left.source.ids, right.source.ids):
        link = _id_link(names, left, right)
        if names == (left.source.keys.get("id"), right.source.keys.get("id")):
            if link.matched:
                return link
        elif not _are_the_same_ids(link):
            continue
        found.append(link)
    return max(found, key=lambda link: (link.matched, is_id_name(link.names[1])), default=None)


def input_link(left: Side, right: Side) -> Link | None:
    """The inputs of the two files. They may have nothing in common."""
    found = []
    for names in product(left.source.inputs, right.source.inputs):
        link = _link(names, left.column(names[0]), right.column(names[1]))
        if not (any(link.left) and any(link.right)):
            continue
        if not _is_complete(link):
            loose = _respelled(link, _plain_text)
            link = max(link, loose, *_unwrapped(loose), key=lambda link: link.matched)
        # A "source" that names a few corpora is no input.
        if link.matched or (tells_rows_apart(link.left) and tells_rows_apart(link.right)):
            found.append(link)
    return max(found, key=lambda link: (link.matched, len(set(link.left))), default=None)


def tells_rows_apart(column: Sequence[Hashable]) -> bool:
    return 2 * len(set(column)) > len(column)


def _unwrapped(link: Link) -> Iterator[Link]:
    """The ways to read one side's inputs as the other's inside a prompt."""
    if not _is_complete(link):
        yield _link(link.names, link.left, _inner_texts(link.right, link.left))
        yield _link(link.names, _inner_texts(link.left, link.right), link.right)


def _inner_texts(prompts: Sequence[str], texts: Sequence[str]) -> Sequence[str]:
    """Replaces each prompt with the text that it contains, if there is one."""
    if len(prompts) == len(texts) and all(map(str.__contains__, prompts, texts)):
        return texts
    rows_with: dict[str, list[int]] = defaultdict(list)
    paired = set(prompts).intersection(texts)
    for row, prompt in enumerate(prompts):
        if prompt not in paired:
            for word in set(prompt.split()):
                rows_with[word].append(row)
    places = {}
    for text in dict.fromkeys(text for text in texts if text not in paired):
        rows = min((rows_with[word] for word in text.split()), key=len, default=[])
        places[text] = [row for row in rows if text in prompts[row]]
    inner = list(prompts)
    # The rarest text is written last, since one that many prompts contain is part of their template.
    for text in sorted(places, key=lambda text: (-len(places[text]), len(text))):
        for row in places[text]:
            inner[row] = text
    return inner


def _naming_columns(side: Side) -> list[tuple[str, list[str]]]:
    """Leaves out numbers other than ids, such as ranks and lengths, which unrelated rows share too."""
    columns = ((key, side.column(key)) for key in side.source.others)
    return [(key, column) for key, column in columns if is_id_name(key) or not _is_numeric(column)]


def other_links(left: Side, right: Side) -> Iterator[Link]:
    """The further columns whose values the files share."""
    for (key, own), (name, other) in product(_naming_columns(left), _naming_columns(right)):
        link = _link((key, name), own, other)
        if _is_complete(link) and (
            plain(key) == plain(name) or (_is_unique(link.left) and not _is_numeric(link.left))
        ):
            yield link


def label_link(left: Side, right: Side) -> Iterator[Link]:
    """The labels that a file of predictions carries, if they are those of the references."""
    for key in right.source.labels:
        link = _link((key, key), [_cell(row.references) for row in left.rows], right.column(key))
        if _is_complete(link):
            yield link
