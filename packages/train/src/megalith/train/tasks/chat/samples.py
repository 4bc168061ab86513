"""Makes a GPT's batches from chat examples, each alone in its sample or packed with others."""

import array
import bisect
from collections.abc import Iterable

import numpy as np

from megalith.indexed_data import Records
from megalith.train.tasks.chat.examples import Example

_NO_LABEL = -1


class ChatSamples:
    """The samples of one file. A sample is one example or, after `pack`, several."""

    def __init__(self, records: Records) -> None:
        self._records = records
        self.example_count = len(records)
        # After `pack`: the examples' numbers, sample after sample, and where each sample starts among them.
        self._packing: tuple[np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return self.example_count if self._packing is None else len(self._packing[1]) - 1

    def example(self, number: int) -> Example:
        """Returns one example, by its number in the file."""
        return Example.from_record(self._records[number][0])

    def lengths(self) -> np.ndarray:
        """Returns each example's number of tokens."""
        return self._records.lengths()

    def pack(self, length: int) -> None:
        """Packs the examples into samples of at most `length` input tokens, by best-fit decreasing."""
        sizes = self.lengths() - 1  # An example's last token is only a label.
        longest_first = np.argsort(-sizes, kind="stable")
        bins = _best_fit(sizes[longest_first], length)
        starts = np.concatenate([[0], np.bincount(bins).cumsum()])
        self._packing = longest_first[np.argsort(bins, kind="stable")], starts

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Returns these samples, padded. Each example is a document, even a lone one, so attention skips padding."""
        samples = [[self.example(number) for number in self._examples_in(index)] for index in indices]
        lengths = np.array([sum(len(example.ids) - 1 for example in sample) for sample in samples], np.int64)
        shape = len(samples), lengths.max(initial=0)
        batch = {name: np.zeros(shape, np.int64) for name in ("tokens", "positions", "documents")}
        batch["labels"] = np.full(shape, _NO_LABEL, np.int64)
        for row, sample in enumerate(samples):
            start = 0
            for document, (ids, is_trained) in enumerate(sample):
                end = start + len(ids) - 1
                batch["tokens"][row, start:end] = ids[:-1]
                batch["positions"][row, start:end] = np.arange(end - start)
                batch["documents"][row, start:end] = document
                batch["labels"][row, start:end] = np.where(is_trained[1:], ids[1:], _NO_LABEL)
                start = end
        return batch | {"lengths": lengths}

    def _examples_in(self, index: int) -> Iterable[int]:
        """Returns the numbers of the examples in a sample."""
        if self._packing is None:
            return [index]
        numbers, starts = self._packing
        return numbers[starts[index] : starts[index + 1]]


def _best_fit(sizes: np.ndarray, capacity: int) -> np.ndarray:
    """Returns a bin's number for each size in turn: the fullest bin that has room for it, or else a new one."""
    chosen, bin_count = array.array("q"), 0
    bins_by_room: dict[int, array.array[int]] = {}
    rooms: list[int] = []  # Each amount of free room that some bin has, in ascending order.
    for size in map(int, sizes):
        place = bisect.bisect_left(rooms, size)
        if place == len(rooms):
            room, number = capacity, bin_count
            bin_count += 1
        else:
            room = rooms[place]
            number = bins_by_room[room].pop()
            if not bins_by_room[room]:
                del rooms[place]
        chosen.append(number)
        equally_full = bins_by_room.setdefault(room - size, array.array("q"))
        if not equally_full:
            bisect.insort(rooms, room - size)
        equally_full.append(number)
    return np.asarray(chosen)
