"""Runs checks that do not depend on each other, and reports all that they find at once."""

from collections.abc import Iterator
from contextlib import contextmanager

from megalith.train.errors import raise_all


class Problems:
    def __init__(self) -> None:
        self._errors: list[Exception] = []

    @contextmanager
    def noting(self) -> Iterator[None]:
        """A user's mistake ends the block, and is kept for `raise_any`."""
        try:
            yield
        except Exception as error:
            if not getattr(error, "is_user_error", False):
                raise
            self._errors.append(error)

    def raise_any(self) -> None:
        if len(self._errors) == 1:
            raise self._errors[0]
        raise_all([problem for error in self._errors for problem in listed_in(error)])


def listed_in(error: Exception) -> list[str]:
    """The inverse of `raise_all`."""
    first, *items = str(error).split("\n  - ")
    return items or [first]
