"""Ranks that pass Python values among themselves."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Answer = TypeVar("Answer")


class Peers(ABC):
    """All of them must call each method, in the same order. Values must be picklable."""

    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        return self.decide(value, lambda values: [values] * self.size)

    def from_first(self, make: Callable[[], T]) -> T:
        """What `make` returns on rank 0, which alone calls it. What it raises is raised on every rank."""
        return self.decide(None, lambda _: [make()] * self.size)

    def decide(self, value: T, answer: Callable[[list[T]], Sequence[Answer]]) -> Answer:
        """Rank 0 turns all the values into an answer for each rank. What it raises is raised on every rank."""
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
        """Every rank's value, on rank 0 only."""

    @abstractmethod
    def _deal(self, values: list[Any]) -> Any:
        """This rank's entry in rank 0's list."""
