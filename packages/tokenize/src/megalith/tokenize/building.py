"""Builds a tokenizer from a type and files, as NeMo and Megatron settings name them."""

import difflib
import os
from pathlib import Path

from megalith.tokenize.backends import tiktoken_and_null
from megalith.tokenize.backends.pipeline import JiebaTokenizer, PipelineTokenizer
from megalith.tokenize.backends.sentencepiece_model import SentencePieceTokenizer
from megalith.tokenize.base import Tokenizer
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.files import formats
from megalith.tokenize.files.hub import Repository
from megalith.tokenize.loading import load_tokenizer

# For each type, the hub model whose vocabulary is used when no file is given.
_USUAL_VOCABULARY = {
    "BertWordPieceLowerCase": "google-bert/bert-base-uncased",
    "BertWordPieceCase": "google-bert/bert-base-cased",
    "GPT2BPETokenizer": "openai-community/gpt2",
}
# For each type that reads one file, how a message describes that file.
_ONLY_FILE = {
    "JiebaBPETokenizer": "a tokenizer.json as its vocabulary file",
    "SentencePieceTokenizer": "a .model file as its model",
    "HuggingFaceTokenizer": "a tokenizer.json, a folder or a hub name as its model",
    "GPTSentencePieceTokenizer": "a .model file as its model",
    "TikTokenizer": "a JSON file of ranks as its model",
    "Llama3Tokenizer": "Meta's tokenizer.model as its model",
}
# Megatron and its forks have these other names for the same types.
_ALIASES = {
    "Llama2Tokenizer": "GPTSentencePieceTokenizer",
    "MistralTokenizer": "GPTSentencePieceTokenizer",
    "PretrainedFromHF": "HuggingFaceTokenizer",
    "TokenizerFromFile": "HuggingFaceTokenizer",
}
_OWN_OPTIONS = {
    "NullTokenizer": ("vocab_size", "eod_id"),
    "TikTokenizer": ("vocab_size", "pattern", "reserved_ids"),
}
TOKENIZER_TYPES = (*_USUAL_VOCABULARY, *_ONLY_FILE, "NullTokenizer", *_ALIASES)


def build_tokenizer(
    type: str,
    *,
    vocab_file: str | os.PathLike[str] | None = None,
    merge_file: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    extra_ids: int = 0,
    own_ends: bool = False,
    vocab_size: int | None = None,
    eod_id: int | None = None,
    pattern: str | None = None,
    reserved_ids: int | None = None,
) -> Tokenizer:
    """Builds a tokenizer of one of `TOKENIZER_TYPES`. With no files, BERT and GPT-2 use the hub's vocabularies.

    `extra_ids` adds any of the first N sentinels that are missing, and a padding token if there is none.
    `own_ends` first adds a BOS and an EOS to a WordPiece vocabulary, as Megatron's T5 does. A SentencePieceTokenizer
    gains the special tokens that BERT and T5 need, and a GPTSentencePieceTokenizer none. A NullTokenizer takes
    `vocab_size` and `eod_id`; a TikTokenizer `vocab_size`, `pattern` and `reserved_ids`.
    """
    check_type(type, TOKENIZER_TYPES)
    type = _ALIASES.get(type, type)
    given = {"vocab_size": vocab_size, "eod_id": eod_id, "pattern": pattern, "reserved_ids": reserved_ids}
    unused = [
        name for name, value in given.items() if value is not None and name not in _OWN_OPTIONS.get(type, ())
    ]
    unused += ["own_ends"] * (own_ends and "WordPiece" not in type)
    unused += ["extra_ids"] * (bool(extra_ids) and type in (*_OWN_OPTIONS, "Llama3Tokenizer"))
    if unused := unused + ["a file"] * (type == "NullTokenizer" and bool(vocab_file or model)):
        raise TokenizerError(f"{type} has no use for {unused[0]}. Leave it out.")
    if extra_ids < 0:
        raise TokenizerError(f"The number of sentinels (extra ids) is {extra_ids}; it must be 0 or more.")
    if merge_file and type != "GPT2BPETokenizer":
        raise TokenizerError(f"{type} has no use for the merge file {merge_file}. Leave it out.")
    if vocab_file and model and Path(vocab_file) != Path(model):
        raise TokenizerError(
            f"{type} got both a vocabulary file, {vocab_file}, and a model, {model}. Give one."
        )
    source = vocab_file or model
    if type == "GPT2BPETokenizer":
        return PipelineTokenizer(
            formats.read_gpt2_files(*_gpt2_files(source, merge_file)), extra_ids=extra_ids
        )
    if type in _USUAL_VOCABULARY:
        path = (
            Path(source).expanduser() if source else Repository(_USUAL_VOCABULARY[type]).require("vocab.txt")
        )
        engine = formats.wordpiece_engine(formats.read_vocab_txt(path), lowercase=type.endswith("LowerCase"))
        if not own_ends:
            return PipelineTokenizer(engine, extra_ids=extra_ids)
        engine.add_special_tokens(["<bos>", "<eos>"])
        return PipelineTokenizer(
            engine, roles={"bos": "<bos>", "eos": "<eos>", "eod": "[SEP]"}, extra_ids=extra_ids
        )
    if type == "NullTokenizer":
        return tiktoken_and_null.null_tokenizer(vocab_size, eod_id)
    if not source:
        raise TokenizerError(f"{type} needs {_ONLY_FILE[type]}.")
    path = Path(source).expanduser()
    if type == "JiebaBPETokenizer":
        return _jieba(path, extra_ids)
    if type == "SentencePieceTokenizer":
        return SentencePieceTokenizer.with_nemo_additions(formats.read_sentencepiece(path), extra_ids)
    if type == "GPTSentencePieceTokenizer":
        return SentencePieceTokenizer.read(path, extra_ids)
    if type == "TikTokenizer":
        return tiktoken_and_null.tik_tokenizer(path, pattern, vocab_size, reserved_ids)
    if type == "Llama3Tokenizer":
        return tiktoken_and_null.llama3_tokenizer(path)
    return load_tokenizer(source, extra_ids=extra_ids)


def check_type(type: str, choices: tuple[str, ...]) -> None:
    """Raises unless the type is one of the choices, and suggests the nearest spelling."""
    if type not in choices:
        near = difflib.get_close_matches(str(type), choices, n=1)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise TokenizerError(f"The tokenizer type {type!r} is not one of {', '.join(choices)}.{hint}")


def _gpt2_files(
    vocab_file: str | os.PathLike[str] | None, merge_file: str | os.PathLike[str] | None
) -> tuple[Path, Path]:
    """Returns the paths of the vocabulary and the merges, which are GPT-2's own if neither is given."""
    if vocab_file and merge_file:
        return Path(vocab_file).expanduser(), Path(merge_file).expanduser()
    if vocab_file or merge_file:
        raise TokenizerError(
            f"GPT2BPETokenizer got only {vocab_file or merge_file}. Give both a vocabulary file (vocab.json) "
            "and a merge file (merges.txt), or neither for GPT-2's own."
        )
    repository = Repository(_USUAL_VOCABULARY["GPT2BPETokenizer"])
    return repository.require("vocab.json"), repository.require("merges.txt")


def _jieba(path: Path, extra_ids: int) -> Tokenizer:
    """Builds a JiebaBPETokenizer from its tokenizer.json, which must have an end-of-text token."""
    engine = formats.read_tokenizer_json(path)
    if engine.token_to_id(formats.END_OF_TEXT) is None:
        raise TokenizerError(
            f"{path} has no {formats.END_OF_TEXT} token, which JiebaBPETokenizer ends documents with. "
            "Check that it is the right file."
        )
    roles = dict.fromkeys(("eod", "eos"), formats.END_OF_TEXT)
    return JiebaTokenizer(engine, roles=roles, extra_ids=extra_ids)
