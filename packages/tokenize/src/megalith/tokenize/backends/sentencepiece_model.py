"""SentencePiece models, with special tokens added after the model's own ids."""

import itertools
import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import sentencepiece
import tokenizers

from megalith.tokenize.backends.sentencepiece_conversion import pipeline_of
from megalith.tokenize.base import SENTINEL, Roles, Tokenizer, guess_roles, literal_splitter, sentinel
from megalith.tokenize.digests import PROBE
from megalith.tokenize.encoding.padding import Located
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.files import formats


class SentencePieceTokenizer(Tokenizer):
    """Wraps a SentencePiece model.

    The `added` tokens take the ids after the model's own. `template` names the roles that go around a sequence.
    """

    _kind = "sentencepiece"

    def __init__(
        self,
        engine: sentencepiece.SentencePieceProcessor,
        *,
        added: Sequence[str] = (),
        roles: Roles | None = None,
        template: Sequence[str] = (),
    ) -> None:
        self._engine = engine
        self._template = list(template)
        self._own_size = engine.get_piece_size()
        self._added = [token for token in dict.fromkeys(added) if self._own_id(token) is None]
        self._added_ids = {token: self._own_size + place for place, token in enumerate(self._added)}
        own_ids = {
            "pad": engine.pad_id(),
            "unk": engine.unk_id(),
            "bos": engine.bos_id(),
            "eos": engine.eos_id(),
        }
        roles = {
            **guess_roles(lambda token: self.token_to_id(token) is not None),
            **{role: engine.id_to_piece(i) for role, i in own_ids.items() if i >= 0},
            **(roles or {}),
        }
        pieces = engine.id_to_piece(list(range(self._own_size)))
        specials = [
            piece for i, piece in enumerate(pieces) if engine.is_control(i) or SENTINEL.fullmatch(piece)
        ]
        specials += [*self._added, *filter(None, roles.values())]
        self._special_ids = {token: i for token in specials if (i := self.token_to_id(token)) is not None}
        self._any_special = literal_splitter(self._special_ids)
        self._any_sentinel = literal_splitter(list(filter(SENTINEL.fullmatch, self._special_ids)))
        before, after = (
            [self._special_ids[token]]
            if role in template and (token := roles[role]) in self._special_ids
            else []
            for role in ("bos", "eos")
        )
        super().__init__(self._own_size + len(self._added), roles, (before, after))

    @classmethod
    def read(
        cls,
        path: Path,
        extra_ids: int,
        *,
        added: Sequence[str] = (),
        roles: Roles | None = None,
        template: Sequence[str] = (),
    ) -> Self:
        """Loads a .model file. With `extra_ids`, it adds so many sentinels, and a padding token if there is none."""
        engine, roles = formats.read_sentencepiece(path), dict(roles or {})
        added = [*added, *map(sentinel, range(extra_ids))]
        if extra_ids and engine.pad_id() < 0 and not roles.get("pad"):
            roles["pad"] = "<pad>"
            added.append("<pad>")
        return cls(engine, added=added, roles=roles, template=template)

    @classmethod
    def with_nemo_additions(cls, engine: sentencepiece.SentencePieceProcessor, extra_ids: int) -> Self:
        """Adds what BERT and T5 need and the model lacks, in the order of NeMo's checkpoints."""
        own_ids = {"pad": engine.pad_id(), "bos": engine.bos_id(), "eos": engine.eos_id()}
        # NeMo takes an id of 0 for a missing token.
        missing = ["cls", "sep", "mask", *(role for role, i in own_ids.items() if i <= 0)]
        roles = {role: f"<{role}>" for role in missing}
        return cls(engine, added=[*roles.values(), *map(sentinel, range(extra_ids))], roles=roles)

    def _encode(self, texts: list[str], allow_special: bool) -> list[list[int]]:
        splitter = self._any_special if allow_special else self._any_sentinel
        batch = []
        for text in texts:
            ids: list[int] = []
            for place, part in enumerate(splitter.split(text)):
                ids += [self._special_ids[part]] if place % 2 else self._engine.encode(part)
            batch.append(ids)
        return batch

    def _locate(self, texts: list[str], allow_special: bool) -> list[Located]:
        splitter = self._any_special if allow_special else self._any_sentinel
        batch = []
        for text in texts:
            located, start = Located([], []), 0
            for place, part in enumerate(splitter.split(text)):
                found: dict[str, Any] = (
                    {"ids": [self._special_ids[part]], "offsets": [(0, len(part))]}
                    if place % 2
                    else self._engine.encode(part, return_type="offset_mapping")
                )
                located.ids.extend(found["ids"])
                located.offsets.extend((start + first, start + last) for first, last in found["offsets"])
                start += len(part)
            batch.append(located)
        return batch

    @property
    def algorithm(self) -> str:
        """Returns the name of the algorithm."""
        return "SentencePiece"

    def token_to_id(self, token: str) -> int | None:
        """Returns the id of a vocabulary entry, or None if there is no such entry."""
        return self._added_ids.get(token, self._own_id(token))

    def id_to_token(self, token_id: int) -> str | None:
        """Returns the vocabulary entry that has this id, or None if there is none."""
        if not 0 <= token_id < self.vocab_size:
            return None
        if token_id < self._own_size:
            return self._engine.id_to_piece(int(token_id))
        return self._added[token_id - self._own_size]

    def _specials(self) -> set[str]:
        return set(self._special_ids)

    def _own_id(self, token: str) -> int | None:
        """Returns the id of a piece of the model itself, or None."""
        found = self._engine.piece_to_id(token)
        return found if self._engine.id_to_piece(found) == token else None

    def _decode(self, ids: list[int], skip_special: bool) -> str:
        specials = {i: token for token, i in self._special_ids.items()}
        if skip_special:
            return self._engine.decode([i for i in ids if i not in specials])
        # A model that keeps white space, as Llama's does, has the spaces around special tokens in its ids.
        space = " " if self._engine.encode("a ") == self._engine.encode("a") else ""
        parts = [
            space.join(specials[i] for i in run) if is_special else self._engine.decode(list(run))
            for is_special, run in itertools.groupby(ids, specials.__contains__)
        ]
        return space.join(filter(None, parts))

    def _files(self) -> dict[str, bytes]:
        return {"tokenizer.model": self._engine.serialized_model_proto()}

    def _pipeline(self) -> tokenizers.Tokenizer:
        pipeline = pipeline_of(self._engine)
        pipeline.add_special_tokens(sorted(self._special_ids, key=self._special_ids.__getitem__))
        # A model may have rules of its own, which only its results show.
        for text in (PROBE, unicodedata.normalize("NFD", PROBE), " a  b\tc "):
            if pipeline.encode(text).ids != self.encode(text):
                raise TokenizerError(
                    f"Transformers would encode {text!r} otherwise than this SentencePiece model does."
                )
        return pipeline

    def _settings(self) -> dict[str, Any]:
        return {"added": self._added, "template": self._template}
