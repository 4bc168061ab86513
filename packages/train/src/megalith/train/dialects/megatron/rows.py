"""Short ways to write rows for flags. In lists of names, the leading dashes are left out."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from megalith.train.dialects.option import Option, no_effect, refused, sets, switch, when


def _dashed(names: str) -> str:
    return " ".join(f"--{name}" for name in names.split())


def many(option: Option) -> Option:
    """Returns the row marked as a flag that takes any number of values."""
    return replace(option, arity="many")


def switches(options: Iterable[Option]) -> list[Option]:
    """Returns the rows marked as flags that take no value."""
    return list(map(switch, options))


def on(flag: str, values: Mapping[str, Any], note: str = "") -> Option:
    """Returns the row of a flag that takes no value and sets these fields."""
    return switch(sets(flag, " ".join(values), lambda _, __: values, note))


def idle(names: str, reason: str) -> list[Option]:
    """Returns rows for flags that have no effect, whatever values follow them."""
    return list(map(many, no_effect(_dashed(names), reason)))


def unbuilt(names: str, advice: str, *harmless: Any) -> list[Option]:
    """Returns rows for flags that are refused, unless they have one of the `harmless` values, by default false."""
    return list(map(many, refused(_dashed(names), advice, harmless or (False,))))


def only_with(names: str, options: Iterable[Option]) -> list[Option]:
    """Returns the rows with the condition that one of these flags is given too."""
    flags = _dashed(names).split()
    return when(
        lambda given: any(flag in given for flag in flags),
        f"It is read only with {' or '.join(flags)}.",
        options,
    )


def integer(value: Any) -> int:
    """Returns a flag's value as a whole number, or raises a ValueError."""
    if not str(value).replace("_", "").isdigit():
        raise ValueError("use a whole number")
    return int(value)
