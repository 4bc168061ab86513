"""Readers of the vocabulary files: vocab.txt, vocab.json with merges.txt, tokenizer.json and .model."""

import codecs
import json
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from megalith.tokenize.errors import TokenizerError

BERT_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
END_OF_TEXT = "<|endoftext|>"
_MOST_BYTES = 256 << 20
_MOST_TOKENS = 1 << 24


def read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes() if path.stat().st_size <= _MOST_BYTES else None
    except OSError as error:
        raise TokenizerError(f"Cannot read the tokenizer file {path}: {error.strerror}.") from error
    if content is None:
        raise TokenizerError(
            f"{path} is larger than the {_MOST_BYTES >> 20} MiB that a tokenizer file may be."
        )
    if content.startswith(b"version https://git-lfs"):
        raise TokenizerError(f"{path} is a Git LFS pointer. Run `git lfs pull` to get the file itself.")
    if not content:
        raise TokenizerError(f"The tokenizer file {path} is empty.")
    return content


def read_text(path: Path) -> str:
    content = read_bytes(path)
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise TokenizerError(
            f"{path}, line {line}: this is not UTF-8 text. Check that the file suits the tokenizer type."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise TokenizerError(
            f"{path}, line {error.lineno}: this is not valid JSON ({error.msg}). "
            "Check that the file is complete and suits the tokenizer type."
        ) from error
    except RecursionError:
        content = None
    if not isinstance(content, dict):
        raise TokenizerError(f"{path} should hold a JSON object. Check that it is the right file.")
    return content


def read_vocab_txt(path: Path) -> list[str]:
    """The tokens in id order."""
    tokens = [line.strip(" \t") for line in _lines(path)]
    if missing := [token for token in ("[UNK]", "[CLS]", "[SEP]") if token not in tokens]:
        raise TokenizerError(
            f"{path} has no line {missing[0]}. A WordPiece vocabulary is a vocab.txt with one token a line."
        )
    # A repeated token takes its last line's id, as in BERT. The earlier ids need names of their own.
    last = {token: place for place, token in enumerate(tokens)}
    return [token if last[token] == place else f"[repeat {place}]" for place, token in enumerate(tokens)]


def wordpiece_engine(tokens: list[str], *, lowercase: bool, longest_word: int = 200) -> tokenizers.Tokenizer:
    """BERT's tokenizer. A word of over `longest_word` characters is [UNK]; the default is Megatron's."""
    ids = {token: place for place, token in enumerate(tokens)}
    engine = tokenizers.Tokenizer(
        models.WordPiece(ids, unk_token="[UNK]", max_input_chars_per_word=longest_word)
    )
    engine.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    engine.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    engine.post_processor = processors.BertProcessing(("[SEP]", ids["[SEP]"]), ("[CLS]", ids["[CLS]"]))
    engine.decoder = decoders.WordPiece()
    engine.add_special_tokens([token for token in BERT_SPECIALS if token in ids])
    return engine


def byte_level_engine(model: models.BPE) -> tokenizers.Tokenizer:
    engine = tokenizers.Tokenizer(model)
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = decoders.ByteLevel()
    return engine


def read_gpt2_files(vocab_file: Path, merge_file: Path) -> tokenizers.Tokenizer:
    ids = read_json(vocab_file)
    wrong = next(
        (entry for entry in ids.items() if type(entry[1]) is not int or not 0 <= entry[1] < _MOST_TOKENS),
        None,
    )
    if wrong or not ids:
        found = f" ({wrong[0][:40]!r} has {json.dumps(wrong[1])[:40]})" if wrong else ""
        raise TokenizerError(
            f"{vocab_file} is not a vocab.json, which maps each token to a whole number{found}. "
            "For a tokenizer.json, use the type HuggingFaceTokenizer or JiebaBPETokenizer."
        )
    merges: list[tuple[str, str]] = []
    for number, line in enumerate(_lines(merge_file), 1):
        pair = line.split()
        if not pair or (not merges and line.startswith("#version")):
            continue
        if len(pair) != 2 or not all(token in ids for token in (*pair, "".join(pair))):
            raise TokenizerError(
                f"{merge_file}, line {number}: {line[:40]!r} is not a pair of tokens that merge into "
                f"a token of {vocab_file}. Give the two files of one tokenizer."
            )
        merges.append((pair[0], pair[1]))
    return byte_level_engine(models.BPE(ids, merges))


def read_tokenizer_json(path: Path) -> tokenizers.Tokenizer:
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise TokenizerError(
            f"{path} is not a complete tokenizer.json ({error}). Check that it suits the tokenizer type."
        ) from error


def read_sentencepiece(path: Path) -> sentencepiece.SentencePieceProcessor:
    content = read_bytes(path)
    try:
        return sentencepiece.SentencePieceProcessor(model_proto=content)
    except (RuntimeError, ValueError) as error:
        raise TokenizerError(
            f"{path} is not a complete SentencePiece model. Give its .model file."
        ) from error


def _lines(path: Path) -> list[str]:
    # Not `splitlines`: U+2028 and its kin are tokens in some vocabularies.
    return read_text(path).replace("\r\n", "\n").replace("\r", "\n").rstrip("\n \t").split("\n")
