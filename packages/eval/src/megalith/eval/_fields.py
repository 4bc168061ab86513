"""Finds which field of a record, or column of a table, holds what."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from megalith.eval._errors import EvalError, quote_some

# role -> the names that it usually has. The first, which is NeMo's, wins over the others.
USUAL_NAMES = {
    "pred": ("pred", "preds", "prediction", "predictions", "prediction_text", "hypothesis"),
    "label": ("label", "labels", "answer", "answers", "reference", "references", "target"),
    "id": ("id",),
    "input": ("input", "inputs", "question", "source", "src", "prompt", "query", "sentence", "text"),
}
# A file of references may also be one that `megalith test` reads.
CHAT_NAMES = ("messages", "conversations", "conversation", "response", "completion", "output")
_DATASET_TEXTS = (*CHAT_NAMES, "target", "tgt", "answer_text")
_DATASET_LABELS = ("tags", "ner_tags", "ner", "gold_label", "is_duplicate", "quality", "score")
# Other names serve only to pair rows. They need not be unique, and a counter may merely number its own file.
_ID_NAME = re.compile(r".*(?<!val)id|(.*_)?(key|idx)")
_COUNTER_NAME = re.compile(r"(.*_)?(index|row|line|n[or]\.?|num|number)|#|unnamed:_0|")

# A line number, or words such as "item 3" where a file has no lines to count.
Place = int | str


class DatasetFields(dict[str, str]):
    """The names that the user gave to roles, for a file of references. Its labels may have further usual names."""

    def __init__(self, named: Mapping[str, str], are_texts: bool) -> None:
        super().__init__(named)
        self.are_texts = are_texts
        self.more_labels = _DATASET_TEXTS if are_texts else _DATASET_LABELS


class Records(NamedTuple):
    """What a reader found in a file."""

    items: Iterator[tuple[Place, Any]]
    # role -> key, for formats whose fields have no names. The role "text" is a prediction or a label,
    # whichever the file was opened for.
    fixed_keys: Mapping[str, str] | None = None
    # The names that the file stores for the class numbers in a column.
    class_names: Callable[[str], Sequence[str]] = lambda column: ()


def describe(place: Place) -> str:
    return f"line {place}" if isinstance(place, int) else place


def plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def is_id_name(key: str) -> bool:
    return _ID_NAME.fullmatch(plain(key)) is not None


def is_counter_name(key: str) -> bool:
    return _COUNTER_NAME.fullmatch(plain(key)) is not None


def keys_called(name: str, keys: Sequence[str]) -> list[str]:
    """The keys with exactly this name or, failing that, with this name in another case."""
    return [key for key in keys if key == name] or [key for key in keys if plain(key) == plain(name)]


def candidates(role: str, keys: Iterable[str], named: Mapping[str, str]) -> list[str]:
    """The keys that could hold a role. `named` has the names that the user gave to roles."""
    keys = [key for key in keys if all(key != name for other, name in named.items() if other != role)]
    if role in named:
        found = keys_called(named[role], keys)
        # Two files may spell the id or the input differently, so those names need fit only one of them.
        if found or role in ("pred", "label"):
            return found
    usual = USUAL_NAMES[role]
    found = keys_called(usual[0], keys) or [key for key in keys if plain(key) in usual]
    if role == "label" and isinstance(named, DatasetFields):
        # `megalith test` would take the first of these, so beside another label the user must choose.
        own = next((some for name in named.more_labels if (some := keys_called(name, keys))), [])
        competes = named.are_texts or plain(found[0] if found else "") not in ("label", "labels")
        if not found or (competes and "score" not in own):
            found = list(dict.fromkeys([*found, *own]))
    return found


def has_texts(keys: Sequence[str], named: Mapping[str, str]) -> bool:
    """Whether these are the names of a record, with a prediction or a label among them."""
    return any(candidates(role, keys, named) for role in ("pred", "label"))


def find_key(role: str, keys: Sequence[str], named: Mapping[str, str], where: str) -> str | None:
    found = candidates(role, keys, named)
    if len(found) > 1 and role != "input":
        fix = "rename one" if len(set(found)) == 1 else f"choose one with --{role}-field"
        raise EvalError(f"{where}: the fields {quote_some(found)} could each be the {role}; {fix}")
    return found[0] if found else None
