"""Finds the texts that a tokenizer cannot give back, because encoding loses characters, case or spacing."""

import os
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from megalith.tokenize.base import Tokenizer

_TEXTS_AT_ONCE = 4096
# A vocabulary with fewer single letters is a list of words, which may hold a few, such as "a" and "i".
_FEWEST_LETTERS = 8


class Unspellable(NamedTuple):
    """Lists the characters that a vocabulary lacks."""

    characters: list[str]
    """The characters, with the commonest first."""
    texts: int
    """The number of texts that hold one of them."""


class Changed(NamedTuple):
    """Holds a text and the result of encoding and decoding it, both cut to the part near their first difference."""

    text: str
    decoded: str
    lost: str
    """What the text has lost, such as "capitals" or "line breaks"."""


def find_unspellable(
    tokenizer: Tokenizer, texts: Sequence[str], *, allow_special: bool = False
) -> Unspellable:
    """Returns the characters of these texts that become the unknown token.

    A vocabulary without an alphabet is a list of words, so the letters of its unknown words are not reported.
    """
    unknown = tokenizer.unk_id
    candidates = sorted(set().union(*texts))
    letters = [letter for letter in string.ascii_lowercase if tokenizer.token_to_id(letter) is not None]
    if len(letters) < _FEWEST_LETTERS:
        candidates = [character for character in candidates if character not in string.ascii_letters]
    lacking = {
        c for c, ids in zip(candidates, tokenizer.encode_batch(candidates), strict=True) if unknown in ids
    }
    suspects = [text for text in texts if not lacking.isdisjoint(text)]
    counts: Counter[str] = Counter()
    affected = 0
    for first in range(0, len(suspects), _TEXTS_AT_ONCE):
        batch = suspects[first : first + _TEXTS_AT_ONCE]
        # A character may still be known within a longer token.
        for text, ids in zip(batch, tokenizer.encode_batch(batch, allow_special=allow_special), strict=True):
            if unknown in ids:
                counts.update(sorted(lacking.intersection(text)))
                affected += 1
    return Unspellable([character for character, _ in counts.most_common()], affected)


def find_changed(tokenizer: Tokenizer, texts: Sequence[str], *, allow_special: bool = False) -> list[Changed]:
    """Returns the texts that encoding and decoding do not give back.

    Two changes are not reported: WordPiece's spaces between words, which its ids do not record, and the words that a
    list of words lacks.
    """
    changed, is_wordpiece = [], tokenizer.algorithm in ("WordPiece", "WordLevel")
    for text, ids in zip(texts, tokenizer.encode_batch(texts, allow_special=allow_special), strict=True):
        if (decoded := tokenizer.decode(ids, skip_special=False).strip()) == text:
            continue
        if tokenizer.unk_id in ids and not find_unspellable(tokenizer, [text]).texts:
            continue
        spaces = " " if is_wordpiece else "(?!)"
        # Decoders differ in the spaces that they put around special tokens.
        if allow_special or tokenizer.sentinel_ids:
            spaces += r"| +(?=[<\[])|(?<=[>\]]) +"
        wanted, got = (re.sub(spaces, "", unicodedata.normalize("NFC", one)) for one in (text, decoded))
        if wanted != got:
            place = len(os.path.commonprefix([wanted, got]))  # noqa: RUF071 (these are no paths)
            shown = slice(max(0, len(os.path.commonprefix([text, decoded])) - 20), None)  # noqa: RUF071
            changed.append(
                Changed(text[shown][:50], decoded[shown][:50], _kind_of(wanted[place : place + 1]))
            )
    return changed


def _kind_of(character: str) -> str:
    """Names what was lost, from the first character that differs."""
    if character.isupper():
        return "capitals"
    names = {
        "\n": "line breaks",
        "\r": "line breaks",
        "\t": "tabs",
        " ": "their spacing",
        "": "their endings",
    }
    return names.get(character, repr(character))
