"""The interface through which ranks exchange Python values."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Answer = TypeVar("Answer")


class Peers(ABC):
    """Exchanges picklable values among ranks. All of them must call each method, in the same order."""

    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in rank order."""
        return self.decide(value, lambda values: [values] * self.size)

    def from_first(self, make: Callable[[], T]) -> T:
        """Calls `make` on rank 0 alone, and returns its result, or raises its error, on every rank."""
        return self.decide(None, lambda _: [make()] * self.size)

    def decide(self, value: T, answer: Callable[[list[T]], Sequence[Answer]]) -> Answer:
        """Has rank 0 turn all the values into an answer for each rank, and returns this rank's.

        An error that `answer` raises is raised on every rank.
        """
        if self.size == 1:
            return answer([value])[0]
        values, outcomes = self._collect(value), []
        if self.rank == 0:
            try:
                outcomes = [(own, None) for own in answer(values)]
            except Exception as failure:
                self._deal([(None, failure)] * self.size)
                raise
        own, error = self._deal(outcomes)
        if error is not None:
            raise error
        return own

    @abstractmethod
    def _collect(self, value: T) -> list[T]:
        """Returns every rank's value on rank 0."""

    @abstractmethod
    def _deal(self, values: list[Any]) -> Any:
        """Returns this rank's entry in the list that rank 0 gives."""
