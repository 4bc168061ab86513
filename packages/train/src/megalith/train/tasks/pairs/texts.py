"""Reads a set of pairs: whole if it is to be scored, and as a summary if it is to be trained on."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from megalith.tokenize import Tokenizer, find_unspellable
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.errors import TrainError
from megalith.train.tasks.pairs.pair_format import PairFormat
from megalith.train.tasks.pairs.settings import PairData
from megalith.train.tasks.shared.streaming import Reservoir, cached, chunks

# The tokenizer is checked on this many pairs, and on this much of each text.
_SAMPLE_PAIRS = 4096
_SAMPLE_CHARACTERS = 2000

Pair = tuple[str, str]


def nonblank_pairs(source_file: str, target_file: str | None, form: PairFormat) -> Iterator[Pair]:
    """Yields each pair, stripped. A line that is blank on both sides is no example."""
    return filter(any, _stripped_pairs(source_file, target_file, form))


@dataclass(frozen=True)
class PairTexts:
    """Holds all pairs of a scored set in memory. Those that are blank on both sides are left out."""

    target_file: str
    sources: list[str]
    targets: list[str]
    lines: list[int]
    """Each pair's line in the files, from 0."""
    line_count: int

    @classmethod
    def read(cls, source_file: str, target_file: str | None, form: PairFormat) -> Self:
        """Returns the pairs of two files. With no target file, the source file is a table of both."""
        pairs = list(_stripped_pairs(source_file, target_file, form))
        lines = [line for line, pair in enumerate(pairs) if any(pair)]
        if not lines:
            raise _all_blank(source_file, target_file)
        sources = [pairs[line][0] for line in lines]
        targets = [pairs[line][1] for line in lines]
        return cls(target_file or source_file, sources, targets, lines, len(pairs))

    def digest(self) -> str:
        """Returns a digest of all sources, followed by all targets."""
        return hashlib.sha256(_as_lines([*self.sources, *self.targets])).hexdigest()[:32]

    def targets_by_line(self) -> list[str]:
        """Returns a target for every line, so that a message's line number is right. The first fills blank lines."""
        by_line = dict(zip(self.lines, self.targets, strict=True))
        return [by_line.get(line, self.targets[0]) for line in range(self.line_count)]


@dataclass(frozen=True)
class PairSummary:
    """Describes a set of training pairs before it is tokenized, without keeping it in memory."""

    source_file: str
    target_file: str | None
    line_count: int
    pairs: int
    """The number of lines that are not blank on both sides."""
    digest: str
    """The same as `PairTexts.digest`."""
    sample_sources: list[str]
    sample_targets: list[str]
    """These two have the starts of some pairs, from all over the files."""
    unspellable: list[str]
    """The characters of the targets that the tokenizer lacks, the commonest first."""
    unspellable_targets: int
    """The number of targets that have any of them."""

    @classmethod
    def of(cls, source_file: str, target_file: str | None, data: PairData, tokenizer: Tokenizer) -> Self:
        """Returns the summary of two files, or of one table, from the cache if it is there."""
        form, allow_special = PairFormat.of(data), bool(data.allow_special)
        records = cached(
            lambda _: _summarise(source_file, target_file, form, tokenizer, allow_special),
            [source_file, target_file],
            cache_dir=data.cache_dir,
            tokenizer=tokenizer,
            settings=("summary", form, allow_special),
        )
        return cls(source_file, target_file, **records.facts)

    @property
    def file_of_targets(self) -> str:
        """Returns the file that has the targets, for messages."""
        return self.target_file or self.source_file

    def as_data_file(self) -> DataFile:
        """Returns the record by which a resumed run recognises these pairs."""
        return DataFile(self.source_file, f"{self.line_count:,} rows", self.digest)


def _summarise(
    source_file: str, target_file: str | None, form: PairFormat, tokenizer: Tokenizer, allow_special: bool
) -> dict[str, Any]:
    """Reads the pairs twice, and returns the fields of their `PairSummary` in a form that can be cached."""
    digest, unspellable = hashlib.sha256(), Counter[str]()
    line_count = pair_count = unspellable_targets = 0
    for chunk in chunks(_stripped_pairs(source_file, target_file, form), lambda pair: pair):
        pairs = [pair for pair in chunk if any(pair)]
        line_count += len(chunk)
        pair_count += len(pairs)
        digest.update(_as_lines(source for source, _ in pairs))
        found = find_unspellable(tokenizer, [target for _, target in pairs], allow_special=allow_special)
        unspellable.update(found.characters)
        unspellable_targets += found.texts
    if not pair_count:
        raise _all_blank(source_file, target_file)

    # The digest has all targets after all sources, so it takes a second pass.
    sample = Reservoir[Pair](_SAMPLE_PAIRS)
    for pair in nonblank_pairs(source_file, target_file, form):
        digest.update(_as_lines([pair[1]]))
        sample.add(pair)
    return {
        "line_count": line_count,
        "pairs": pair_count,
        "digest": digest.hexdigest()[:32],
        "sample_sources": [source[:_SAMPLE_CHARACTERS].strip() for source, _ in sample.items],
        "sample_targets": [target[:_SAMPLE_CHARACTERS].strip() for _, target in sample.items],
        "unspellable": [character for character, _ in unspellable.most_common()],
        "unspellable_targets": unspellable_targets,
    }


def _stripped_pairs(source_file: str, target_file: str | None, form: PairFormat) -> Iterator[Pair]:
    return ((source.strip(), target.strip()) for source, target in form.read_pairs(source_file, target_file))


def _as_lines(texts: Iterable[str]) -> bytes:
    return "".join(f"{text}\n" for text in texts).encode()


def _all_blank(source_file: str, target_file: str | None) -> TrainError:
    names = " and ".join(dict.fromkeys((source_file, target_file or source_file)))
    return TrainError(f"{names}: all pairs are blank. Give files with examples.")
