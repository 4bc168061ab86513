"""Writes a tokenizer's files."""

import json
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from megalith.tokenize._common.atomic import replacing

FORCED_TIDYING = "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"
"""The key of tokenizer_config.json that makes transformers remove spaces before punctuation even for BPE."""


def as_json(content: Mapping[str, Any]) -> bytes:
    """Returns the content as the bytes of an indented JSON file."""
    return json.dumps(content, indent=1).encode() + b"\n"


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Writes the files into the folder. None is replaced until all are written, and the last is replaced last."""
    with ExitStack() as stack:
        for name in reversed(list(files)):
            stack.enter_context(replacing(folder / name)).write_bytes(files[name])
