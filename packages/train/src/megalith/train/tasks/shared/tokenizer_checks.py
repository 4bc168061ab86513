"""Refuses training texts that the tokenizer would silently change."""

from collections.abc import Sequence

from megalith.indexed_data import MarkerTally
from megalith.tokenize import Tokenizer, find_changed
from megalith.train.errors import TrainError

MAX_LOSSY_SHARE = 0.01
"""The share of a file's targets that the tokenizer may fail to reproduce."""


def refuse_lossy_targets(
    tokenizer: Tokenizer, sample: Sequence[str], file: str, *, noun: str, allow_special: bool
) -> None:
    """Raises if too many of these targets come back from encoding and decoding as other text."""
    changed = find_changed(tokenizer, sample, allow_special=allow_special)
    if len(changed) > MAX_LOSSY_SHARE * len(sample):
        first = changed[0]
        raise TrainError(
            f"{len(changed) / len(sample):.0%} of the {noun} in {file} can never be written, since the tokenizer "
            f"cannot spell {first.lost}: {first.text!r} comes back as {first.decoded!r}. Use a model whose tokenizer "
            f"keeps that, or change the {noun}; or add `data.allow_lossy_targets`=true to learn them as they come back."
        )


def refuse_special_tokens(tokenizer: Tokenizer, sample: Sequence[str], file: str, remark: str = "") -> None:
    """Raises if the texts are full of special tokens' spellings, since only the user knows what those mean."""
    tally = MarkerTally.of(sample, tokenizer.special_spellings)
    if tally.is_full:
        raise TrainError(
            f"{file} is full of the tokenizer's special tokens: {tally.describe()}. {remark}Add "
            "`data.allow_special`=true if they are meant as those tokens, or `data.allow_special`=false if they are "
            "text."
        )
