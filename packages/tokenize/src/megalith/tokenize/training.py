"""Trains new tokenizers. The same texts always give the same ids."""

import io
import itertools
import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from megalith.tokenize.backends.pipeline import JiebaTokenizer, PipelineTokenizer
from megalith.tokenize.backends.sentencepiece_model import SentencePieceTokenizer
from megalith.tokenize.base import Tokenizer
from megalith.tokenize.building import TOKENIZER_TYPES, check_type
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.files import formats

logger = logging.getLogger(__name__)

# Marks the start of a word. BERT's normaliser removes control characters, so no text holds it.
_WORD_START = "\x01"
# A WordPiece vocabulary always has this many of the commonest characters. Rarer ones compete with other tokens.
_ALPHABET_SIZE = 1000
# SentencePiece skips lines of over 4,192 bytes, so longer ones are cut, at a space where there is one.
_SHORT_LINE = re.compile(r"\S.{0,999}(?!\S)|\S{1,1000}")
_INDENTED_LINE = re.compile(f" {{0,100}}(?:{_SHORT_LINE.pattern})")
# These are the options of Llama's model, which keeps all white space and spells unknown characters as bytes.
_LLAMA_OPTIONS = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}
_BERT_AND_T5_OPTIONS = {"pad_id": 3, "control_symbols": ["<cls>", "<sep>", "<mask>"]}


def train_tokenizer(type: str, texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Learns a vocabulary of `vocab_size` tokens, special ones included, in one pass over the texts.

    `type` is one of the `TOKENIZER_TYPES` that can be trained. Too little text gives fewer tokens.
    """
    if type in TOKENIZER_TYPES and type not in _TRAINERS:
        raise TokenizerError(
            f"The type {type} only reads a vocabulary that exists, and cannot be trained. Use one of "
            f"{', '.join(_TRAINERS)}. For byte-level BPE, as in Llama 3 and tiktoken, that is GPT2BPETokenizer."
        )
    check_type(type, tuple(_TRAINERS))
    if not 1 <= vocab_size <= formats.MOST_TOKENS:
        raise TokenizerError(
            f"The vocabulary size is {vocab_size:,}; it must be positive, and {formats.MOST_TOKENS:,} at most."
        )
    texts = (text for text in ([texts] if isinstance(texts, str) else texts) if text.strip())
    first = next(texts, None)
    if first is None:
        raise TokenizerError("There is no text to train the tokenizer on.")
    tokenizer = _TRAINERS[type](itertools.chain([first], texts), vocab_size)
    if tokenizer.vocab_size > vocab_size:
        raise _too_small(vocab_size, tokenizer.vocab_size)
    if tokenizer.vocab_size < vocab_size:
        logger.warning(
            "The text yields only %d of the %d tokens asked for.", tokenizer.vocab_size, vocab_size
        )
    return tokenizer


def _too_small(vocab_size: int, needed: int) -> TokenizerError:
    return TokenizerError(
        f"A vocabulary of {vocab_size} cannot hold the alphabet and the special tokens. "
        f"Ask for at least {needed}."
    )


def _train_byte_level(
    texts: Iterable[str | list[str]], vocab_size: int, specials: list[str]
) -> tokenizers.Tokenizer:
    """Trains a byte-level BPE, as GPT-2 has, with all 256 bytes in its alphabet."""
    engine = formats.byte_level_engine(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    engine.train_from_iterator(texts, trainer)
    return engine


def _train_gpt2(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    return PipelineTokenizer(_train_byte_level(texts, vocab_size, [formats.END_OF_TEXT]))


def _train_jieba(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Trains a byte-level BPE on the words into which Jieba cuts the texts."""
    import rjieba

    # Megatron's Jieba tokenizer also wants <sep> and a bare newline in the vocabulary.
    engine = _train_byte_level(map(rjieba.cut, texts), vocab_size - 1, [formats.END_OF_TEXT, "<sep>"])
    engine.add_tokens(["\n"])
    return JiebaTokenizer(engine)


def _train_wordpiece(texts: Iterable[str], vocab_size: int, *, lowercase: bool) -> Tokenizer:
    """Trains WordPiece by learning BPE merges over words whose start is marked.

    The library's own WordPiece trainer breaks ties at random, so its ids differ from run to run.
    """
    normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    into_words = pre_tokenizers.BertPreTokenizer()
    characters: Counter[str] = Counter()

    def normalized() -> Iterator[str]:
        """Yields the normalized texts, and collects their characters."""
        for text in map(normalizer.normalize_str, texts):
            characters.update(text)
            yield text

    learner = tokenizers.Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Sequence([into_words, pre_tokenizers.Metaspace(_WORD_START)])
    # Twice the size leaves room for rare characters, which the learner keeps and we drop.
    learner.train_from_iterator(
        normalized(), trainers.BpeTrainer(vocab_size=2 * vocab_size, show_progress=False)
    )

    del characters[" "]
    alphabet = sorted(character for character, _ in characters.most_common(_ALPHABET_SIZE))
    inner = [f"##{c}" for c in alphabet if len(into_words.pre_tokenize_str(f"a{c}")) == 1]
    required = [*formats.BERT_SPECIALS, *alphabet, *inner]
    learned = learner.get_vocab()
    merged = [piece for piece in sorted(learned, key=learned.__getitem__) if len(piece) > 1]
    pieces = [piece[1:] if piece[0] == _WORD_START else f"##{piece}" for piece in merged]
    tokens = list(dict.fromkeys(required + pieces))[: max(vocab_size, len(required))]
    return PipelineTokenizer(formats.wordpiece_engine(tokens, lowercase=lowercase))


def _train_sentencepiece(
    texts: Iterable[str], vocab_size: int, *, line: re.Pattern[str], options: dict[str, Any]
) -> Tokenizer:
    """Trains a SentencePiece model. The pattern `line` cuts the texts into lines that are short enough for it."""
    failures: list[BaseException] = []

    def lines() -> Iterator[str]:
        try:
            for text in texts:
                yield from line.findall(text)
        except (Exception, KeyboardInterrupt) as error:
            failures.append(error)  # The trainer would report it as an internal error of its own.
            raise

    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=lines(),
            model_writer=model,
            vocab_size=vocab_size,
            hard_vocab_limit=False,
            character_coverage=0.9999,
            input_sentence_size=2_000_000,
            minloglevel=2,
            **options,
        )
    except (RuntimeError, ValueError) as error:
        if failures:
            raise failures[0] from None
        if needed := re.search(r"smaller than required_chars\. \d+ vs (\d+)", str(error)):
            raise _too_small(vocab_size, int(needed[1])) from error
        raise TokenizerError(
            f"SentencePiece cannot learn {vocab_size} tokens from this text; try another size. ({error})"
        ) from error
    return SentencePieceTokenizer(sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()))


_TRAINERS: dict[str, Callable[[Iterable[str], int], Tokenizer]] = {
    "BertWordPieceLowerCase": partial(_train_wordpiece, lowercase=True),
    "BertWordPieceCase": partial(_train_wordpiece, lowercase=False),
    "GPT2BPETokenizer": _train_gpt2,
    "JiebaBPETokenizer": _train_jieba,
    "SentencePieceTokenizer": partial(_train_sentencepiece, line=_SHORT_LINE, options=_BERT_AND_T5_OPTIONS),
    **dict.fromkeys(
        ("GPTSentencePieceTokenizer", "Llama2Tokenizer", "MistralTokenizer"),
        partial(_train_sentencepiece, line=_INDENTED_LINE, options=_LLAMA_OPTIONS),
    ),
}
