"""Encodes one rank's parts of a corpus."""

import contextlib
import logging
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from megalith.indexed_data.preprocessing.encoding import Encoded, Encoder
from megalith.indexed_data.preprocessing.markers import MarkerCheck
from megalith.indexed_data.preprocessing.parts import Group, Parts
from megalith.indexed_data.preprocessing.workers import map_in_order
from megalith.indexed_data.reading.corpus import Chunk, Progress, read_chunks

logger = logging.getLogger(__name__)


class _Place(NamedTuple):
    """Says where a chunk belongs."""

    group: Group
    part: int
    ends_part: bool
    ends_group: bool


class Share:
    """The parts that one rank has yet to encode. To reach them in a file, it reads past the others."""

    def __init__(self, groups: Sequence[Group], parts: Parts, rank: int, ranks: int) -> None:
        self._parts, self._rank, self._ranks = parts, rank, ranks
        unfinished = [group for group in groups if not parts.of(group)]
        self._groups = [group for group in unfinished if group.is_read_by(rank, ranks)]
        if rank == 0 and any(parts.has(group, 0) for group in groups):
            left, total = (sum(len(group.files) for group in some) for some in (unfinished, groups))
            logger.info(f"Resuming an earlier job, which has finished {total - left:,} of {total:,} files.")

    def encode(
        self, encoder: Encoder, keys: list[str], input_format: str, workers: int, progress: Progress | None
    ) -> None:
        """Encodes and stores the parts. `progress` follows the files that this rank reads."""
        places: deque[_Place] = deque()

        def own_chunks() -> Iterator[Chunk]:
            """Yields the chunks of this rank's unfinished parts, and appends the place of each to `places`."""
            sizes = [sum(file.size for file in group.files) for group in self._groups]
            done, total = 0, sum(sizes)
            for group, size in zip(self._groups, sizes, strict=True):
                report = progress and partial(_report, progress, done, total)
                for place, chunk in _placed(group, read_chunks(group.files, keys, input_format, report)):
                    if group.owner(place.part, self._ranks) != self._rank or self._parts.has(
                        group, place.part
                    ):
                        continue
                    if chunk is None:
                        self._parts.write(group, 0, True, [])
                    else:
                        places.append(place)
                        yield chunk
                done += size

        held: list[list[Encoded]] = []
        check = MarkerCheck()
        # A thread stores each part while the next is encoded, since that mostly waits for the disk.
        with (
            ThreadPoolExecutor(1) as storer,
            contextlib.closing(map_in_order(encoder, own_chunks(), workers)) as results,
        ):
            stored = storer.submit(lambda: None)
            for columns in results:
                place = places.popleft()
                held.append(columns)
                # Only a first part has its files from their start. The whole check follows when the parts are joined.
                for column, encoded in enumerate(columns if place.part == 0 else ()):
                    check.add(encoded.file, column, encoded.markers)
                if place.ends_part:
                    stored.result()
                    stored = storer.submit(self._parts.write, place.group, place.part, place.ends_group, held)
                    held, check = [], MarkerCheck()
            stored.result()


def _placed(group: Group, chunks: Iterator[Chunk]) -> Iterator[tuple[_Place, Chunk | None]]:
    """Yields each of a group's chunks with its place. A group of empty files has one part, with None as its chunk."""
    part = characters = 0
    if (chunk := next(chunks, None)) is None:
        yield _Place(group, 0, True, True), None
    while chunk:
        following = next(chunks, None)
        characters += chunk.characters
        ends_part = following is None or characters >= group.part_size
        yield _Place(group, part, ends_part, following is None), chunk
        if ends_part:
            part, characters = part + 1, 0
        chunk = following


def _report(progress: Progress, before: int, total: int, done: int, _: int) -> None:
    progress(before + done, total)
