"""Turns an answer into the tokens that exact match and F1 compare."""

import re
import string
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

# Kana (full and half width), Bopomofo, the iteration marks, Han with its extensions, and Yi.
_EAST_ASIAN = (
    "\u3005-\u3007\u3040-\u312f\u31f0-\u31ff\u3400-\u4dbf\u4e00-\u9fff\ua000-\ua48f\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U000323af"
)
# Thai, Lao, Tibetan, Burmese, Khmer, the Tai scripts, Balinese and Javanese.
_BLOCKS = ((0xE00, 0x109F), (0x1780, 0x17FF), (0x1950, 0x1B7F), (0xA980, 0xA9FF), (0xAA60, 0xAADF))
_SOUTHEAST_ASIAN = [chr(code) for first, last in _BLOCKS for code in range(first, last + 1)]
_MARKS = "".join(c for c in _SOUTHEAST_ASIAN if unicodedata.category(c).startswith("M"))
_UNSPACED = _EAST_ASIAN + "".join(filter(str.isalpha, _SOUTHEAST_ASIAN))
# A vowel or tone mark stays with its letter: alone, it would match in unrelated words.
_CHARACTER_OR_WORD = f"[{_UNSPACED}][{_MARKS}]*|[^\\s\u200b{_UNSPACED}]+"
_UNSPACED_OR_ITS_PUNCTUATION = f"[{_UNSPACED}\u3001-\u301f\uff01-\uff0f\uff1a-\uff20\uff5b-\uff65]"
_JOINED_TO_A_WORD = f"[{_UNSPACED}][^\\W{_UNSPACED}]|[^\\W{_UNSPACED}][{_UNSPACED}]"
_NOT_ALPHANUMERIC = re.compile(r"[^\w\s]|_")
_ASCII_PUNCTUATION = string.punctuation.encode()
_ENGLISH_ARTICLES = frozenset({"a", "an", "the"})
_ENGLISH_ARTICLE = re.compile(r"\b(?:a|an|the)\b")


class Normalizer(NamedTuple):
    """A function that turns a text into tokens, and its description for the report."""

    description: str
    tokens: Callable[[str], list[str]]
    by_character: bool = False


def is_unspaced(text: str) -> bool:
    """Returns whether a text is in a script without spaces between words, and does not just quote a name in one."""
    if text.isascii() or not (characters := re.findall(_UNSPACED_OR_ITS_PUNCTUATION, text)):
        return False
    words = sum(not re.search(_UNSPACED_OR_ITS_PUNCTUATION, word) for word in text.split())
    return len(characters) >= words or re.search(_JOINED_TO_A_WORD, text) is not None


def _english_tokens(text: str) -> list[str]:
    """Returns the words that SQuAD's official script compares."""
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
    """Returns the matched character, or nothing if it is punctuation."""
    mark = match[0]
    return "" if mark in string.punctuation or unicodedata.category(mark).startswith("P") else mark


def _without_punctuation(text: str) -> str:
    return _NOT_ALPHANUMERIC.sub(_unless_punctuation, text.lower())


def _character_tokens(text: str) -> list[str]:
    return re.findall(_CHARACTER_OR_WORD, _without_punctuation(text))


def rouge_tokens(text: str) -> list[str]:
    """Returns the runs of letters and digits in lower case, and each character of a script without spaces.

    For ASCII text, these are rouge-score's own tokens.
    """
    text = _NOT_ALPHANUMERIC.sub(_mark_or_space, unicodedata.normalize("NFC", text.lower()))
    return text.split() if text.isascii() else re.findall(_CHARACTER_OR_WORD, text)


def _mark_or_space(match: re.Match[str]) -> str:
    """Returns a space for the matched character, unless it is a vowel sign or a joiner, as in Hindi or Persian."""
    return match[0] if unicodedata.category(match[0]).startswith("M") or match[0] in "\u200c\u200d" else " "


def _word_tokens(articles: list[str], text: str) -> list[str]:
    return [word for word in _without_punctuation(text).split() if word not in articles]


def _words(dropped: str, articles: str = "") -> Normalizer:
    """Returns a normalizer that splits at spaces, and drops case, punctuation and these articles."""
    return Normalizer(f"words; drops {dropped}", partial(_word_tokens, articles.split()))


ENGLISH = Normalizer("words; drops case, ASCII punctuation and a/an/the", _english_tokens)
CHARACTERS = Normalizer("characters; drops case and Unicode punctuation", _character_tokens, True)

NORMALIZERS = {
    "en": ENGLISH,
    **dict.fromkeys(("zh", "ja", "th", "lo", "km", "my", "bo"), CHARACTERS),
    "de": _words(
        "case, Unicode punctuation and German articles",
        "das dem den der des die ein eine einem einen einer eines",
    ),
    "es": _words("case, Unicode punctuation and Spanish articles", "el la las los un una unas unos"),
    "other": _words("case and Unicode punctuation"),
}
