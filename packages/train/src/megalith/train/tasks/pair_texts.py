"""Reads pairs from tables or text files, and fits the tokenizer to what they hold."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from megalith.indexed_data import MarkerTally
from megalith.tokenize import Tokenizer, find_unspellable, spacing_like, with_characters
from megalith.train.errors import TrainError
from megalith.train.settings.pairs import PairData
from megalith.train.storage.checkpoints import DataFile
from megalith.train.tasks.pair_reading import PairReading

_MOST_UNSPELLABLE = 0.01
_CHARACTERS_SHOWN = 20


@dataclass(frozen=True)
class PairTexts:
    """Stripped. A line that is blank in both files is no example."""

    source_file: str
    target_file: str
    sources: list[str]
    targets: list[str]
    lines: list[int]
    """Where each pair stands, from 0."""
    line_count: int

    @classmethod
    def read(cls, source_file: str, target_file: str | None, reading: PairReading) -> Self:
        """With no target file, the source file is a table of both."""
        sources, targets = (
            [text.strip() for text in side] for side in reading.read(source_file, target_file)
        )
        target_file = target_file or source_file
        lines = [line for line, pair in enumerate(zip(sources, targets, strict=True)) if any(pair)]
        if not lines:
            names = " and ".join(dict.fromkeys((source_file, target_file)))
            raise TrainError(f"{names}: all pairs are blank. Give files with examples.")
        kept = [sources[line] for line in lines], [targets[line] for line in lines]
        return cls(source_file, target_file, *kept, lines, len(sources))

    def as_data_file(self) -> DataFile:
        digest = hashlib.sha256()
        for text in (*self.sources, *self.targets):
            digest.update(f"{text}\n".encode())
        return DataFile(self.source_file, f"{self.line_count:,} rows", digest.hexdigest()[:32])

    def targets_by_line(self) -> list[str]:
        """For messages that give a line's number. The first target stands in for each blank pair."""
        by_line = dict(zip(self.lines, self.targets, strict=True))
        return [by_line.get(line, self.targets[0]) for line in range(self.line_count)]


def fit_tokenizer(
    tokenizer: Tokenizer, texts: Sequence[PairTexts], data: PairData, *, is_resumed: bool
) -> Tokenizer:
    """One that can write the targets as they are spelt. A resumed run keeps its ids."""
    allow_special = bool(data.allow_special)
    for file in texts if data.restart or not is_resumed else ():
        if data.allow_special is None:
            _refuse_markers(tokenizer, file)
        found = find_unspellable(tokenizer, file.targets, allow_special=allow_special)
        if found.characters and data.add_characters and not is_resumed:
            tokenizer = with_characters(tokenizer, found.characters)
        elif found.texts > _MOST_UNSPELLABLE * len(file.targets):
            more = len(found.characters) - _CHARACTERS_SHOWN
            raise TrainError(
                f"{found.texts:,} of the {len(file.targets):,} targets in {file.target_file} can never be learnt, "
                f"since the tokenizer cannot spell {' '.join(found.characters[:_CHARACTERS_SHOWN])}"
                f"{f' and {more:,} more' if more > 0 else ''} in them. Add `data.add_characters`=true to give it and "
                "the model those characters"
                + (", in a new `run_dir` with this run as `init_from`." if is_resumed else ".")
            )
    return spacing_like(tokenizer, [target for file in texts for target in file.targets])


def _refuse_markers(tokenizer: Tokenizer, file: PairTexts) -> None:
    for name, texts in ((file.source_file, file.sources), (file.target_file, file.targets)):
        if (tally := MarkerTally.of(texts, tokenizer.special_spellings)).is_full:
            raise TrainError(
                f"{name} is full of the tokenizer's special tokens: {tally.describe()}. Add `data.allow_special`=true "
                "if they are meant as those tokens, or `data.allow_special`=false if they are text."
            )
