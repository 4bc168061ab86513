"""Finds the records in JSON. Beside training's tables, these may be a list of texts, or an object of ids and texts."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain, islice
from typing import Any

from megalith.eval._common.errors import FormatError
from megalith.eval._common.json_files import detect_json_lines, document_rows, json_decoder, parse_line
from megalith.eval._common.squad import squad_questions
from megalith.eval._common.text_files import Lines, Place
from megalith.eval.errors import quote
from megalith.eval.files.fields import Fields

_Items = Iterator[tuple[Place, Any]]

# Numbers keep their spelling, since they are compared as text.
_decoder = partial(json_decoder, parse_int=str, parse_float=str)


def json_records(name: str, lines: Lines, fields: Fields) -> tuple[_Items, Mapping[str, str] | None]:
    """Returns the `items` and the `fixed_keys` of a JSON file's `Records`."""
    is_json_lines, lines = detect_json_lines(lines)
    if is_json_lines:
        decoder = _decoder()
        return ((n, parse_line(line, name, n, decoder)) for n, line in lines if line.strip()), None

    decoder = _decoder(object_pairs_hook=partial(_without_repeated_keys, name))
    items = document_rows(name, lines, fields.is_row, decoder)
    head = list(islice(items, 2))
    match head:
        case [(int(), dict(document))] if isinstance(wrapped := document.get("predictions"), list):
            items = ((f"item {number}", item) for number, item in enumerate(wrapped, 1))
            head = list(islice(items, 1))
        case [(int(), dict(document))] if not fields.is_row(list(document)):
            entries = ((f"id {quote(key)}", {"id": key, "text": value}) for key, value in document.items())
            return entries, {"id": "id", "text": "text"}
    items = chain(head, items)
    if not head or isinstance(head[0][0], int):  # These are top-level values, and not the items of a list.
        return items, None
    if not isinstance(first := head[0][1], dict):
        return ((place, {"text": item}) for place, item in items), {"text": "text"}
    return _questions(name, items) if "paragraphs" in first else items, None


def _without_repeated_keys(name: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds an object, and raises if a key occurs twice, which the json module would hide."""
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise FormatError(f"{name}: the id or key {quote(key)} occurs twice; remove one")
    return result


def _questions(name: str, articles: _Items) -> _Items:
    """Yields the questions of a SQuAD dataset."""
    for article_number, (_, article) in enumerate(articles, 1):
        paragraphs = article.get("paragraphs") if isinstance(article, dict) else None
        questions = squad_questions(paragraphs, f"{name}, article {article_number}")
        for number, (_, _, question) in enumerate(questions, 1):
            yield f"article {article_number}, question {number}", question
