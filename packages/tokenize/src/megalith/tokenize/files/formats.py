"""Reads the vocabulary files: vocab.txt, vocab.json with merges.txt, tokenizer.json and .model."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from megalith.tokenize._common.urls import check_local
from megalith.tokenize.errors import TokenizerError

BERT_SPECIALS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
END_OF_TEXT = "<|endoftext|>"
PIECE_SPACE = "\u2581"  # How SentencePiece spells a space.
_MOST_BYTES = 256 << 20
MOST_TOKENS = 1 << 24
_USE_THE_FOLDER = "Give the folder that has the tokenizer's own files"
TIKTOKEN_START = rb"([A-Za-z0-9+/]{2}== \d+\r?\n){3}"
# Files that users mistake for a tokenizer's, by the pattern of their first bytes.
_OTHER_KINDS = {
    rb"version https://git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the file itself",
    TIKTOKEN_START: (
        "a tiktoken vocabulary. Give the tokenizer.json of the same model or, for Llama 3, the type Llama3Tokenizer"
    ),
    rb"(\S+\t-?\d[\d.e+-]*\r?\n){3}": "a list of pieces with numbers. For SentencePiece, give the .model file",
    rb'\{\s*"config":\s*\{\s*"pattern"': "Mistral's tekken.json. Give the tokenizer.json of the same model",
    rb"GGUF": f"a GGUF model, for llama.cpp. {_USE_THE_FOLDER}",
    rb"PK\x03\x04": f"a zip archive or a PyTorch checkpoint. {_USE_THE_FOLDER}",
    rb'(?s).{4}\0{4}\{"': f"a safetensors file of weights. {_USE_THE_FOLDER}",
    rb"<!(?i:doctype html)": "a web page. Download the raw file",
}


def read_bytes(path: Path, wanted: bytes | None = None) -> bytes:
    """Returns a file's content. Raises if it is empty, too large, or a kind of file that is no tokenizer's.

    `wanted` is a pattern of `_OTHER_KINDS` that the caller expects, and that is therefore accepted.
    """
    check_local(path, "A tokenizer", TokenizerError)
    try:
        with path.open("rb") as file:
            content = file.read(1024)
            for start, kind in _OTHER_KINDS.items():
                if start != wanted and re.match(start, content):
                    raise TokenizerError(f"{path} is {kind}.")
            if path.stat().st_size > _MOST_BYTES:
                raise TokenizerError(
                    f"{path} is larger than the {_MOST_BYTES >> 20} MiB that a tokenizer file may be."
                )
            content += file.read()
    except OSError as error:
        raise TokenizerError(f"Cannot read the tokenizer file {path}: {error.strerror}.") from error
    if not content:
        raise TokenizerError(f"The tokenizer file {path} is empty.")
    return content


def is_sentencepiece(content: bytes) -> bool:
    """Returns whether this is a SentencePiece model, which starts with two nested protobuf fields of tag 10."""
    return content[0:3:2] == b"\n\n" and b"\x00" in content[:64]


def read_text(path: Path) -> str:
    """Returns the text of a file in UTF-8, UTF-16 or UTF-32."""
    content = read_bytes(path)
    if is_sentencepiece(content):
        raise TokenizerError(f"{path} is a SentencePiece model. Give it the type SentencePieceTokenizer.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise TokenizerError(
            f"{path}, line {line}: this is not UTF-8 text. Check that the file suits the tokenizer type."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file."""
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


def read_vocab_txt(path: Path, needed: Sequence[str] = ("[UNK]", "[CLS]", "[SEP]")) -> list[str]:
    """Returns the tokens of a vocab.txt in the order of their ids. Raises if one of `needed` is missing."""
    tokens = [line.strip(" \t") for line in _lines(path)]
    if missing := [token for token in needed if token not in tokens]:
        if tokens[0].startswith("{"):
            raise TokenizerError(
                f"{path} is JSON, and no vocab.txt. Name it with no tokenizer type, as the source."
            )
        raise TokenizerError(
            f"{path} has no line {missing[0]}. A WordPiece vocabulary is a vocab.txt with one token a line."
        )
    # A repeated token takes its last line's id, as in BERT. The earlier ids need names of their own.
    last = {token: place for place, token in enumerate(tokens)}
    return [token if last[token] == place else f"[repeat {place}]" for place, token in enumerate(tokens)]


def is_uncased(tokens: list[str]) -> bool:
    """Returns whether the vocabulary lacks capital letters, so that texts must be lowercased."""
    return not any(len(token) == 1 and "A" <= token <= "Z" for token in tokens)


def wordpiece_engine(tokens: list[str], *, lowercase: bool, longest_word: int = 200) -> tokenizers.Tokenizer:
    """Builds BERT's tokenizer. A word of over `longest_word` characters is [UNK]; the default is Megatron's."""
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
    """Builds a byte-level BPE tokenizer with GPT-2's rules around this vocabulary."""
    engine = tokenizers.Tokenizer(model)
    engine.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    engine.decoder = decoders.ByteLevel()
    return engine


def read_gpt2_files(vocab_file: Path, merge_file: Path) -> tokenizers.Tokenizer:
    """Builds GPT-2's tokenizer from a vocab.json and a merges.txt. Raises unless they fit together."""
    ids = read_json(vocab_file)
    wrong = next(
        (entry for entry in ids.items() if type(entry[1]) is not int or not 0 <= entry[1] < MOST_TOKENS),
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
    """Loads a tokenizer.json."""
    text = read_text(path)
    try:
        return tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise TokenizerError(
            f"{path} is not a complete tokenizer.json ({error}). Check that it suits the tokenizer type."
        ) from error


def read_sentencepiece(path: Path) -> sentencepiece.SentencePieceProcessor:
    """Loads a SentencePiece .model file."""
    content = read_bytes(path)
    try:
        return sentencepiece.SentencePieceProcessor(model_proto=content)
    except (RuntimeError, ValueError) as error:
        raise TokenizerError(
            f"{path} is not a complete SentencePiece model. Give its .model file."
        ) from error


def _lines(path: Path) -> list[str]:
    # `splitlines` would also split at U+2028 and similar characters, which are tokens in some vocabularies.
    return read_text(path).replace("\r\n", "\n").replace("\r", "\n").rstrip("\n \t").split("\n")
