"""A SentencePiece model as a `tokenizers` pipeline, which is what transformers loads."""

import sentencepiece
import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from megalith.tokenize.errors import TokenizerError

_SPACE = "\u2581"
# Field numbers and values in SentencePiece's protocol buffer.
_TRAINER, _NORMALIZER = 2, 3
_MODEL_TYPE, _UNIGRAM, _BPE = 3, 1, 2
_CHARACTER_MAP, _ADDS_PREFIX, _SQUEEZES_SPACES = 2, 3, 4


def pipeline_of(engine: sentencepiece.SentencePieceProcessor) -> tokenizers.Tokenizer:
    """Gives the same ids for text. It has no special tokens yet."""
    sections = _fields(engine.serialized_model_proto())
    trainer, normalizer = (_fields(_as_bytes(sections.get(number))) for number in (_TRAINER, _NORMALIZER))
    pipeline = tokenizers.Tokenizer(_model(engine, trainer.get(_MODEL_TYPE, _UNIGRAM)))
    steps: list[normalizers.Normalizer] = []
    if character_map := _as_bytes(normalizer.get(_CHARACTER_MAP)):
        steps.append(normalizers.Precompiled(character_map))
    if normalizer.get(_SQUEEZES_SPACES, True):
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if normalizer.get(_ADDS_PREFIX, True):
        steps.append(normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    pipeline.normalizer = normalizers.Sequence(steps)
    pipeline.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    pipeline.decoder = decoders.Sequence(decoding)
    return pipeline


def _model(engine: sentencepiece.SentencePieceProcessor, kind: int | bytes) -> models.Model:
    pieces = engine.id_to_piece(list(range(engine.get_piece_size())))
    has_bytes = any(map(engine.is_byte, range(len(pieces))))
    if kind == _UNIGRAM:
        scores = [(piece, engine.get_score(i)) for i, piece in enumerate(pieces)]
        return models.Unigram(scores, engine.unk_id(), has_bytes)
    if kind != _BPE:
        raise TokenizerError("Only unigram and BPE SentencePiece models can be written for transformers.")
    ids = {piece: i for i, piece in enumerate(pieces)}
    # SentencePiece merges whichever neighbours make the piece with the best score.
    best_first = sorted(pieces, key=lambda piece: -engine.get_score(ids[piece]))
    cuts = ((piece[:place], piece[place:]) for piece in best_first for place in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    return models.BPE(ids, merges, unk_token=pieces[engine.unk_id()], fuse_unk=True, byte_fallback=has_bytes)


def _as_bytes(value: int | bytes | None) -> bytes:
    return value if isinstance(value, bytes) else b""


def _fields(message: bytes) -> dict[int, int | bytes]:
    """The last value of each field of a protocol buffer. Three settings do not justify a dependency."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = shift = 0
        while True:
            byte, position = message[position], position + 1
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                return value

    fields: dict[int, int | bytes] = {}
    while position < len(message):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            fields[number] = varint()
        else:
            size = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
            fields[number], position = message[position : position + size], position + size
    return fields
