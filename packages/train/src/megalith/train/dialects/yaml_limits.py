"""Refuses settings that are far beyond real use, where OmegaConf's own limit on nodes does not."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from megalith.train.errors import TrainError

MOST_BYTES = 4 << 20
DEEPEST = 32
MOST_NODES = 100_000

_REFERENCE = re.compile(r"\$\{\s*(\.*)([\w.]+)\s*\}")


def check_depth(text: str | bytes, name: str) -> None:
    """Raises if YAML is nested too deeply. It counts the parser's events, since building the tree would overflow."""
    depth = 0
    for event in yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > DEEPEST:
            where = f"{name}, line {event.start_mark.line + 1}" if event.start_mark else name
            raise TrainError(
                f"{where}: settings may be nested {DEEPEST} deep at most; look for an unclosed bracket."
            )


def check_references(values: Mapping[str, Any]) -> None:
    """Raises if `${...}` references would expand to a huge text. A cycle is left for the resolver to report."""
    sizes: dict[str, int] = {}

    def size(key: str, depth: int) -> int:
        """Returns a key's estimated size with its references expanded, and raises if it is too deep or large."""
        if key not in sizes:
            sizes[key] = 0
            texts = (
                {key: values[key]}
                if key in values
                else {k: v for k, v in values.items() if k.startswith(f"{key}.")}
            )
            if depth > DEEPEST:
                raise TrainError(
                    f"{key} is reached through more than {DEEPEST} references; write its value out."
                )
            for own, value in texts.items():
                targets = (
                    ".".join([*(own.split(".")[: -len(dots)] if dots else ()), path])
                    for dots, path in _REFERENCE.findall(str(value))
                )
                # Following a reference costs far more than copying a character.
                sizes[key] += len(str(value)) + sum(100 + size(target, depth + 1) for target in targets)
            if sizes[key] > MOST_BYTES:
                raise TrainError(
                    f"the references in {key} expand to more than {MOST_BYTES >> 20} MiB; use fewer."
                )
        return sizes[key]

    for key, value in values.items():
        if "${" in str(value):
            size(key, 0)
