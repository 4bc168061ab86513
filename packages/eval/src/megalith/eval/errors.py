"""The library's error type, and wording that its messages share."""

from collections.abc import Iterable
from importlib import import_module
from types import ModuleType


class EvalError(ValueError):
    """A mistake in a setting or an input file. The message gives the place, the cause and the fix."""

    is_user_error = True


class UnusablePrediction(EvalError):
    """A prediction that cannot be scored. The command stops at it, but `Scorer.score` counts it as unknown."""


def import_library(module: str, package: str) -> ModuleType:
    """Imports a module that only one metric needs, and says which package to install if it is absent."""
    try:
        return import_module(module)
    except ImportError as error:
        raise EvalError(f"this metric needs {package} ({error}); run: pip install {package}") from None


def quote(value: object, width: int = 60) -> str:
    """Returns a value's `repr`, cut to `width` characters."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def quote_some(values: Iterable[object], limit: int = 8) -> str:
    """Returns the first few values, quoted and separated by commas, and says how many more there are."""
    listed = list(values)
    more = f" and {len(listed) - limit:,} more" if len(listed) > limit else ""
    return ", ".join(map(quote, listed[:limit])) + more
