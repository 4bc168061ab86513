"""Converts a SentencePiece model to a `tokenizers` pipeline, which is what transformers loads."""

import re
from collections.abc import Iterator, Sequence

import sentencepiece
import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.files.formats import PIECE_SPACE

# Field numbers and values in SentencePiece's protocol buffer.
_PIECE, _TRAINER, _NORMALIZER = 1, 2, 3
_PIECE_TYPE, _USERS_OWN = 3, 4
_MODEL_TYPE, _UNIGRAM, _BPE, _SPACE_GOES_LAST = 3, 1, 2, 24
_RULE, _CHARACTER_MAP, _ADDS_SPACE, _SQUEEZES_SPACES = 1, 2, 3, 4


class _Model:
    """Holds the settings of a SentencePiece model that its processor does not expose."""

    def __init__(self, engine: sentencepiece.SentencePieceProcessor) -> None:
        records = list(_records(engine.serialized_model_proto()))
        self.trainer, self.normalizer = (
            dict(_records(_as_bytes(dict(records).get(n)))) for n in (_TRAINER, _NORMALIZER)
        )
        self.kind = self.trainer.get(_MODEL_TYPE, _UNIGRAM)
        if self.kind not in (_UNIGRAM, _BPE):
            raise TokenizerError("Transformers has only unigram and BPE SentencePiece models.")
        self.pieces: list[str] = engine.id_to_piece(list(range(engine.get_piece_size())))
        types = (
            dict(_records(_as_bytes(value))).get(_PIECE_TYPE) for number, value in records if number == _PIECE
        )
        self.symbols = [piece for piece, kind in zip(self.pieces, types, strict=True) if kind == _USERS_OWN]
        character_map = _as_bytes(self.normalizer.get(_CHARACTER_MAP))
        self.mapping = normalizers.Precompiled(character_map) if character_map else None


def pipeline_of(engine: sentencepiece.SentencePieceProcessor) -> tokenizers.Tokenizer:
    """Returns a pipeline that gives text the same ids as the model. It has no special tokens yet."""
    model = _Model(engine)
    has_bytes = any(map(engine.is_byte, range(len(model.pieces))))
    if model.kind == _UNIGRAM:
        pipeline = tokenizers.Tokenizer(models.Unigram(_scores(engine, model), engine.unk_id(), has_bytes))
    else:  # SentencePiece merges whichever neighbours make the piece with the best score.
        best_first = [piece for piece, _ in sorted(_scores(engine, model), key=lambda scored: -scored[1])]
        unknown = model.pieces[engine.unk_id()]
        pipeline = _bpe(
            model, best_first, unk_token=unknown, byte_fallback=has_bytes, ignore_merges=bool(model.symbols)
        )
    steps: list[normalizers.Normalizer] = [model.mapping] if model.mapping else []
    # The library's character map does not compose letters of many code points, as SentencePiece does.
    if b"nfkc" in _as_bytes(model.normalizer.get(_RULE)):
        steps = [normalizers.NFC(), *steps, normalizers.NFC()]
    if model.normalizer.get(_SQUEEZES_SPACES, True):
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    decoding = [decoders.Replace(PIECE_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if model.normalizer.get(_ADDS_SPACE, True) and model.trainer.get(_SPACE_GOES_LAST):
        steps.append(normalizers.Replace(Regex(r"(?<=[\s\S])\z"), PIECE_SPACE))
    elif model.normalizer.get(_ADDS_SPACE, True):
        steps.append(normalizers.Prepend(PIECE_SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    splitting: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    ]
    if model.symbols:  # These are always one token.
        longest_first = "|".join(map(re.escape, sorted(model.symbols, key=len, reverse=True)))
        splitting.append(pre_tokenizers.Split(Regex(longest_first), "isolated"))
    pipeline.normalizer, pipeline.pre_tokenizer = (
        normalizers.Sequence(steps),
        pre_tokenizers.Sequence(splitting),
    )
    pipeline.decoder = decoders.Sequence(decoding)
    return pipeline


def as_transformers_converts(
    engine: sentencepiece.SentencePieceProcessor, sentinels: Sequence[str]
) -> tokenizers.Tokenizer:
    """Returns a pipeline with the vocabulary, character map and added tokens that transformers takes from it."""
    model = _Model(engine)
    if model.kind == _BPE:
        pipeline = _bpe(model, model.pieces)
    else:
        scores = [*_scores(engine, model), *((token, 0.0) for token in sentinels)]
        pipeline = tokenizers.Tokenizer(models.Unigram(scores, engine.unk_id()))
    pipeline.normalizer = model.mapping
    pipeline.add_special_tokens([piece for i, piece in enumerate(model.pieces) if engine.is_control(i)])
    pipeline.add_tokens(
        [AddedToken(symbol, normalized=False) for symbol in model.symbols if model.kind == _BPE]
    )
    return pipeline


def _scores(engine: sentencepiece.SentencePieceProcessor, model: _Model) -> list[tuple[str, float]]:
    return [(piece, engine.get_score(i)) for i, piece in enumerate(model.pieces)]


def _bpe(model: _Model, best_first: list[str], **options: object) -> tokenizers.Tokenizer:
    """Builds a BPE whose merges are every way to join two pieces into one, ranked as `best_first` ranks the results."""
    ids = {piece: i for i, piece in enumerate(model.pieces)}
    cuts = ((piece[:place], piece[place:]) for piece in best_first for place in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    return tokenizers.Tokenizer(models.BPE(ids, merges, fuse_unk=True, **options))


def _as_bytes(value: int | bytes | None) -> bytes:
    return value if isinstance(value, bytes) else b""


def _records(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Yields each field's number and value in a protocol buffer. A few settings do not justify a dependency."""
    position = 0

    def varint() -> int:
        """Reads the protobuf variable-length integer at `position`, and moves past it."""
        nonlocal position
        value = shift = 0
        while True:
            byte, position = message[position], position + 1
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                return value

    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
        else:
            size = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            yield number, message[position : position + size]
            position += size
