"""What masking needs to know about a tokenizer."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from megalith.indexed_data.errors import DataError


@dataclass(frozen=True)
class Vocabulary:
    """A vocabulary's size and special ids.

    `word_starts[id]` is false for a piece that continues a word, such as `##ing`. Without it, every
    token counts as a word.
    """

    size: int
    pad_id: int
    cls_id: int | None = None
    sep_id: int | None = None
    mask_id: int | None = None
    bos_id: int | None = None
    eos_id: int | None = None
    sentinel_ids: Sequence[int] = ()
    word_starts: Sequence[bool] | np.ndarray | None = field(default=None, repr=False, compare=False)

    def __post_init__(self) -> None:
        specials = (self.pad_id, self.cls_id, self.sep_id, self.mask_id, self.bos_id, self.eos_id)
        check_special_ids(self.size, *specials, *self.sentinel_ids)
        if self.word_starts is not None and len(self.word_starts) != self.size:
            raise DataError(f"word_starts has {len(self.word_starts)} entries for {self.size} tokens.")


def check_special_ids(vocab_size: int, *ids: int | None) -> None:
    """Raises if any of these ids, other than None, is outside the vocabulary."""
    for token in ids:
        if token is not None and not 0 <= token < vocab_size:
            raise DataError(
                f"The special token id {token} is outside the vocabulary of {vocab_size} tokens. "
                "Take the ids and the size from the same tokenizer."
            )


def required_id(token: int | None, name: str, purpose: str) -> int:
    """Returns a special token's id, and raises if the tokenizer lacks that token, which `purpose` needs."""
    if token is None:
        raise DataError(
            f"The tokenizer has no {name} token, which {purpose} needs. Name another as `--tokenizer`."
        )
    return token
