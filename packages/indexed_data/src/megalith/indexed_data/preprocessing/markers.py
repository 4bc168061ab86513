"""Tells text that is built from special tokens, as a chat log is, from text that only mentions some."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Self

from megalith.indexed_data.errors import DataError

_FEWEST = 10
_SHARE_OF_TEXTS = 0.05
_PER_CHARACTER = 1e-3


@dataclass
class MarkerTally:
    """Counts how often texts spell the tokenizer's special tokens, which are called markers here."""

    found: Counter[str] = field(default_factory=Counter)
    marked_texts: int = 0
    texts: int = 0
    characters: int = 0

    @classmethod
    def of(cls, texts: Sequence[str], markers: Collection[str]) -> Self:
        """Returns the tally of these markers in these texts."""
        tally = cls(texts=len(texts), characters=sum(map(len, texts)))
        if markers:
            openers = {marker[0] for marker in markers}
            pattern = re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))))
            for text in texts:
                # Looking for one character is many times faster than the pattern.
                if any(opener in text for opener in openers) and (found := pattern.findall(text)):
                    tally.found.update(found)
                    tally.marked_texts += 1
        return tally

    def add(self, other: Self) -> None:
        """Adds another tally's counts to this one."""
        self.found += other.found
        self.marked_texts += other.marked_texts
        self.texts += other.texts
        self.characters += other.characters

    @property
    def is_full(self) -> bool:
        """Returns whether markers are so common that the texts are probably built from them."""
        count = self.found.total()
        is_common = (
            self.marked_texts >= _SHARE_OF_TEXTS * self.texts or count >= _PER_CHARACTER * self.characters
        )
        return count >= _FEWEST and is_common

    def describe(self) -> str:
        """Returns the commonest markers and how many texts have any, in words for a message."""
        names = ", ".join(marker for marker, _ in self.found.most_common(4))
        return f"{names} in {self.marked_texts:,} of {self.texts:,} texts"


class MarkerCheck:
    """Follows the chunks of a corpus in order, and refuses a file as soon as it is full of markers."""

    def __init__(self) -> None:
        self._tallies: dict[tuple[str, int], MarkerTally] = defaultdict(MarkerTally)

    def add(self, file: str, column: int, markers: MarkerTally) -> None:
        """Counts one chunk's markers."""
        tally = self._tallies[file, column]
        tally.add(markers)
        if tally.is_full:
            raise DataError(
                f"{file} is full of the tokenizer's special tokens: {tally.describe()}. Add "
                "--allow-special if they are meant as those tokens, or --no-allow-special if they are text."
            )
