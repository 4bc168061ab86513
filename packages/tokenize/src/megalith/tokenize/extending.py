"""Adds tokens to a tokenizer, or changes how it decodes, so that a model can learn to write its targets."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import tokenizers

from megalith.tokenize.backends.pipeline import JiebaTokenizer, PipelineTokenizer
from megalith.tokenize.base import Tokenizer
from megalith.tokenize.files.formats import PIECE_SPACE

_SAMPLED_TEXTS = 4096


def with_special_tokens(tokenizer: Tokenizer, tokens: Iterable[str]) -> Tokenizer:
    """Returns a tokenizer with the same ids, followed by new ones for those of these special tokens that it lacks."""
    if not (new := [token for token in tokens if token not in tokenizer._specials()]):
        return tokenizer
    engine = tokenizer._pipeline()
    engine.add_special_tokens(new)
    return _rebuilt(tokenizer, json.loads(engine.to_str()), tidy=tokenizer._settings().get("tidy", False))


def with_characters(tokenizer: Tokenizer, characters: Iterable[str]) -> Tokenizer:
    """Returns a tokenizer with the same ids, followed by new ones for these characters.

    They join the vocabulary itself, since an added token would lose the spaces around it.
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
    """Returns a tokenizer with the same ids, whose decoding spaces punctuation as these texts do.

    It keeps the space in "is it foggy ?" or removes it, whichever gives more of the texts back.
    """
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
    sample = texts[:: len(texts) // _SAMPLED_TEXTS + 1]
    encoded = tokenizer.encode_batch(sample)

    def matches(candidate: Tokenizer) -> int:
        """Returns how many of the sample's texts this candidate decodes correctly, ignoring case."""
        return sum(
            candidate.decode(ids).lower() == text.lower() for text, ids in zip(sample, encoded, strict=True)
        )

    return max(tokenizer, literal, key=matches)


def _rebuilt(tokenizer: Tokenizer, description: dict[str, Any], *, tidy: bool) -> Tokenizer:
    """Returns a tokenizer with this parsed tokenizer.json, and with the roles and templates of `tokenizer`."""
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
