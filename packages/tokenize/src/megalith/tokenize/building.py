"""Builds a tokenizer from a type and files, as NeMo and Megatron settings name them."""

import difflib
import os
from pathlib import Path

from megalith.tokenize import formats
from megalith.tokenize.base import Tokenizer
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.hub import Repository
from megalith.tokenize.loading import load_tokenizer
from megalith.tokenize.pieces import SentencePieceTokenizer
from megalith.tokenize.pipelines import JiebaTokenizer, PipelineTokenizer

# Type -> the hub model whose vocabulary stands in when no file is given.
_USUAL_VOCABULARY = {
    "BertWordPieceLowerCase": "google-bert/bert-base-uncased",
    "BertWordPieceCase": "google-bert/bert-base-cased",
    "GPT2BPETokenizer": "openai-community/gpt2",
}
_ONLY_FILE = {
    "JiebaBPETokenizer": "a tokenizer.json as its vocabulary file",
    "SentencePieceTokenizer": "a .model file as its model",
    "HuggingFaceTokenizer": "a tokenizer.json, a folder or a hub name as its model",
}
TOKENIZER_TYPES = (*_USUAL_VOCABULARY, *_ONLY_FILE)


def build_tokenizer(
    type: str,
    *,
    vocab_file: str | os.PathLike[str] | None = None,
    merge_file: str | os.PathLike[str] | None = None,
    model: str | os.PathLike[str] | None = None,
    extra_ids: int = 0,
) -> Tokenizer:
    """The tokenizer of one of `TOKENIZER_TYPES`. With no files, BERT and GPT-2 use the hub's vocabularies.

    `extra_ids` adds any of the first N sentinels that are missing, and a padding token if there is none.
    A SentencePiece model always gains the special tokens that BERT and T5 need.
    """
    check_type(type, TOKENIZER_TYPES)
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
        return PipelineTokenizer(engine, extra_ids=extra_ids)
    if not source:
        raise TokenizerError(f"{type} needs {_ONLY_FILE[type]}.")
    path = Path(source).expanduser()
    if type == "JiebaBPETokenizer":
        return _jieba(path, extra_ids)
    if type == "SentencePieceTokenizer":
        return SentencePieceTokenizer.with_nemo_additions(formats.read_sentencepiece(path), extra_ids)
    return load_tokenizer(source, extra_ids=extra_ids)


def check_type(type: str, choices: tuple[str, ...]) -> None:
    if type not in choices:
        near = difflib.get_close_matches(str(type), choices, n=1)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise TokenizerError(f"The tokenizer type {type!r} is not one of {', '.join(choices)}.{hint}")


def _gpt2_files(
    vocab_file: str | os.PathLike[str] | None, merge_file: str | os.PathLike[str] | None
) -> tuple[Path, Path]:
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
    engine = formats.read_tokenizer_json(path)
    if engine.token_to_id(formats.END_OF_TEXT) is None:
        raise TokenizerError(
            f"{path} has no {formats.END_OF_TEXT} token, which JiebaBPETokenizer ends documents with. "
            "Check that it is the right file."
        )
    roles = dict.fromkeys(("eod", "eos"), formats.END_OF_TEXT)
    return JiebaTokenizer(engine, roles=roles, extra_ids=extra_ids)
