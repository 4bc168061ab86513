"""Reads JSON Lines as a stream, and whole JSON documents: lists, id-to-text maps and SQuAD datasets."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from megalith.eval._common.json_documents import rows_of_object
from megalith.eval._errors import EvalError, quote
from megalith.eval._fields import Place, Records, has_texts

# Numbers keep their spelling, since they are compared as text. pandas writes a missing value as NaN.
_AS_TEXT: dict[str, Any] = {"parse_int": str, "parse_float": str, "parse_constant": lambda _: None}
_SPACE = re.compile(r"\s*")


def read_json(lines: Iterator[str], name: str, named: Mapping[str, str]) -> Records:
    head: list[str] = []
    filled: list[str] = []
    for line in lines:
        head.append(line)
        if not line.isspace():
            filled.append(line.strip())
            if len(filled) == 2:
                break
    if len(filled) == 2 and _are_separate_objects(*filled):
        return Records(_json_lines(chain(head, lines), name))
    return _document("".join(chain(head, lines)), name, named)


def _are_separate_objects(first: str, second: str) -> bool:
    """Tells JSON Lines from one document spread over lines, even if one of the two lines is broken."""
    return first[0] == "{" and (first[-1] == "}" or (second[0] == "{" and first[-1] not in "[,:"))


def _broken(name: str, line: int, error: ValueError | RecursionError) -> EvalError:
    cause = "nested too deeply"
    if isinstance(error, json.JSONDecodeError):
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        cause += f", near {error.doc[max(0, error.pos - 10) : error.pos + 10]!r}"
    return EvalError(
        f"{name}, line {line}: not valid JSON ({cause}); repair the line, or write the file again if it "
        "was cut short"
    )


def _json_lines(lines: Iterable[str], name: str) -> Iterator[tuple[Place, Any]]:
    decode = json.JSONDecoder(**_AS_TEXT).decode
    for number, line in enumerate(lines, 1):
        if text := line.rstrip():
            try:
                yield number, decode(text)
            except (json.JSONDecodeError, RecursionError) as error:
                raise _broken(name, number, error) from None


def _values(text: str, name: str) -> Iterator[tuple[Place, Any]]:
    """Each top-level value with its line: one in a JSON document, many in the output of jq."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            raise _repeated_key(text, name, Counter(key for key, _ in pairs).most_common(1)[0][0])
        return result

    decode = json.JSONDecoder(object_pairs_hook=without_repeats, **_AS_TEXT).raw_decode
    line, start, end = 1, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        line += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise _broken(name, getattr(error, "lineno", line), error) from None
        yield line, value


def _repeated_key(text: str, name: str, key: str) -> EvalError:
    spellings = "|".join(re.escape(json.dumps(key, ensure_ascii=escaped)) for escaped in (True, False))
    starts = [match.start() for match in islice(re.finditer(rf"(?:{spellings})\s*:", text), 2)]
    places = [(text.count("\n", 0, start) + 1, start - text.rfind("\n", 0, start)) for start in starts]
    where = " and ".join(f"line {line} column {column}" for line, column in places)
    return EvalError(f"{name}: the id or key {quote(key)} occurs twice, at {where}; remove one")


def _document(text: str, name: str, named: Mapping[str, str]) -> Records:
    values = list(_values(text, name))
    if len(values) != 1:
        return Records(iter(values))
    document = values[0][1]
    if isinstance(document, dict):
        wrapped = rows_of_object(document, lambda keys: has_texts(keys, named)) or document.get("predictions")
        if isinstance(wrapped, list):
            document = wrapped
        elif has_texts(list(document), named):
            return Records(iter(values))
        else:
            entries = ((f"id {quote(key)}", {"id": key, "text": value}) for key, value in document.items())
            return Records(entries, {"id": "id", "text": "text"})
    if not isinstance(document, list):
        return Records(iter(values))
    items = ((f"item {number}", item) for number, item in enumerate(document, 1))
    if not document or not isinstance(document[0], dict):
        return Records(((place, {"text": item}) for place, item in items), {"text": "text"})
    if "paragraphs" in document[0]:
        return Records(_questions(document, name))
    return Records(items)


def _questions(articles: list[Any], name: str) -> Iterator[tuple[Place, Any]]:
    for a, article in enumerate(articles, 1):
        try:
            for p, paragraph in enumerate(article["paragraphs"], 1):
                for q, question in enumerate(paragraph["qas"], 1):
                    yield f"article {a}, paragraph {p}, question {q}", question
        except (KeyError, TypeError):
            raise EvalError(
                f"{name}, article {a}: not in SQuAD's form; each article needs a list 'paragraphs', and "
                "each paragraph a list 'qas'"
            ) from None
