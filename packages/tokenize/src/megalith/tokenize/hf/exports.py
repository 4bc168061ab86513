"""Writes what AutoTokenizer needs in an export to give the ids that the model was trained on."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from megalith.tokenize.files.formats import read_json
from megalith.tokenize.files.writing import as_json, write_files

_MODULE = "tokenization_stored"
_MODULE_TEXT = b'''\
"""Makes AutoTokenizer take tokenizer.json as it is, whatever the model's type."""

from transformers import PreTrainedTokenizerFast


class StoredTokenizer(PreTrainedTokenizerFast):
    pass
'''
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BPE_OPTIONS = (
    "unk_token",
    "continuing_subword_prefix",
    "end_of_word_suffix",
    "byte_fallback",
    "ignore_merges",
)


def write_for_transformers(
    folder: Path,
    pipeline: tokenizers.Tokenizer | None,
    settings: Mapping[str, Any],
    files: Mapping[str, bytes],
) -> None:
    """Writes tokenizer.json, the other files and tokenizer_config.json, so that AutoTokenizer keeps the pipeline."""
    # A model's own class would rebuild the pipeline in its own way.
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **settings}
    files = {**({"tokenizer.json": pipeline.to_str().encode()} if pipeline else {}), **files}
    # For this one type, AutoTokenizer ignores tokenizer_class unless the folder also has a class of its own.
    # It runs that class's code only with trust_remote_code, and gives the same ids either way.
    if _read(folder / "config.json").get("model_type") == "qwen2" and not _has_qwens_rules(pipeline):
        settings["auto_map"] = {"AutoTokenizer": [None, f"{_MODULE}.StoredTokenizer"]}
        files[f"{_MODULE}.py"] = _MODULE_TEXT
    write_files(folder, {**files, "tokenizer_config.json": as_json(settings)})


def save_none_for_transformers(folder: str | os.PathLike[str]) -> None:
    """Marks a model as having no tokenizer, so that `AutoTokenizer` raises and does not load an empty one."""
    write_for_transformers(Path(folder), None, {}, {})


def holds_classifier(folder: Path) -> bool:
    """Returns whether the folder has a model or a peft adapter that classifies or embeds whole texts."""
    classes = _read(folder / "config.json").get("architectures") or ()
    is_adapter = _read(folder / "adapter_config.json").get("task_type") == "SEQ_CLS"
    embeds = (folder / "modules.json").is_file()
    return is_adapter or embeds or any(name.endswith("ForSequenceClassification") for name in classes)


def add_space_before_words(pipeline: tokenizers.Tokenizer) -> None:
    """Changes the pipeline so that a word on its own gets the ids that it has after a space."""
    whole, word = (pipeline.encode(text, add_special_tokens=False).ids for text in ("a a", "a"))
    if isinstance(pipeline.pre_tokenizer, pre_tokenizers.ByteLevel):
        pipeline.pre_tokenizer.add_prefix_space = True
    elif whole != word * 2:
        own = [pipeline.normalizer] if pipeline.normalizer else []
        pipeline.normalizer = normalizers.Sequence([normalizers.Prepend(" "), *own])


def _read(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def _has_qwens_rules(pipeline: tokenizers.Tokenizer | None) -> bool:
    """Returns whether transformers' Qwen2Tokenizer would rebuild the same pipeline."""
    match json.loads(pipeline.to_str()) if pipeline else None:
        case {
            "normalizer": {"type": "NFC"},
            "pre_tokenizer": {
                "pretokenizers": [
                    {"pattern": {"Regex": words}, "behavior": "Isolated", "invert": False},
                    {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
                ]
            },
            "model": {"type": "BPE", **options},
            "decoder": {"type": "ByteLevel"},
        }:
            return words == _QWEN_WORDS and not any(map(options.get, _BPE_OPTIONS))
    return False
