"""Megatron's flags for tokenizers and datasets."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

from megalith.train.dialects import rules
from megalith.train.dialects.megatron.rows import (
    idle,
    many,
    on,
    only_with,
    unbuilt,
)
from megalith.train.dialects.option import (
    Given,
    Option,
    chooses,
    converts,
    plain,
    sets,
    switch,
    when,
)
from megalith.train.errors import TrainError

_SIZED = ("NullTokenizer", "TikTokenizer")
_PARTS = {"train": "", "valid": "validation_", "test": "test_"}
_PER_SPLIT_FLAGS = (
    "--train-data-path",
    "--valid-data-path",
    "--test-data-path",
    "--per-split-data-args-path",
)


def tokenizer_type(given: Given, usual: str) -> str:
    """Returns the type that the flags name, or else `usual`. A vocabulary size with no files means NullTokenizer."""
    is_bare = "--vocab-size" in given and "--vocab-file" not in given and "--tokenizer-model" not in given
    return str(given.get("--tokenizer-type", "NullTokenizer" if is_bare else usual))


def tokenizer(usual: str) -> list[Option]:
    """Returns the rows of the tokenizer's flags. `usual` is the program's default type."""

    def only_for_types(pattern: str, options: list[Option]) -> list[Option]:
        """Marks options as read only by the tokenizer types that match the pattern."""
        return when(
            lambda given: re.search(pattern, tokenizer_type(given, usual)),
            "Not every tokenizer type reads it.",
            options,
        )

    def size(value: Any, given: Given) -> dict[str, Any]:
        return {"tokenizer.type": tokenizer_type(given, usual), "tokenizer.vocab_size": value}

    return [
        sets("--tokenizer-type", "tokenizer.type"),
        *only_for_types("WordPiece|BPE", [sets("--vocab-file", "tokenizer.vocab_file")]),
        *only_for_types("GPT2BPE", [sets("--merge-file", "tokenizer.merge_file")]),
        *only_for_types(
            "^(?!Bert|GPT2BPE|Null)",
            [
                sets(flag, "tokenizer.model")
                for flag in ("--tokenizer-model", "--tokenizer-name-or-path", "--tokenizer-file")
            ],
        ),
        *only_for_types(
            "WordPiece|^SentencePiece|FromHF", [sets("--vocab-extra-ids", "tokenizer.extra_ids")]
        ),
        *only_for_types("|".join(_SIZED), [sets("--vocab-size", "tokenizer.vocab_size", size)]),
        *only_for_types("Null", [sets("--null-tokenizer-eod-id", "tokenizer.eod_id")]),
        *only_for_types(
            "Tik",
            [
                sets("--tiktoken-pattern", "tokenizer.pattern"),
                sets("--tiktoken-num-special-tokens", "tokenizer.reserved_ids"),
            ],
        ),
        *unbuilt(
            "tiktoken-special-tokens tokenizer-special-tokens tokenizer-metadata chat-template",
            "Save the tokenizer with them through transformers, and name its folder with HuggingFaceTokenizer.",
        ),
        *unbuilt("null-tokenizer-pad-id", "Pretraining samples need no padding token; remove it.", -1),
        *idle(
            """
            legacy-tokenizer tokenizer-hf-* tokenizer-sentencepiece-legacy no-tokenizer-sentencepiece-*
            disable-tokenizer-sentencepiece-* use-gigatoken allow-ambiguous-pad-tokens
        """,
            "Training reads ids, and encodes no text.",
        ),
        *idle("trust-remote-code", "A tokenizer's own code is never run."),
    ]


def _read(path: Any) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ValueError(error.strerror) from error


def _listed(path: Any, given: Given) -> Given:
    """Translates a file that lists what --data-path takes."""
    return rules.blend()(_read(path).decode("utf-8-sig").split(), given)


def _part(field_prefix: str, entries: Any, given: Given) -> dict[str, Any]:
    """Translates the datasets of one split, whose fields start with `field_prefix`."""
    if "--data-path" in given or "--data-args-path" in given:
        raise TrainError("--data-path cannot be combined with datasets for each part; keep one way.")
    entries = entries.split() if isinstance(entries, str) else entries
    return (
        {**rules.blend(field_prefix)(entries, given), "data.split": "1,0,0"}
        if isinstance(entries, list) and entries
        else {}
    )


def _listed_parts(path: Any, given: Given) -> dict[str, Any]:
    """Translates a JSON file that lists the datasets of each split."""
    parts = dict(json.loads(_read(path)))
    return {
        field: value
        for key, field_prefix in _PARTS.items()
        for field, value in _part(field_prefix, parts.get(key), given).items()
    }


_DATASETS = [
    many(
        sets("--data-path", "data.prefixes data.weights", rules.blend(), "One dataset, or weight dataset ...")
    ),
    sets("--data-args-path", "data.prefixes data.weights", _listed, "A file with what --data-path takes."),
    *(
        many(
            sets(
                f"--{key}-data-path",
                f"data.{field_prefix}prefixes data.{field_prefix}weights",
                partial(_part, field_prefix),
            )
        )
        for key, field_prefix in _PARTS.items()
    ),
    sets(
        "--per-split-data-args-path",
        "data.prefixes",
        _listed_parts,
        "A JSON file with train, valid and test.",
    ),
]

OPTIONS = [
    *when(lambda given: "--mock-data" not in given, "With --mock-data, no dataset is read.", _DATASETS),
    on("--mock-data", {"data.mock": True}),
    *when(
        lambda given: not any(flag in given for flag in _PER_SPLIT_FLAGS),
        "It is not read where each part has datasets of its own.",
        [many(converts("--split", "data.split", rules.split))],
    ),
    chooses("--data-impl", "data.format", rules.FORMATS),
    *(sets(flag, "data.seq_length") for flag in ("--seq-length", "--encoder-seq-length")),
    sets("--data-cache-path", "data.cache_dir"),
    sets("--num-workers", "data.workers"),
    chooses("--dataloader-type", "data.order", {"single": "single", "cyclic": "cyclic"}),
    on("--mmap-warmup", {"data.warmup": True}),
    on("--no-mmap-bin-files", {"data.mmap": False}),
    *idle("no-create-attention-mask-in-dataloader", "The loader never builds a mask."),
    *idle("no-data-sharding", "A global batch holds the same samples on every layout."),
    *idle(
        """
        num-dataset-builder-threads dataloader-fast-cache-load dataloader-defer-npy-index-mmap
        per-dataset-sequences-path mid-level-dataset-surplus renormalize-blend-weights
    """,
        "Indices are built once, as Megatron 2.6 builds them, and cached.",
    ),
    *(sets(flag, "data.object_cache") for flag in ("--object-storage-cache-path", "--s3-cache-path")),
    *idle(
        "disable-msc enable-msc",
        "URLs are read through fsspec, which opens msc:// if that client is installed.",
    ),
    *unbuilt(
        "phase-transition-iterations",
        "Give each phase's weights in megalith.data.phases, or pause and resume with the next --data-path.",
    ),
]


def _uses_fim(given: Given) -> bool:
    """Returns whether fill-in-the-middle is on: by Megatron's switch, or by a rate alone, as in BigCode's fork."""
    return "--fim-data" in given or bool(plain(given.get("--fim-rate", 0)))


_FIM = [
    switch(
        sets("--fim-data", "data.fim.rate", lambda _, given: {"data.fim.rate": given.get("--fim-rate", 0.5)})
    ),
    *when(
        _uses_fim,
        "It is read only with --fim-data, or a --fim-rate above 0.",
        [
            *(
                sets(f"--fim-{name}", f"data.fim.{name.replace('-', '_')}")
                for name in ("rate", "spm-rate", "prefix-token", "middle-token", "suffix-token", "eod-token")
            ),
            sets("--fim-split-sample", "data.fim.split_token"),
            *only_with(
                "fim-split-sample",
                [
                    sets(flag, "data.fim.fragment_rate")
                    for flag in ("--fim-fragment-rate", "--fragment-fim-rate")
                ],
            ),
            sets("--fim-no-prefix", "data.fim.skip_prefix"),
        ],
    ),
    *idle("fim-pad-token", "A sample that comes out short is left so, and no padding is trained on."),
]

GPT = [
    *_FIM,
    on("--eod-mask-loss", {"data.eod_mask_loss": True}),
    on("--reset-position-ids", {"data.reset_position_ids": True}),
    on("--reset-attention-mask", {"data.reset_attention_mask": True}),
    on(
        "--dataloader-inter-document-masking",
        {"data.reset_attention_mask": True, "data.reset_position_ids": True},
    ),
]
MASKING = [sets("--mask-prob", "data.mask_probability"), sets("--short-seq-prob", "data.short_probability")]
T5 = [sets("--decoder-seq-length", "data.decoder_length")]
