"""The error that the shared readers raise, and how a package turns it into its own."""

from collections.abc import Iterator
from contextlib import contextmanager


class FormatError(ValueError):
    """A file or a variable is unreadable or not in the expected form. No package lets this error reach its callers."""


@contextmanager
def raised_as(error_type: type[Exception]) -> Iterator[None]:
    """Turns a FormatError in the block into `error_type`, with the same message."""
    try:
        yield
    except FormatError as error:
        raise error_type(str(error)) from error.__cause__


def printable(text: str) -> str:
    """Returns the text with its control characters escaped, so that printing it cannot steer a terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)
