"""Reads pickles without importing or calling anything that they name."""

import pickle
from collections import OrderedDict
from collections.abc import Mapping
from typing import IO, Any


class Inert:
    """Stands for an object of any class, or the result of any call, and only keeps what it is given."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Inert":
        self = super().__new__(cls)
        self.args, self.state, self.entries = args, None, {}
        return self

    args: tuple[Any, ...]
    state: Any
    entries: dict[Any, Any]

    def __call__(self, *args: Any) -> "Inert":
        return Inert(*args)

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, key: Any, value: Any) -> None:
        self.entries[key] = value

    def append(self, value: Any) -> None:
        self.entries[len(self.entries)] = value


class InertUnpickler(pickle.Unpickler):
    """Unpickles every class and function as `Inert`, apart from the stand-ins that `known` gives by name."""

    def __init__(self, stream: IO[bytes], known: Mapping[str, Any] | None = None) -> None:
        super().__init__(stream, encoding="utf-8", errors="replace")
        self._known = {"collections.OrderedDict": OrderedDict, "torch.Size": tuple, **(known or {})}

    def find_class(self, module: str, name: str) -> Any:
        return self._known.get(f"{module}.{name}", Inert)


def plain(value: Any, depth: int = 8) -> Any:
    """Returns the dicts, lists and values in an argparse Namespace or an OmegaConf tree. `depth` ends any cycle."""
    if depth == 0:
        return None
    if isinstance(value, Inert):
        state = value.state if isinstance(value.state, dict) else {}
        inner = state.get("_content", state.get("_val", value.entries or state or None))
        return plain(inner, depth - isinstance(inner, Inert))
    if isinstance(value, dict):
        return {key: plain(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth - 1) for item in value]
    return value
