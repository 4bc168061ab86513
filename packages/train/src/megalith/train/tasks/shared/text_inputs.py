"""Reads and tokenizes the inputs of `predict` for a model that takes one plain text at a time."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from megalith.indexed_data import Column, read_inputs, read_texts
from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.prompts import PromptFormat
from megalith.train.errors import TrainError

logger = logging.getLogger("megalith.train")

INPUT_COLUMNS = ("source", "src", "input", "prompt", "text")
"""The usual names of a table's column of inputs. --column takes any of them as its role."""


def read_text_inputs(file: str, columns: Mapping[str, str], header: bool | None) -> Sequence[str]:
    """Returns the lines of a text file, or one column of a table: the last that --column names, or the usual one."""
    if columns:
        column = Column([list(columns.values())[-1]], "--column")
    elif header is not None:
        column = Column(INPUT_COLUMNS if header else ["0"], "--column")
    else:
        return read_inputs(file, Column(INPUT_COLUMNS, "--column"))
    return read_texts(file, [column], header=not column.is_numbered if header is None else header)[0]


def check_plain_texts(inputs: Sequence[Any]) -> None:
    """Raises unless each input is one string."""
    if not all(isinstance(text, str) for text in inputs):
        raise TrainError("this model reads one text at a time; give no pairs, and messages only with --chat.")


def over_long(encoded: Sequence[Sequence[int]], form: PromptFormat) -> list[int]:
    """Returns the numbers, from 1, of the texts that do not fit the format's length."""
    room = form.room()
    return [number for number, ids in enumerate(encoded, 1) if room is not None and len(ids) > room]


def build_prompts(encoded: Sequence[list[int]], form: PromptFormat, tokenizer: Tokenizer) -> list[list[int]]:
    """Returns each text's ids, cut to length and wrapped in special tokens. It warns if any are cut."""
    if long := over_long(encoded, form):
        logger.warning(
            f"{len(long):,} inputs are cut on the {form.cut} to {form.max_length} tokens; "
            f"the first is number {long[0]}."
        )
    # A model needs one token at least, so an empty prompt is the start of a new document.
    return [form.build(ids) or [tokenizer.eod_id or 0] for ids in encoded]
