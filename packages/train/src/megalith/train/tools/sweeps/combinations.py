"""Reads Hydra's sweep syntax into the members of a sweep."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from megalith.train.dialects.command_line import DIALECTS
from megalith.train.errors import TrainError

_OVERRIDE = re.compile(r"(\+*([A-Za-z_][\w.]*))=(.*)", re.DOTALL)
_RANGE = re.compile(r"range\((-?\d+)(?:, *(-?\d+))?(?:, *(-?[1-9]\d*))?\)")
_MOST_MEMBERS = 10_000
_LONGEST_NAME = 160
# One value of these may have commas.
_COMMA_FIELDS = {"data.split", "run_dir"}


class Member(NamedTuple):
    """Describes one combination of a sweep's values."""

    name: str
    """The name of its folder. It follows from the values, so a sweep that gains values keeps its earlier members."""
    choices: dict[str, str]
    """The value of each swept key, both as the user spelt them."""
    words: list[str]
    """Its command line, with one value for each swept key."""


def combinations(words: Sequence[str]) -> list[Member]:
    """Returns a member for each combination of the swept values on a command line. The last key varies fastest."""
    found = {place: match for place, word in enumerate(words) if (match := _OVERRIDE.fullmatch(word))}
    last = {_key(match): place for place, match in found.items()}  # A later override replaces an earlier one.
    axes = {place: values for key, place in last.items() if (values := _values(key, found[place][3]))}
    if not axes:
        raise TrainError(
            "--multirun has nothing to sweep: give some key several values, such as optimizer.lr=1e-3,3e-3, or "
            "megalith.optimizer.lr=1e-3,3e-3 beside Megatron's flags. A value that has commas of its own needs "
            """quotes: data.split='"98,2,0","90,10,0"'."""
        )
    if (count := math.prod(map(len, axes.values()))) > _MOST_MEMBERS:
        raise TrainError(
            f"the sweep has {count:,} combinations, and the limit is {_MOST_MEMBERS:,}; list fewer."
        )
    members = []
    for values in itertools.product(*axes.values()):
        chosen = dict(zip(axes, map(str, values), strict=True))
        choices = {_key(found[place]): value for place, value in chosen.items()}
        own = [f"{found[n][1]}={chosen[n]}" if n in chosen else word for n, word in enumerate(words)]
        members.append(Member(_folder_name(choices), choices, own))
    return members


def _key(override: re.Match[str]) -> str:
    return override[2].removeprefix("megalith.")


def _values(key: str, text: str) -> Sequence[str | int]:
    """Returns the values of an override that sweeps its key, and an empty list for any other."""
    if match := _RANGE.fullmatch(text):
        if values := range(*(int(number) for number in match.groups() if number)):
            return values[: _MOST_MEMBERS + 1]
        raise TrainError(f"{key}={text} has no values; a range stops before its second number.")
    if match := re.fullmatch(r"choice\((.*)\)", text):
        parts = _split(match[1])
    else:
        parts = _split(text)
        is_one_value = _has_own_commas(key) and not all(part.startswith(("'", '"', "[")) for part in parts)
        if len(parts) < 2 or is_one_value or os.path.exists(text):  # noqa: PTH110  Never raises.
            return []
    if not all(parts):
        raise TrainError(
            f"{key}={text} has an empty value; put no space after a comma, and no comma at the end."
        )
    return list(dict.fromkeys(parts))


def _has_own_commas(key: str) -> bool:
    """Returns whether one value of this key, in any dialect, may contain commas."""
    rows = (row for dialect in DIALECTS for row in dialect.options if row.key == key)
    return bool(_COMMA_FIELDS & {key, *(field for row in rows for field in row.fields)})


def _split(text: str) -> list[str]:
    """Splits a text at the commas that are outside brackets and quotes."""
    parts, depth, quote = [""], 0, ""
    for character in text:
        if quote:
            quote = "" if character == quote else quote
        elif character in "'\"" and (depth or not parts[-1].strip()):
            quote = character
        elif character == "," and not depth:
            parts.append("")
            continue
        else:
            depth += (character in "[{(") - (character in "]})")
        parts[-1] += character
    return [part.strip() for part in parts]


def _folder_name(choices: dict[str, str]) -> str:
    """Returns a safe folder name for these values. It ends in a hash if they had to be changed or cut."""
    pairs = [f"{key}={value}" for key, value in sorted(choices.items())]
    exact = ",".join(pairs)
    safe = ",".join(re.sub(r"[^\w.=+-]+", "_", pair, flags=re.ASCII).strip("_") for pair in pairs)
    if safe == exact and len(safe) <= _LONGEST_NAME:
        return exact
    return f"{safe[:_LONGEST_NAME]}-{hashlib.blake2b(os.fsencode(exact), digest_size=4).hexdigest()}"
