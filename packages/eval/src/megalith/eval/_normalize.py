"""Turns an answer into the tokens that exact match and F1 compare."""

import re
import string
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

# Kana (full and half width), the iteration marks, and Han with its extensions.
_UNSPACED = (
    "\u3005-\u3007\u3040-\u30ff\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U000323af"
)
_CHARACTER_OR_WORD = f"[{_UNSPACED}]|[^\\s{_UNSPACED}]+"
_NOT_ALPHANUMERIC = re.compile(r"[^\w\s]|_")
_ASCII_PUNCTUATION = string.punctuation.encode()
_ENGLISH_ARTICLES = frozenset({"a", "an", "the"})
_ENGLISH_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


class Normalizer(NamedTuple):
    description: str
    tokens: Callable[[str], list[str]]
    by_character: bool = False


def has_unspaced_script(text: str) -> bool:
    """Whether the text holds Chinese or Japanese characters."""
    return not text.isascii() and re.search(f"[{_UNSPACED}]", text) is not None


def _english_tokens(text: str) -> list[str]:
    # Deleting bytes is several times quicker than str.translate, and UTF-8 keeps ASCII bytes unambiguous.
    raw = text.lower().encode("utf-8", "surrogatepass").translate(None, _ASCII_PUNCTUATION)
    text = raw.decode("utf-8", "surrogatepass")
    if not (text.isascii() and text.isprintable()):
        return _ENGLISH_ARTICLE.sub(" ", text).split()
    # Only letters, digits and spaces are left, so the spaces are the only word boundaries.
    words = text.split()
    if _ENGLISH_ARTICLES.isdisjoint(words):
        return words
    return [word for word in words if word not in _ENGLISH_ARTICLES]


def _unless_punctuation(match: re.Match[str]) -> str:
    mark = match[0]
    return "" if mark in string.punctuation or unicodedata.category(mark).startswith("P") else mark


def _without_punctuation(text: str) -> str:
    return _NOT_ALPHANUMERIC.sub(_unless_punctuation, text.lower())


def _character_tokens(text: str) -> list[str]:
    return re.findall(_CHARACTER_OR_WORD, _without_punctuation(text))


def _word_tokens(articles: list[str], text: str) -> list[str]:
    return [word for word in _without_punctuation(text).split() if word not in articles]


def _words(dropped: str, articles: str = "") -> Normalizer:
    return Normalizer(f"words; drops {dropped}", partial(_word_tokens, articles.split()))


_CHARACTERS = Normalizer("characters; drops case and Unicode punctuation", _character_tokens, True)

NORMALIZERS = {
    "en": Normalizer("words; drops case, ASCII punctuation and a/an/the", _english_tokens),
    "zh": _CHARACTERS,
    "ja": _CHARACTERS,
    "de": _words(
        "case, Unicode punctuation and German articles",
        "das dem den der des die ein eine einem einen einer eines",
    ),
    "es": _words("case, Unicode punctuation and Spanish articles", "el la las los un una unas unos"),
    "other": _words("case and Unicode punctuation"),
}
