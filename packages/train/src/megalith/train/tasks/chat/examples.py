"""A tokenized conversation, with the tokens that are trained, and how it is cut to length."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from megalith.tokenize import EncodedChat
from megalith.train.tasks.shared.cutting import both_ends


class EncodingOptions(NamedTuple):
    """Says what a file is tokenized for."""

    max_length: int
    generates: bool
    """Whether each row's last answer will also be generated, so that its prompt is needed."""
    reserved: int
    """The tokens that a prompt must leave free for that answer. 0 leaves room for the file's own answer."""
    is_training: bool
    """Whether a run reads the file, so that error messages name settings and not options."""


class EncodedRow(NamedTuple):
    """A file's row as a template has tokenized it, before its examples are cut to length."""

    where: str
    """The file and the row, for error messages."""
    examples: list[EncodedChat]
    """There is usually one. The last has the row's last answer."""
    texts: list[str]
    """All texts that come from the file, and not from the template."""
    answers: list[str]
    """Those of the texts that the model learns to write."""
    reference: str | None
    """The last answer, or None if that is a tool call."""
    is_cut: bool = False
    """Whether the template has shortened the row already."""
    prompt: list[int] | None = None
    """The ids with which the chat template asks for the last answer, if that is to be generated."""


class Example(NamedTuple):
    """One sequence to train on."""

    ids: np.ndarray
    is_trained: np.ndarray
    """For each id, whether the model learns to predict it from those before it."""

    @classmethod
    def of(cls, ids: Sequence[int], answers: Iterable[tuple[int, int]]) -> "Example":
        """Returns the example that trains these ranges of the ids, each of which is a start and an end."""
        is_trained = np.zeros(len(ids), bool)
        for start, end in answers:
            is_trained[max(start, 1) : end] = True
        return cls(np.array(ids, np.int32), is_trained)._without_untrained_end()

    @classmethod
    def from_record(cls, values: np.ndarray) -> "Example":
        """Returns the example that `as_record` stored."""
        is_trained = values < 0
        ids = np.where(is_trained, ~values, values)
        # A cut on the left may begin inside an answer, but nothing comes before the first token to predict it from.
        is_trained[0] = False
        return cls(ids, is_trained)

    def as_record(self) -> np.ndarray:
        """Returns the example as one array for the cache: the ids, with the bits of each trained one inverted."""
        return np.where(self.is_trained, ~self.ids, self.ids)

    def cut_to(self, length: int, side: str) -> "Example":
        """Returns the example with at most `length` tokens. `side` is the end that is lost, "right" or "left".

        If a cut on the right would leave nothing to train, the prompt loses its middle instead.
        """
        if len(self.ids) <= length:
            return self
        if side == "left":
            return self._select(slice(-length, None))
        if self.is_trained[:length].any():
            return self._select(slice(length))._without_untrained_end()
        answer_start = int(self.is_trained.argmax())
        answer = np.arange(answer_start, min(len(self.ids), answer_start + length // 2))
        prompt = both_ends(answer_start, length - len(answer))
        return self._select(np.concatenate([prompt, answer]))._without_untrained_end()

    def _select(self, positions: slice | np.ndarray) -> "Example":
        return Example(self.ids[positions], self.is_trained[positions])

    def _without_untrained_end(self) -> "Example":
        return self._select(slice(np.flatnonzero(self.is_trained).max(initial=-1) + 1))
