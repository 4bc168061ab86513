"""Short ways to write rows for flags. In lists of names, the leading dashes are left out."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from megalith.train.dialects.option import Option, no_effect, refused, sets, switch, when


def _dashed(names: str) -> str:
    return " ".join(f"--{name}" for name in names.split())


def many(option: Option) -> Option:
    return replace(option, arity="many")


def switches(options: Iterable[Option]) -> list[Option]:
    return list(map(switch, options))


def on(flag: str, values: Mapping[str, Any], note: str = "") -> Option:
    """A switch that sets these fields."""
    return switch(sets(flag, " ".join(values), lambda _, __: values, note))


def idle(names: str, reason: str) -> list[Option]:
    """Flags with no effect, whatever follows them."""
    return list(map(many, no_effect(_dashed(names), reason)))


def unbuilt(names: str, advice: str, *harmless: Any) -> list[Option]:
    """Flags that are refused, unless they are set to an off value."""
    return list(map(many, refused(_dashed(names), advice, harmless or (False,))))


def only_with(names: str, options: Iterable[Option]) -> list[Option]:
    """Rows that are read only beside one of these flags."""
    flags = _dashed(names).split()
    return when(
        lambda given: any(flag in given for flag in flags),
        f"It is read only with {' or '.join(flags)}.",
        options,
    )


def integer(value: Any) -> int:
    if not str(value).replace("_", "").isdigit():
        raise ValueError("use a whole number")
    return int(value)
