"""Chooses the rows of the training files that serve for validation, where the user gives no other."""

import hashlib
import unicodedata
from dataclasses import dataclass

from megalith.train.tasks.labelled.examples import Example

IDENTITY_KEY = "validation_share"
"""The entry of `Task.identity` that stores the share, so that a resumed run holds out the same rows."""

_AUTO_SHARE = 0.1
_AUTO_FEWEST_ROWS = 100  # A tenth of fewer rows would give scores that mean nothing.
_AUTO_MOST_HELD_OUT = 5000


@dataclass(frozen=True)
class HeldOut:
    """Holds out a share of the texts. A text's side depends on that text alone, so no repeat of it is on the other."""

    share: float = 0.0
    protected: frozenset[float] = frozenset()
    """The `text_key`s that stay in training whatever the share, so that every class has an example there."""

    def takes(self, example: Example) -> bool:
        """Returns whether the example is for validation."""
        return bool(self.share) and (key := text_key(example)) < self.share and key not in self.protected


def text_key(example: Example) -> float:
    """Returns a number from 0 to 1 that looks random, and is equal for texts that differ only in case or spacing.

    Paused runs depend on these numbers, so they must never change.
    """
    texts = (" ".join(unicodedata.normalize("NFKC", text).casefold().split()) for text in example.texts)
    digest = hashlib.blake2b("\n".join(texts).encode(), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def automatic_share(rows: int) -> float:
    """Returns the share to hold out of so many rows: a tenth, but none of few rows, and less of very many."""
    return min(_AUTO_SHARE, _AUTO_MOST_HELD_OUT / rows) if rows >= _AUTO_FEWEST_ROWS else 0.0
