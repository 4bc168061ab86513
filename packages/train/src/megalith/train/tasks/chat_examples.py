"""Tokenized examples, and the samples that they make alone or packed."""

import bisect
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

_NO_LABEL = -1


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
    """Samples for `prepare_batch`. A sample is one example or, after `packed`, several."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._ids = np.concatenate([example.ids for example in examples])
        self._is_trained = np.concatenate([example.is_trained for example in examples])
        self._starts = np.cumsum([0, *(len(example.ids) for example in examples)])
        self._is_trained[self._starts[:-1]] = False
        self._packs: list[list[int]] | None = None
        self.count, self.tokens, self.trained_tokens = (
            len(examples),
            len(self._ids),
            int(self._is_trained.sum()),
        )

    def __len__(self) -> int:
        return self.count if self._packs is None else len(self._packs)

    def example(self, number: int) -> Example:
        return Example(self._ids, self._is_trained).part(slice(*self._starts[number : number + 2]))

    def pack(self, length: int) -> None:
        """Longest first, each goes to the fullest sample that has room for it."""
        sizes = np.diff(self._starts) - 1
        self._packs = []
        rooms: list[int] = []
        packs_by_room: dict[int, list[list[int]]] = {}
        for number in np.argsort(-sizes, kind="stable").tolist():
            size = int(sizes[number])
            if (place := bisect.bisect_left(rooms, size)) == len(rooms):
                room, pack = length, list[int]()
                self._packs.append(pack)
            else:
                pack = packs_by_room[room := rooms[place]].pop()
                if not packs_by_room[room]:
                    del rooms[place]
            pack.append(number)
            if not packs_by_room.setdefault(room - size, []):
                bisect.insort(rooms, room - size)
            packs_by_room[room - size].append(pack)

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Even lone examples are marked as documents, which lets attention skip the padding."""
        rows = [[index] if self._packs is None else self._packs[index] for index in indices]
        examples = [[self.example(number) for number in row] for row in rows]
        lengths = np.array([sum(len(example.ids) - 1 for example in row) for row in examples], np.int64)
        shape = len(rows), lengths.max(initial=0)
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
