"""Tokenized examples, and the samples that they make alone or packed."""

import array
import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from megalith.indexed_data import Records
from megalith.tokenize import EncodedChat

_NO_LABEL = -1


class EncodedRow(NamedTuple):
    """A file's row, before it is cut to length."""

    where: str
    examples: list[EncodedChat]
    """Usually one. The last has the row's last answer."""
    texts: list[str]
    """All of the user's own."""
    answers: list[str]
    """Those of them that the model learns to write."""
    reference: str | None
    """The last answer, or None if that is a tool call."""
    is_cut: bool = False
    prompt: list[int] | None = None
    """The ids with which the chat template asks for the last answer, if that is to be decoded."""


class Example(NamedTuple):
    ids: np.ndarray
    is_trained: np.ndarray
    """For each id, whether it is predicted from those before it."""

    @classmethod
    def of(cls, ids: Sequence[int], answers: Iterable[tuple[int, int]]) -> "Example":
        is_trained = np.zeros(len(ids), bool)
        for start, end in answers:
            is_trained[max(start, 1) : end] = True
        return cls(np.array(ids, np.int32), is_trained).trimmed()

    @classmethod
    def from_record(cls, values: np.ndarray) -> "Example":
        is_trained = values < 0
        ids = np.where(is_trained, ~values, values)
        is_trained[0] = (
            False  # Nothing comes before the first token, though a cut on the left may have had it so.
        )
        return cls(ids, is_trained)

    def as_record(self) -> np.ndarray:
        """Returns the ids, with the bits of each trained one inverted."""
        return np.where(self.is_trained, ~self.ids, self.ids)

    def part(self, places: slice | np.ndarray) -> "Example":
        return Example(self.ids[places], self.is_trained[places])

    def trimmed(self) -> "Example":
        """Nothing after the last trained token matters."""
        return self.part(slice(np.flatnonzero(self.is_trained).max(initial=-1) + 1))

    def fitted(self, length: int, cut: str) -> "Example":
        """At most that long. If cutting the right would leave no answer, the prompt loses its middle."""
        if len(self.ids) <= length:
            return self
        if cut == "left":
            return self.part(slice(-length, None))
        if self.is_trained[:length].any():
            return self.part(slice(length)).trimmed()
        start = int(self.is_trained.argmax())
        answer = np.arange(start, min(len(self.ids), start + length // 2))
        return self.part(np.concatenate([both_ends(start, length - len(answer)), answer])).trimmed()


def both_ends(count: int, room: int) -> np.ndarray:
    """The places to keep of a prompt. Its start has the instruction, and its end asks for the answer."""
    return np.arange(count) if count <= room else np.r_[: room // 2, count - (room - room // 2) : count]


class Examples:
    """Samples for `prepare_batch`. A sample is one example or, after `pack`, several."""

    def __init__(self, records: Records) -> None:
        self._records, self.count = records, len(records)
        self._packs: tuple[np.ndarray, np.ndarray] | None = None
        """The examples' numbers, pack after pack, and where each pack starts among them."""

    def __len__(self) -> int:
        return self.count if self._packs is None else len(self._packs[1]) - 1

    def example(self, number: int) -> Example:
        return Example.from_record(self._records[number][0])

    def lengths(self) -> np.ndarray:
        return self._records.lengths()

    def pack(self, length: int) -> None:
        """Puts each example, longest first, into the fullest sample that has room for it."""
        sizes = self.lengths() - 1
        order = np.argsort(-sizes, kind="stable")
        chosen, count = array.array("q"), 0
        rooms: list[int] = []
        packs_by_room: dict[int, array.array[int]] = {}
        for size in map(int, sizes[order]):
            if (place := bisect.bisect_left(rooms, size)) == len(rooms):
                room, pack, count = length, count, count + 1
            else:
                pack = packs_by_room[room := rooms[place]].pop()
                if not packs_by_room[room]:
                    del rooms[place]
            chosen.append(pack)
            if not packs_by_room.setdefault(room - size, array.array("q")):
                bisect.insort(rooms, room - size)
            packs_by_room[room - size].append(pack)
        self._packs = order[np.argsort(chosen, kind="stable")], np.r_[0, np.bincount(chosen).cumsum()]

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Even lone examples are marked as documents, which lets attention skip the padding."""
        examples = [[self.example(number) for number in self._members(index)] for index in indices]
        lengths = np.array([sum(len(example.ids) - 1 for example in row) for row in examples], np.int64)
        shape = len(examples), lengths.max(initial=0)
        batch = {name: np.zeros(shape, np.int64) for name in ("tokens", "positions", "documents")}
        batch["labels"] = np.full(shape, _NO_LABEL, np.int64)
        for row, own in enumerate(examples):
            start = 0
            for document, (ids, is_trained) in enumerate(own):
                place = row, slice(start, start := start + len(ids) - 1)
                batch["tokens"][place], batch["documents"][place] = ids[:-1], document
                batch["positions"][place] = np.arange(len(ids) - 1)
                batch["labels"][place] = np.where(is_trained[1:], ids[1:], _NO_LABEL)
        return batch | {"lengths": lengths}

    def _members(self, index: int) -> Iterable[int]:
        if self._packs is None:
            return [index]
        numbers, starts = self._packs
        return numbers[starts[index] : starts[index + 1]]
