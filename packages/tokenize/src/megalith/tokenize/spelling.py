"""Fits a tokenizer to the texts that a model must learn to write."""

import json
import os
import re
import string
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import tokenizers

from megalith.tokenize.base import Tokenizer
from megalith.tokenize.formats import PIECE_SPACE
from megalith.tokenize.pipelines import JiebaTokenizer, PipelineTokenizer

_TEXTS_AT_ONCE = 4096
_FEWEST_LETTERS = 8  # A list of words may hold a few, such as "a" and "i".


class Unspellable(NamedTuple):
    characters: list[str]
    """The commonest first."""
    texts: int
    """How many texts hold one."""


class Changed(NamedTuple):
    """A text, and what encoding and decoding make of it, both near their first difference."""

    text: str
    decoded: str
    lost: str
    """Such as "capitals" or "line breaks"."""


def find_unspellable(
    tokenizer: Tokenizer, texts: Sequence[str], *, allow_special: bool = False
) -> Unspellable:
    """The characters that become the unknown token in these texts.

    A vocabulary without an alphabet is a list of words, which means to know no others.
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

    WordPiece is not held to the spaces between words, which its ids do not record, and a list of words is not held
    to the words that it lacks.
    """
    changed, is_wordpiece = [], tokenizer.algorithm in ("WordPiece", "WordLevel")
    for text, ids in zip(texts, tokenizer.encode_batch(texts, allow_special=allow_special), strict=True):
        if (decoded := tokenizer.decode(ids, skip_special=False).strip()) == text:
            continue
        if tokenizer.unk_id in ids and not find_unspellable(tokenizer, [text]).texts:
            continue
        spaces = " " if is_wordpiece else "(?!)"
        if (
            allow_special or tokenizer.sentinel_ids
        ):  # Decoders put spaces around special tokens as they see fit.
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


def with_special_tokens(tokenizer: Tokenizer, tokens: Iterable[str]) -> Tokenizer:
    """Returns a tokenizer with the same ids, followed by new ones for those of these special tokens that it lacks."""
    if not (new := [token for token in tokens if token not in tokenizer._specials()]):
        return tokenizer
    engine = tokenizer._pipeline()
    engine.add_special_tokens(new)
    return _rebuilt(tokenizer, json.loads(engine.to_str()), tidy=tokenizer._settings().get("tidy", False))


def with_characters(tokenizer: Tokenizer, characters: Iterable[str]) -> Tokenizer:
    """The same ids, followed by new ones for these characters.

    They join the vocabulary itself, since a token that is added on top of it loses the spaces around it.
    """
    engine = tokenizer._pipeline()
    text = "".join(engine.normalizer.normalize_str(c) if engine.normalizer else c for c in characters)
    description = json.loads(engine.to_str())
    model, tokens = description["model"], sorted(set("".join(text.split())))
    if model["type"] == "Unigram":
        tokens.append(PIECE_SPACE)
    elif prefix := model.get("continuing_subword_prefix"):
        tokens += [prefix + token for token in tokens]
    # Tokens that were added on top move in too, or the new ones would take their ids.
    moved = [
        tokenizer.id_to_token(i) or f"[gap {i}]" for i in range(len(model["vocab"]), tokenizer.vocab_size)
    ]
    new = moved + [token for token in dict.fromkeys(tokens) if tokenizer.token_to_id(token) is None]
    if model["type"] == "Unigram":
        rarest = min(score for _, score in model["vocab"])
        model["vocab"] += [[token, rarest] for token in new]
    else:
        model["vocab"] |= {token: token_id for token_id, token in enumerate(new, len(model["vocab"]))}
    return _rebuilt(tokenizer, description, tidy=tokenizer._settings().get("tidy", False))


def spacing_like(tokenizer: Tokenizer, texts: Sequence[str]) -> Tokenizer:
    """The same ids, decoded with or without closing up "is it foggy ?", whichever gives more of the texts back."""
    if not isinstance(tokenizer, PipelineTokenizer):
        return tokenizer
    description = json.loads(tokenizer._engine.to_str())
    decoder = description["decoder"] or {}
    if not (tokenizer._tidy or decoder.get("cleanup")):
        return tokenizer
    if "cleanup" in decoder:  # WordPiece's decoder has a clean-up of its own.
        decoder["cleanup"] = False
    literal = _rebuilt(tokenizer, description, tidy=False)
    if "cleanup" not in decoder:  # Only WordPiece's ids forget the spaces.
        return literal
    sample = texts[:: len(texts) // _TEXTS_AT_ONCE + 1]
    encoded = tokenizer.encode_batch(sample)

    def matches(candidate: Tokenizer) -> int:
        return sum(
            candidate.decode(ids).lower() == text.lower() for text, ids in zip(sample, encoded, strict=True)
        )

    return max(tokenizer, literal, key=matches)


def _rebuilt(tokenizer: Tokenizer, description: dict[str, Any], *, tidy: bool) -> Tokenizer:
    engine = tokenizers.Tokenizer.from_str(json.dumps(description))
    if engine.post_processor is None and any(tokenizer._around):
        engine.post_processor = tokenizer._wrapper(*tokenizer._around)
    build = JiebaTokenizer if isinstance(tokenizer, JiebaTokenizer) else PipelineTokenizer
    rebuilt = build(
        engine,
        roles=tokenizer._roles,
        tidy=tidy,
        splits_specials=tokenizer._settings().get("splits_specials", False),
    )
    rebuilt._chat_templates = tokenizer._chat_templates
    return rebuilt
