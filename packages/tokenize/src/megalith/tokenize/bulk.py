"""Encoders for whole corpora: quick to send to a worker process, and backed by gigatoken where it is exact."""

import importlib.util
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import models, pre_tokenizers

from megalith.tokenize.base import literal_splitter

_CODE_POINTS = 0x110000
_UNSEEN, _AGREED, _DISPUTED = 0, 1, 2


class EngineEncoder:
    """Travels as the text of a tokenizer.json, and builds its engine when it is first needed."""

    def __init__(self, description: str, allow_special: bool) -> None:
        self._description, self._allow_special = description, allow_special

    def __call__(self, texts: list[str]) -> list[Sequence[int]]:
        return [encoding.ids for encoding in self._engine.encode_batch_fast(texts, add_special_tokens=False)]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._description, self._allow_special)

    @cached_property
    def _engine(self) -> tokenizers.Tokenizer:
        engine = tokenizers.Tokenizer.from_str(self._description)
        engine.encode_special_tokens = not self._allow_special
        return engine


class GigatokenEncoder:
    """Gives each text to gigatoken, or to `exact` if the two could differ on it."""

    def __init__(self, description: str, added_tokens: list[str], exact: EngineEncoder) -> None:
        self._description, self._added_tokens, self._exact = description, added_tokens, exact
        self._any_added_token = literal_splitter(added_tokens)
        self._verdicts = bytearray(_CODE_POINTS)

    def __call__(self, texts: list[str]) -> list[Sequence[int]]:
        return [
            self._engine.encode(text) if self._is_safe(text) else self._exact([text])[0] for text in texts
        ]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._description, self._added_tokens, self._exact)

    @cached_property
    def _engine(self) -> Any:
        import gigatoken

        try:
            return gigatoken.Tokenizer.from_json(self._description)
        except (ValueError, RuntimeError):  # It does not take every vocabulary.
            return None

    def _is_safe(self, text: str) -> bool:
        if self._engine is None or self._any_added_token.search(text):
            return False
        if text.isascii():
            return True
        import numpy as np

        # The libraries follow different versions of Unicode, so they disagree on which new characters are letters.
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        codes, verdicts = codes[codes > 127], np.frombuffer(self._verdicts, np.uint8)
        for code in set(codes[verdicts[codes] == _UNSEEN].tolist()):
            verdicts[code] = _AGREED if _split_alike(chr(code)) else _DISPUTED
        return verdicts[codes].max() == _AGREED


def suits_gigatoken(engine: tokenizers.Tokenizer) -> bool:
    """Whether gigatoken is installed, and this is byte-level BPE with GPT-2's rules and nothing more."""
    model, splitter = engine.model, engine.pre_tokenizer
    return (
        importlib.util.find_spec("gigatoken") is not None
        and engine.normalizer is None
        and isinstance(splitter, pre_tokenizers.ByteLevel)
        and splitter.use_regex
        and not splitter.add_prefix_space
        and isinstance(model, models.BPE)
        and not (model.continuing_subword_prefix or model.end_of_word_suffix)
        and not (model.ignore_merges or model.byte_fallback)
        and all(model.token_to_id(byte) is not None for byte in splitter.alphabet())
    )


def _split_alike(character: str) -> bool:
    """Whether both libraries take it for the same of a letter, a digit, a space and anything else."""
    import gigatoken

    probe = character.join(["a", "1", ".", "\n\n", ""])
    words = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(probe)
    return [len(word) for word, _ in words] == [len(word) for word in gigatoken.pretokenizer(probe.encode())]
