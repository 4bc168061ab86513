"""Reads CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from .errors import FormatError

CONLL_NAME = re.compile(
    r"\.(conll\w*|bio|iob2?|bmes|bioes|annotated)(\.txt)?(\.(gz|zst|bz2|xz))?$", re.IGNORECASE
)

_COMMENT = re.compile(r"# ([^\t]*[=:][^\t]+|newdoc|newpar|id [^\t]+\t?.*)")
_HEADER = re.compile(r"(word|token)s?\s+(\S+\s+)*(tag|label|ner)s?", re.IGNORECASE)
# A line of CoNLL-U has 10 cells, of which these are the form and the universal part of speech.
_UNIVERSAL_WIDTH, _UNIVERSAL_COLUMNS = 10, (1, 3)


LINES_TO_JUDGE = 50  # `has_tagged_words` needs no more than these.


def conll_sentences(
    text: Iterable[str], columns: Sequence[int | None], name: str
) -> Iterator[tuple[int, list[list[str]]]]:
    """Yields each sentence's first line number, with its words and any tags. `columns` has the numbers of those.

    None stands for the usual column: the first and the last, or in CoNLL-U the form and the universal part of speech.
    `name` is what errors call the file.
    """
    width, places, is_universal = 0, list[int](), False
    lines = ((number, line.strip(" \t\r\n")) for number, line in enumerate(text, 1))
    rows = ((number, line) for number, line in lines if not _is_markup(number, line))
    for is_sentence, sentence in itertools.groupby(rows, key=lambda row: bool(row[1])):
        first, words = 0, []
        for number, line in sentence if is_sentence else ():
            cells = [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.split(" +", line)
            if not width:
                width, is_universal = len(cells), len(cells) == _UNIVERSAL_WIDTH and cells[0][:1] == "1"
                usual = _UNIVERSAL_COLUMNS if is_universal else (0, -1)
                places = [usual[n] if place is None else place for n, place in enumerate(columns)]
            if len(cells) != width or width < len(places):
                fix = f"Give each line {max(width, len(places))} cells, with the word and its tag"
                raise FormatError(
                    f"{name}, line {number}: {line[:40]!r} has {len(cells)} cell(s). {fix}, and put a blank line "
                    "after each sentence."
                )
            if missing := [place for place in places if not -width <= place < width]:
                raise FormatError(
                    f"{name}, line {number}: there is no column {missing[0]}. Give one of 0 to {width - 1}."
                )
            if not is_universal or cells[0].isdecimal():  # A range such as 1-2 repeats the words below it.
                first = first or number
                words.append([cells[place] for place in places])
        if words:
            yield first, [list(column) for column in zip(*words, strict=True)]


def has_tagged_words(lines: Iterable[str], is_tag: Callable[[str], bool]) -> bool:
    """Returns whether these lines start a CoNLL file, and are not plain text, lines of tags or a table."""
    try:
        sentences = [cells for _, cells in conll_sentences(lines, (None, None), "")]
    except FormatError:
        return False
    words, tags = ([cell for cells in sentences for cell in cells[side]] for side in (0, 1))
    return bool(tags) and all(map(is_tag, tags)) and not all(map(is_tag, words))


def _is_markup(number: int, line: str) -> bool:
    """Returns whether a line is a header, a comment or the start of a document, and so holds no word."""
    is_header = number == 1 and _HEADER.fullmatch(line)
    return bool(is_header or line.startswith("-DOCSTART-") or _COMMENT.fullmatch(line))
