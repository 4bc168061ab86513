"""The library's error type, and wording that its messages share."""

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class EvalError(ValueError):
    """A mistake in a setting or an input file. The message gives the place, the cause and the fix."""

    is_user_error = True


class UnusablePrediction(EvalError):
    """The command stops at one of these, but `Scorer.score` counts it as unknown."""


def library(module: str, package: str) -> ModuleType:
    """Imports what only one metric needs."""
    try:
        return import_module(module)
    except ImportError as error:
        raise EvalError(f"this metric needs {package} ({error}); run: pip install {package}") from None


def quote(value: object, width: int = 60) -> str:
    """A value on one short line, with control characters escaped."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def printable(text: str) -> str:
    """The text with its control characters escaped, so that it cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def quote_some(values: Iterable[object], limit: int = 8) -> str:
    """The first few values, separated by commas."""
    listed = list(values)
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(map(quote, listed[:limit])) + more
