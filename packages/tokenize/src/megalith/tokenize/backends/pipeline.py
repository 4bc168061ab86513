"""Tokenizers that a `tokenizer.json` describes: WordPiece, BPE, Unigram, and BPE over Jieba's words."""

import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import tokenizers

from megalith.tokenize.base import (
    SENTINEL,
    Roles,
    Tokenizer,
    guess_roles,
    literal_splitter,
    sentinel,
)
from megalith.tokenize.digests import RULE_PROBES
from megalith.tokenize.encoding.fast_bulk import EngineEncoder, GigatokenEncoder, suits_gigatoken
from megalith.tokenize.encoding.padding import FIRST, SECOND, Frame, Located
from megalith.tokenize.errors import TokenizerError

# How byte-level vocabularies spell the bytes that continue a UTF-8 character.
_CONTINUATION_BYTE = re.compile("[\u0122-\u0143\xa1-\xbf]")
# Such a vocabulary spells the unprintable bytes with other characters. This maps those back to the bytes.
_MOVED_BYTES = {256 + i: byte for i, byte in enumerate([*range(33), *range(127, 161), 173])}
_SPACED_PUNCTUATION = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")


class PipelineTokenizer(Tokenizer):
    """Wraps a `tokenizers.Tokenizer`, which it calls its engine and may change.

    With `tidy`, decoding removes the spaces before punctuation. With `splits_specials`, special tokens are never
    recognised in a text.
    """

    _kind = "pipeline"

    def __init__(
        self,
        engine: tokenizers.Tokenizer,
        *,
        roles: Roles | None = None,
        tidy: bool = False,
        splits_specials: bool = False,
        extra_ids: int = 0,
    ) -> None:
        # Files sometimes keep these from the run that saved them; they would cut, pad or vary the ids.
        engine.no_truncation()
        engine.no_padding()
        if isinstance(engine.model, tokenizers.models.BPE):
            engine.model.dropout = None
        self._engine = engine
        self._tidy, self._splits_specials = tidy, splits_specials
        ids = [token for token, _ in _frame(engine, is_pair=False)]
        around = ids[: ids.index(FIRST)], ids[ids.index(FIRST) + 1 :]
        roles = {**self._guess_roles(around), **(roles or {})}
        additions = [sentinel(number) for number in range(extra_ids)]
        if extra_ids and roles["pad"] is None:
            roles["pad"] = "<pad>"
            additions.append("<pad>")
        present = [token for token in roles.values() if token and self.token_to_id(token) is not None]
        present += filter(SENTINEL.fullmatch, engine.get_vocab())
        specials = self._specials()
        engine.add_special_tokens([token for token in [*present, *additions] if token not in specials])
        super().__init__(max(engine.get_vocab().values(), default=-1) + 1, roles, around)

    def could_give(self, sequences: Iterable[Sequence[int]]) -> bool:
        """Returns False if decoding one of the sequences and encoding it again gives other ids."""
        if not self._is_lossless:
            return True
        # An added token may take the spaces beside it, so only the ids before the first one are compared.
        added = self._engine.get_added_tokens_decoder()
        stretches = [list(itertools.takewhile(lambda i: i not in added, map(int, ids))) for ids in sequences]
        return self.encode_batch(map(self.decode, stretches)) == stretches

    @cached_property
    def _is_lossless(self) -> bool:
        """Returns whether decoding gives back the text that was encoded."""
        if self._kind == "jieba" or not isinstance(self._engine.decoder, tokenizers.decoders.ByteLevel):
            return False
        return list(map(self.decode, self.encode_batch(RULE_PROBES))) == RULE_PROBES

    def _encode(self, texts: list[str], allow_special: bool) -> list[list[int]]:
        with _explaining_missing_unk():
            encodings = self._engine_for(allow_special).encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _locate(self, texts: list[str], allow_special: bool) -> list[Located]:
        with _explaining_missing_unk():
            encodings = self._engine_for(allow_special).encode_batch(texts, add_special_tokens=False)
        return [Located(encoding.ids, encoding.offsets) for encoding in encodings]

    def _frame(self, is_pair: bool) -> Frame:
        return _frame(self._engine, is_pair)

    def _engine_for(self, allow_special: bool) -> tokenizers.Tokenizer:
        return self._engine if allow_special and not self._splits_specials else self._plain_engine

    def bulk_encoder(self, *, allow_special: bool = False) -> Callable[[list[str]], Sequence[Sequence[int]]]:
        """Returns an encoder that caches words, or one that uses gigatoken if that suits the vocabulary."""
        allow_special = allow_special and not self._splits_specials
        description = self._engine.to_str() if allow_special else self._plain_description()
        exact = EngineEncoder(description, allow_special)
        if not suits_gigatoken(self._engine):
            return exact
        added = [token.content for token in self._engine.get_added_tokens_decoder().values()]
        return GigatokenEncoder(description, added, exact)

    @property
    def algorithm(self) -> str:
        """Returns the name of the engine's model, such as WordPiece or BPE."""
        return type(self._engine.model).__name__

    def token_to_id(self, token: str) -> int | None:
        """Returns the id of a vocabulary entry, or None if there is no such entry."""
        return self._engine.token_to_id(token)

    def id_to_token(self, token_id: int) -> str | None:
        """Returns the vocabulary entry that has this id, or None if there is none."""
        return self._engine.id_to_token(token_id) if 0 <= token_id < self.vocab_size else None

    def __getstate__(self) -> dict[str, Any]:
        # Pickling an engine forgets `encode_special_tokens`, so the copy builds its own.
        return {name: value for name, value in vars(self).items() if name != "_plain_engine"}

    @cached_property
    def _plain_engine(self) -> tokenizers.Tokenizer:
        """Returns a copy of the engine that recognises no special tokens in text, other than sentinels."""
        engine = tokenizers.Tokenizer.from_str(self._plain_description())
        engine.encode_special_tokens = True
        return engine

    def _plain_description(self) -> str:
        """Returns the tokenizer.json of `_plain_engine`."""
        if self.algorithm != "Unigram" and not any(map(SENTINEL.fullmatch, self._specials())):
            return self._engine.to_str()
        description = json.loads(self._engine.to_str())
        model = description["model"]
        # Unigram would match specials as ordinary pieces, so they get names that text does not hold.
        renamed = {}
        for added in description["added_tokens"]:
            if SENTINEL.fullmatch(added["content"]):
                added["special"] = False
            elif added["special"] and model["type"] == "Unigram":
                renamed[added["content"]] = f"\uffff{added['content']}"
                added["content"] = renamed[added["content"]]
        if renamed:
            model["vocab"] = [[renamed.get(piece, piece), score] for piece, score in model["vocab"]]
        return json.dumps(description)

    def _specials(self) -> set[str]:
        return {token.content for token in self._engine.get_added_tokens_decoder().values() if token.special}

    def _guess_roles(self, around: tuple[list[int], list[int]]) -> dict[str, str | None]:
        """Guesses each role's special token from the usual spellings, and from the tokens put around a text."""
        # A large vocabulary can hold "<s>" as plain text, so trust the file's specials when it lists any.
        roles = guess_roles((self._specials() or self._engine.get_vocab()).__contains__)
        before, after = around
        if before and after:  # An encoder's template names them, as in RoBERTa's "<s> text </s>".
            roles["cls"] = roles["cls"] or self._engine.id_to_token(before[0])
            roles["sep"] = roles["sep"] or self._engine.id_to_token(after[-1])
        return roles

    def _readable(self, token: str) -> str:
        """Decodes a byte-level token for display. Bytes that form no whole character appear as <0xNN>."""
        is_added = self._engine.model.token_to_id(token) is None or token in self._specials()
        if is_added or not isinstance(self._engine.decoder, tokenizers.decoders.ByteLevel):
            return token
        raw = token.translate(_MOVED_BYTES).encode("latin-1", "replace")
        if raw.isascii():
            return token
        # A token may hold only part of a character.
        text = raw.decode(errors="surrogateescape").replace(" ", "\u0120")
        return re.sub("[\udc80-\udcff]", lambda byte: f"<0x{ord(byte[0]) - 0xDC00:02X}>", text)

    def _starts_word(self, token: str) -> bool:
        """Returns whether a token begins a word, by the conventions of WordPiece or byte-level BPE if they apply."""
        model, decoder = self._engine.model, self._engine.decoder
        if isinstance(model, tokenizers.models.WordPiece):
            return not token.startswith(model.continuing_subword_prefix)
        if isinstance(decoder, tokenizers.decoders.ByteLevel):
            return not _CONTINUATION_BYTE.match(token) and super()._starts_word(decoder.decode([token]))
        return super()._starts_word(token)

    def _decode(self, ids: list[int], skip_special: bool) -> str:
        text = self._engine.decode(ids, skip_special_tokens=skip_special)
        if self._tidy:
            for spaced in _SPACED_PUNCTUATION:
                text = text.replace(spaced, spaced.strip())
        return text

    def _files(self) -> dict[str, bytes]:
        texts = {"tokenizer.json": self._engine.to_str()}
        model = json.loads(texts["tokenizer.json"])["model"]
        if model["type"] == "WordPiece":
            texts["vocab.txt"] = "".join(f"{self.id_to_token(i) or ''}\n" for i in range(self.vocab_size))
        elif model["type"] == "BPE" and isinstance(self._engine.decoder, tokenizers.decoders.ByteLevel):
            vocabulary = dict(sorted(self._engine.get_vocab().items(), key=lambda entry: entry[1]))
            texts["vocab.json"] = json.dumps(vocabulary, ensure_ascii=False)
            texts["merges.txt"] = "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"])
        return {name: text.encode() for name, text in texts.items()}

    def _pipeline(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_str(self._engine.to_str())

    def _settings(self) -> dict[str, Any]:
        return {"tidy": self._tidy, "splits_specials": self._splits_specials}


class JiebaTokenizer(PipelineTokenizer):
    """Cuts text into words with rjieba, then encodes each word."""

    _kind = "jieba"

    def _encode(self, texts: list[str], allow_special: bool) -> list[list[int]]:
        engine, batch = self._engine_for(allow_special), self._words(texts, allow_special)
        encodings = engine.encode_batch_fast(batch, is_pretokenized=True, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _locate(self, texts: list[str], allow_special: bool) -> list[Located]:
        engine, batch, found = self._engine_for(allow_special), self._words(texts, allow_special), []
        for words, encoding in zip(
            batch, engine.encode_batch(batch, is_pretokenized=True, add_special_tokens=False), strict=True
        ):
            starts = list(itertools.accumulate(map(len, words), initial=0))
            places: Any = zip(encoding.word_ids, encoding.offsets, strict=True)
            found.append(
                Located(encoding.ids, [(starts[word] + a, starts[word] + b) for word, (a, b) in places])
            )
        return found

    def _words(self, texts: list[str], allow_special: bool) -> list[list[str]]:
        """Cuts each text into words with Jieba, and leaves the special tokens in it whole."""
        import rjieba

        literals = self._specials() if allow_special else list(map(sentinel, range(len(self.sentinel_ids))))
        splitter = literal_splitter(literals)

        def words(text: str) -> list[str]:
            parts = enumerate(splitter.split(text))
            return [word for place, part in parts for word in ([part] if place % 2 else rjieba.cut(part))]

        return [words(text) for text in texts]

    def bulk_encoder(self, *, allow_special: bool = False) -> Callable[[list[str]], Sequence[Sequence[int]]]:
        """Returns the plain bulk encoder, since the fast ones would not cut words with Jieba."""
        return Tokenizer.bulk_encoder(self, allow_special=allow_special)

    @property
    def algorithm(self) -> str:
        """Returns the name of the algorithm, such as Jieba BPE."""
        return f"Jieba {super().algorithm}"

    def _files(self) -> dict[str, bytes]:
        # GPT-2's pair of files would invite loading this vocabulary without Jieba.
        return {"tokenizer.json": self._engine.to_str().encode()}

    def _pipeline(self) -> tokenizers.Tokenizer:
        raise TokenizerError("Transformers has no tokenizer that cuts words with Jieba.")


@contextmanager
def _explaining_missing_unk() -> Iterator[None]:
    """Turns the library's error for a vocabulary without an unknown token into a clear one."""
    try:
        yield
    except Exception as error:  # The library raises nothing narrower.
        if "unk" not in str(error).lower():
            raise
        raise TokenizerError(
            f"The tokenizer has no token for unknown text ({error}). Add its unk_token to its vocabulary."
        ) from error


def _frame(engine: tokenizers.Tokenizer, is_pair: bool) -> Frame:
    """Returns the engine's template, which is found by running its post-processor on texts of one marker each."""
    markers = {2**32 + text: text for text in ((FIRST, SECOND) if is_pair else (FIRST,))}
    probes: Any = [engine.encode("", add_special_tokens=False) for _ in markers]
    for part, (probe, marker) in enumerate(zip(probes, markers, strict=True)):
        probe.pad(1, pad_id=marker, pad_type_id=part)
    framed = engine.post_process(*probes)
    return [
        (markers.get(token, token), token_type)
        for token, token_type in zip(framed.ids, framed.type_ids, strict=True)
    ]
