"""Reads pairs from tables or text files, and fits the tokenizer to what they hold."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from megalith.indexed_data import RecordWriter
from megalith.tokenize import Tokenizer, find_unspellable, spacing_like, with_characters
from megalith.train.checkpoint.data_files import DataFile
from megalith.train.errors import TrainError
from megalith.train.tasks.pairs.reading import PairReading
from megalith.train.tasks.pairs.settings import PairData
from megalith.train.tasks.shared.streaming import Reservoir, cached, chunks
from megalith.train.tasks.shared.targets import MOST_LOST, refuse_lossy, refuse_markers

_CHARACTERS_SHOWN = 20
_SAMPLE_PAIRS, _SAMPLE_CHARACTERS = 4096, 2000


def filled_pairs(
    source_file: str, target_file: str | None, reading: PairReading
) -> Iterator[tuple[str, str]]:
    """Yields each pair, stripped. A line that is blank on both sides is no example."""
    return (pair for pair in _stripped(source_file, target_file, reading) if any(pair))


@dataclass(frozen=True)
class PairTexts:
    """A set that is scored, and so is held in memory. The texts are those of `filled_pairs`."""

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
        pairs = list(_stripped(source_file, target_file, reading))
        lines = [line for line, pair in enumerate(pairs) if any(pair)]
        if not lines:
            raise _all_blank(source_file, target_file)
        sources, targets = ([pairs[line][side] for line in lines] for side in (0, 1))
        return cls(source_file, target_file or source_file, sources, targets, lines, len(pairs))

    def digest(self) -> str:
        return hashlib.sha256(_lines([*self.sources, *self.targets])).hexdigest()[:32]

    def targets_by_line(self) -> list[str]:
        """For messages that give a line's number. The first target stands in for each blank pair."""
        by_line = dict(zip(self.lines, self.targets, strict=True))
        return [by_line.get(line, self.targets[0]) for line in range(self.line_count)]


@dataclass(frozen=True)
class PairSurvey:
    """What is known of a set of training pairs before they are tokenized."""

    source_file: str
    target_file: str | None
    line_count: int
    pairs: int
    digest: str
    sample: list[list[str]]
    """The starts of some pairs, from all over the file."""
    unspellable: list[str]
    """The characters of the targets that the tokenizer lacks, the commonest first."""
    unspellable_targets: int

    @classmethod
    def of(cls, source_file: str, target_file: str | None, data: PairData, tokenizer: Tokenizer) -> Self:
        reading, allow_special = PairReading.of(data), bool(data.allow_special)

        def build(writer: RecordWriter) -> dict[str, Any]:
            digest, characters, line_count, count, affected = hashlib.sha256(), Counter[str](), 0, 0, 0
            for chunk in chunks(_stripped(source_file, target_file, reading), lambda pair: pair):
                pairs = [pair for pair in chunk if any(pair)]
                digest.update(_lines(source for source, _ in pairs))
                found = find_unspellable(
                    tokenizer, [target for _, target in pairs], allow_special=allow_special
                )
                characters.update(found.characters)
                line_count, count, affected = (
                    line_count + len(chunk),
                    count + len(pairs),
                    affected + found.texts,
                )
            if not count:
                raise _all_blank(source_file, target_file)
            # The digest has all targets after all sources, so it takes a second pass.
            sample = Reservoir[tuple[str, str]](_SAMPLE_PAIRS)
            for _, target in sample.watch(
                filled_pairs(source_file, target_file, reading), lambda pair: [pair]
            ):
                digest.update(_lines([target]))
            return {
                "line_count": line_count,
                "pairs": count,
                "digest": digest.hexdigest()[:32],
                "sample": [[text[:_SAMPLE_CHARACTERS].strip() for text in pair] for pair in sample.items],
                "unspellable": [character for character, _ in characters.most_common()],
                "unspellable_targets": affected,
            }

        files = [source_file, target_file]
        facts = cached(build, files, data.cache_dir, tokenizer, "survey", reading, allow_special).facts
        return cls(source_file, target_file, **facts)

    def as_data_file(self) -> DataFile:
        return DataFile(self.source_file, f"{self.line_count:,} rows", self.digest)


def fit_tokenizer(
    tokenizer: Tokenizer, surveys: Sequence[PairSurvey], data: PairData, *, is_resumed: bool
) -> Tokenizer:
    """Returns a tokenizer that can write the targets as they are spelt. A resumed run keeps its ids."""
    for survey in surveys if data.restart or not is_resumed else ():
        target_file = survey.target_file or survey.source_file
        sources, targets = ([pair[side] for pair in survey.sample] for side in (0, 1))
        if data.allow_special is None:
            refuse_markers(tokenizer, sources, survey.source_file)
            refuse_markers(tokenizer, targets, target_file)
        if survey.unspellable and data.add_characters and not is_resumed:
            tokenizer = with_characters(tokenizer, survey.unspellable)
        elif survey.unspellable_targets > MOST_LOST * survey.pairs and not data.allow_lossy_targets:
            more = len(survey.unspellable) - _CHARACTERS_SHOWN
            raise TrainError(
                f"{survey.unspellable_targets:,} of the {survey.pairs:,} targets in {target_file} can never be learnt, "
                f"since the tokenizer cannot spell {' '.join(survey.unspellable[:_CHARACTERS_SHOWN])}"
                f"{f' and {more:,} more' if more > 0 else ''} in them. Add `data.add_characters`=true to give it and "
                "the model those characters"
                + (", in a new `run_dir` with this run as `init_from`." if is_resumed else ".")
            )
    tokenizer = spacing_like(tokenizer, [target for survey in surveys for _, target in survey.sample])
    for survey in surveys if (data.restart or not is_resumed) and not data.allow_lossy_targets else ():
        targets = [target for _, target in survey.sample]
        refuse_lossy(
            tokenizer, targets, survey.target_file or survey.source_file, "targets", bool(data.allow_special)
        )
    return tokenizer


def _stripped(source_file: str, target_file: str | None, reading: PairReading) -> Iterator[tuple[str, str]]:
    return ((source.strip(), target.strip()) for source, target in reading.read(source_file, target_file))


def _lines(texts: Iterable[str]) -> bytes:
    return "".join(f"{text}\n" for text in texts).encode()


def _all_blank(source_file: str, target_file: str | None) -> TrainError:
    names = " and ".join(dict.fromkeys((source_file, target_file or source_file)))
    return TrainError(f"{names}: all pairs are blank. Give files with examples.")
