"""Fast bulk encoders, which are cheap to send to a worker process and use gigatoken where it is exact."""

import importlib.util
import itertools
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, cast

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from megalith.tokenize.base import literal_splitter
from megalith.tokenize.encoding.bulk import BulkEncoder
from megalith.tokenize.encoding.padding import Located

_MOST_CACHED_WORDS, _LONGEST_CACHED_WORD = 300_000, 100
_WHITE_SPACE = (
    "\t-\r \x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000"  # Unicode's; Python's is wider.
)
_CODE_POINTS = 0x110000
_UNSEEN, _AGREED, _DISPUTED = 0, 1, 2


class EngineEncoder(BulkEncoder):
    """Encodes with the `tokenizers` library. It is pickled as the text of a tokenizer.json, and built on first use.

    If no token can span white space, it caches each word's ids, and the library sees only new words.
    """

    def __init__(self, description: str, allow_special: bool) -> None:
        self._description, self._allow_special = description, allow_special
        self._known: dict[str, bytes] = {}

    def __call__(self, texts: list[str]) -> list[Sequence[int]]:
        """Returns each text's ids. Where words can be encoded one by one, their ids are cached."""
        if self._word is None:
            return list(self._encode(texts))
        if len(self._known) > _MOST_CACHED_WORDS:
            self._known.clear()
        known, split = self._known, [self._word.findall(text) for text in texts]
        new = list(set(itertools.chain.from_iterable(split)).difference(known))
        known.update(zip(new, (array("i", ids).tobytes() for ids in self._encode(new)), strict=True))
        encoded: list[Sequence[int]] = [
            array("i", b"".join(map(known.__getitem__, words))) for words in split
        ]
        for word in new:
            if len(word) > _LONGEST_CACHED_WORD:
                del known[word]
        return encoded

    def encodes_words_alone(self) -> bool:
        """Returns whether a word, with the white space before it, has the same ids wherever it stands."""
        return self._word is not None

    def locate(self, texts: list[str]) -> list[Located]:
        """Returns the ids of each text, with each token's character offsets."""
        encodings = self._engine.encode_batch(texts, add_special_tokens=False)
        return [Located(encoding.ids, encoding.offsets) for encoding in encodings]

    def _encode(self, texts: list[str]) -> Iterator[list[int]]:
        return (encoding.ids for encoding in self._engine.encode_batch_fast(texts, add_special_tokens=False))

    @cached_property
    def _word(self) -> re.Pattern[str] | None:
        """Returns a pattern for a word with the white space before it, or None if words cannot be encoded alone."""
        engine = self._engine
        for token in engine.get_added_tokens_decoder().values():
            if (
                token.lstrip
                or token.rstrip
                or len(token.content.split()) != 1
                or token.content != token.content.strip()
            ):
                return None
        is_bert = isinstance(engine.pre_tokenizer, pre_tokenizers.BertPreTokenizer)
        if is_bert and isinstance(engine.normalizer, normalizers.BertNormalizer):
            spaces = " \t\n\r"  # Some others are control characters, which BERT deletes.
        elif _splits_as_gpt2(engine, may_split_digits=True):
            spaces = _WHITE_SPACE
        else:
            return None
        return re.compile(f"[{spaces}]*[^{spaces}]*")

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._description, self._allow_special)

    @cached_property
    def _engine(self) -> tokenizers.Tokenizer:
        engine = tokenizers.Tokenizer.from_str(self._description)
        engine.encode_special_tokens = not self._allow_special
        return engine


class GigatokenEncoder(BulkEncoder):
    """Gives each text to gigatoken, or to `exact` if the two could differ on it."""

    def __init__(self, description: str, added_tokens: list[str], exact: EngineEncoder) -> None:
        self._description, self._added_tokens, self._exact = description, added_tokens, exact
        self._any_added_token = literal_splitter(added_tokens)
        self._verdicts = bytearray(_CODE_POINTS)

    def __call__(self, texts: list[str]) -> list[Sequence[int]]:
        """Returns each text's ids: by gigatoken where that is known to be exact, and otherwise by the fallback."""
        return [
            self._engine.encode(text) if self._is_safe(text) else self._exact([text])[0] for text in texts
        ]

    def encodes_words_alone(self) -> bool:
        """Returns whether a word, with the white space before it, has the same ids wherever it stands."""
        return self._exact.encodes_words_alone()

    def locate(self, texts: list[str]) -> list[Located]:
        """Returns the ids of each text, with each token's character offsets."""
        return self._exact.locate(texts)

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
        """Returns whether gigatoken is known to give this text the same ids as `tokenizers`."""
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
    """Returns whether gigatoken is installed, and this is byte-level BPE with GPT-2's rules and nothing more."""
    model = engine.model
    return (
        importlib.util.find_spec("gigatoken") is not None
        and _splits_as_gpt2(engine)
        and isinstance(model, models.BPE)
        and not (model.continuing_subword_prefix or model.end_of_word_suffix)
        and not (model.ignore_merges or model.byte_fallback)
        and all(model.token_to_id(byte) is not None for byte in pre_tokenizers.ByteLevel.alphabet())
    )


def _splits_as_gpt2(engine: tokenizers.Tokenizer, *, may_split_digits: bool = False) -> bool:
    """Returns whether the tokenizer splits text into words by GPT-2's pattern, and does not normalise it."""
    splitter: Any = engine.pre_tokenizer
    if may_split_digits and isinstance(splitter, pre_tokenizers.Sequence):  # As SmolLM2 and StarCoder do.
        steps = list(cast(Iterable[Any], splitter))
        if len(steps) == 2 and isinstance(steps[0], pre_tokenizers.Digits):
            splitter = steps[1]
    return (
        engine.normalizer is None
        and isinstance(splitter, pre_tokenizers.ByteLevel)
        and splitter.use_regex
        and not splitter.add_prefix_space
    )


def _split_alike(character: str) -> bool:
    """Returns whether both libraries put the character in the same class: letter, digit, space or other."""
    import gigatoken

    probe = character.join(["a", "1", ".", "\n\n", ""])
    words = pre_tokenizers.ByteLevel(add_prefix_space=False).pre_tokenize_str(probe)
    return [len(word) for word, _ in words] == [len(word) for word in gigatoken.pretokenizer(probe.encode())]
