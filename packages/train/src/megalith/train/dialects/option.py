"""The option table's rows, and how a list of rows translates a dialect's keys into native fields.

Here and in the tables, "upstream" is the program that the dialect comes from: NeMo or Megatron-LM.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from megalith.train.errors import TrainError, did_you_mean, nearest

Fate = Literal["honoured", "no effect here", "refused"]

Given = Mapping[str, Any]
"""The keys or flags that the user has set, with their values."""
# Takes a key's value and all the given keys; returns the native fields to set.
Rule = Callable[[Any, Given], Mapping[str, Any]]

UNSET = "???"
NOTE = "!"
"""What a rule returns under this name is told to the user."""
_MISSPELLING_SIMILARITY = 0.85


@dataclass(frozen=True)
class Option:
    """Describes one NeMo key or Megatron flag, and what becomes of it."""

    key: str
    """The key. One that ends in "*" stands for all that begin so, unless they have a row of their own."""
    fate: Fate
    fields: tuple[str, ...] = ()
    """The native fields that it sets."""
    note: str = ""
    """How it is honoured, why it has no effect, or what to do instead."""
    rule: Rule | None = None
    """The function that gives the native fields. Without one, the value is copied to the only field."""
    harmless: tuple[Any, ...] = ()
    """The values that turn the feature off, at which a refused key is accepted."""
    arity: Literal["none", "one", "many"] = "one"
    """How many values follow it, if it is a flag. A key with none is a switch."""
    unread: Callable[[Given], str | None] | None = field(default=None, compare=False)
    """A function that returns the reason why upstream ignores this key beside the other keys, or None."""

    def values(self, value: Any, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the native fields that this value sets, given all the other keys."""
        return self.rule(value, given) if self.rule else {self.fields[0]: value}


def sets(key: str, fields: str, rule: Rule | None = None, note: str = "") -> Option:
    """Returns the row of an honoured key. `fields` are the native fields that it sets, separated by spaces."""
    return Option(key, "honoured", tuple(fields.split()), note, rule)


def switch(option: Option) -> Option:
    """Returns the row marked as a switch, which is only on or off. As a flag, it takes no value."""
    return replace(option, arity="none")


def converts(key: str, name: str, convert: Callable[[Any], Any], note: str = "") -> Option:
    """Returns the row of an honoured key whose value is converted on its way to one field."""
    return sets(key, name, lambda value, _: {name: convert(value)}, note)


def when(is_read: Callable[[Given], Any], reason: str, options: Iterable[Option]) -> list[Option]:
    """Returns the rows with a condition: unless `is_read` holds, they have no effect, for this reason."""

    def conditional(option: Option) -> Option:
        """Returns the option, changed to count as unread unless `is_read` holds."""

        def unread(given: Given) -> str | None:
            return (option.unread and option.unread(given)) if is_read(given) else reason

        return replace(option, unread=unread, note=f"{option.note} {reason}".lstrip())

    return [option if option.fate == "no effect here" else conditional(option) for option in options]


def with_switch(key: str, options: Iterable[Option]) -> list[Option]:
    """Returns the rows with the condition that another key is on."""
    return when(lambda given: plain(given.get(key, False)), f"It is read only with {key}.", options)


def replacing(options: Iterable[Option], *others: Option) -> list[Option]:
    """Returns the rows with `others` in the place of those that have the same keys, or else at the end."""
    return list({option.key: option for option in (*options, *others)}.values())


def plain(value: Any) -> Any:
    """Normalises a value for comparing: a flag's text becomes a number, and anything that says "off" becomes False."""
    if isinstance(value, list | dict) and not value:
        return False
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    with suppress(TypeError, ValueError):
        return float(value) if isinstance(value, str) else value
    return False if str(value).lower() in ("false", "none", "null", "") else value


def chooses(key: str, name: str, choices: Mapping[str, Any]) -> Option:
    """Returns the row of an honoured key that has a fixed set of values."""
    return converts(key, name, lambda value: pick(value, choices), f"One of {', '.join(choices)}.")


def no_effect(keys: str, reason: str) -> list[Option]:
    """Returns rows for keys, separated by spaces, that change nothing here."""
    return [Option(key, "no effect here", note=reason) for key in keys.split()]


def refused(keys: str, advice: str, harmless: tuple[Any, ...] = (False,)) -> list[Option]:
    """Returns rows for keys, separated by spaces, that ask for something that Megalith does not do."""
    return [Option(key, "refused", note=advice, harmless=harmless) for key in keys.split()]


def under(prefix: str, options: Iterable[Option]) -> list[Option]:
    """Returns the same rows, with their keys inside a section."""
    return [replace(option, key=f"{prefix}.{option.key}") for option in options]


def pick(value: Any, choices: Mapping[str, Any]) -> Any:
    """Returns what a value stands for among the choices, in any case of letters. Raises a ValueError if it is none."""
    for name, meaning in choices.items():
        if name.lower() == str(value).lower():
            return meaning
    raise ValueError(f"use one of {', '.join(choices)}")


@dataclass
class Translation:
    """Holds translated native fields, with what is needed to talk about them in the user's dialect."""

    values: dict[str, Any]
    spellings: dict[str, str] = field(default_factory=dict)
    """The user's key for each native field that has one."""
    without_effect: dict[str, str] = field(default_factory=dict)
    """The keys that were given and change nothing here, each with the reason."""
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Dialect:
    """Describes one kind of NeMo file or one Megatron program."""

    title: str
    options: list[Option]
    """The rows, which are applied in this order. If two set one field, the later wins."""
    defaults: Mapping[str, Any]
    """Native values for what upstream assumes when a key is absent."""
    version: Callable[[Given], str] | None = None
    """A function that tells from the keys which version of upstream they are for, where the versions differ."""
    for_model: Callable[[Given], Given] = lambda _: {}
    """A function that takes the native fields, with the pretrained model's, and returns any that must change."""

    def find(self, key: str) -> Option | None:
        """Returns the row that covers a key, or None if the key is unknown."""
        starts = (row for start, row in self._wildcard_rows if f"{key}.".startswith(start))
        return self._by_key.get(key) or next(starts, None)

    def translate(self, given: Mapping[str, Any]) -> Translation:
        """Translates dotted keys or flags, and collects their problems. A null value is the same as an absent key."""
        result = Translation(dict(self.defaults))
        for option in reversed(self.options):
            result.spellings.update(dict.fromkeys(option.fields, option.key))
        present = {key: value for key, value in given.items() if value is not None}
        unknown = [
            key for key in given if not self.find(key) and (key in present or not self._is_section(key))
        ]
        result.problems += self._unknown(unknown)
        refusals = defaultdict(list)
        for key, value in present.items():
            if (row := self.find(key)) is None:
                continue
            if reason := row.note if row.fate == "no effect here" else _unread(row, present):
                result.without_effect[key] = reason
            elif row.fate == "refused" and plain(value) not in row.harmless:
                refusals[row.note].append(_shown(key, value))
        for advice, keys in refusals.items():
            result.problems.append(f"{', '.join(keys)} {'are' if keys[1:] else 'is'} not supported. {advice}")
        honoured = {self.find(key): key for key in present if key not in result.without_effect}
        for option in self.options:
            if option.fate == "honoured" and option in honoured:
                _apply(replace(option, key=honoured[option]), present, result)
        return result

    @cached_property
    def _by_key(self) -> dict[str, Option]:
        return {option.key: option for option in self.options}

    @cached_property
    def _wildcard_rows(self) -> list[tuple[str, Option]]:
        """Returns the prefix and the row of each key that ends in "*", longest first."""
        rows = [(option.key[:-1], option) for option in self.options if option.key.endswith("*")]
        return sorted(rows, key=lambda row: -len(row[0]))

    def _unknown(self, keys: list[str]) -> list[str]:
        """Returns the messages for these unknown keys, with the nearest spellings."""
        # A section that is unknown as a whole is named once.
        parents = {key: key.rpartition(".")[0] for key in keys}
        keys = [
            *dict.fromkeys(
                key
                if not parent or self._is_section(parent) or [*parents.values()].count(parent) == 1
                else f"{parent}.*"
                for key, parent in parents.items()
            )
        ]
        misspelt = {
            key: near[0]
            for key in keys
            if not key.endswith("*") and (near := nearest(key, self._by_key, least=_MISSPELLING_SIMILARITY))
        }
        problems = [
            f"{key} is not an option of {self.title}. Did you mean {misspelt[key]}?" for key in misspelt
        ]
        if others := [key for key in keys if key not in misspelt]:
            hint = "" if others[1:] else did_you_mean(others[0], self._by_key)
            problems.append(
                f"{', '.join(others)}: not an option of {self.title}, so probably a fork's own. Leave out what the "
                f"run can do without; `megalith explain` finds a setting by name.{hint}"
            )
        return problems

    def _is_section(self, key: str) -> bool:
        return any(option.key.startswith(f"{key}.") for option in self.options)


def _unread(option: Option, given: Given) -> str | None:
    """Returns why the option is not read under the given settings, or None if it is."""
    try:
        return option.unread and option.unread(given)
    except (ValueError, TypeError):
        return None  # The key that it depends on is reported.


def _shown(key: str, value: Any) -> str:
    """Returns a key and its value as the user would have typed them."""
    if not key.startswith("--"):
        return f"{key}={value}"
    return key if value is True else " ".join([key, *(value if isinstance(value, list) else [value])])


def _apply(option: Option, given: Mapping[str, Any], result: Translation) -> None:
    """Adds the fields that one honoured key sets to the translation, or else the problem with its value."""
    value = given[option.key]
    if value == UNSET:
        result.problems.append(f"{option.key} is still {UNSET}: add {option.key}=VALUE to the command.")
        return
    try:
        values = dict(option.values(value, given))
    except TrainError as error:
        result.problems.append(str(error))
    except (ValueError, TypeError) as error:
        result.problems.append(f"{option.key} cannot be {value!r}: {error}.")
    else:
        result.notes += [values.pop(NOTE)] if NOTE in values else []
        result.values.update(values)
        result.spellings.update(dict.fromkeys(values, option.key))
