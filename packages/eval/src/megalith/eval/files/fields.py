"""Finds which field of a record, or column of a table, has each role: prediction, label, id or input."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from megalith.eval._common import usual_columns
from megalith.eval._common.columns import Column, keys_named, normalize_name
from megalith.eval.errors import EvalError, quote_some

# The usual names of each role. The first, which is NeMo's, wins over the others.
USUAL_NAMES = {
    "pred": ("pred", "preds", "prediction", "predictions", "prediction_text", "hypothesis"),
    "label": ("label", "labels", "answer", "answers", "reference", "references", "target"),
    "id": ("id",),
    "input": ("input", "inputs", "question", "source", "src", "prompt", "query", "sentence", "text"),
}

# A file of references may also be a dataset that `megalith test` reads, so its columns may have training's names.
CHAT_NAMES = (*usual_columns.MESSAGES, *(name for name in usual_columns.RESPONSE if name != "answer"))
_OTHER_ANSWERS = [name for name in usual_columns.ANSWERS if name not in USUAL_NAMES["label"]]
_OTHER_CLASSES = [
    name for name in (*usual_columns.TAGS, *usual_columns.LABEL) if name not in USUAL_NAMES["label"]
]
_DATASET_LABELS = {"texts": [*CHAT_NAMES, *usual_columns.TARGET, *_OTHER_ANSWERS], "classes": _OTHER_CLASSES}
_INPUT_NAMES = {
    normalize_name(name)
    for name in (
        *USUAL_NAMES["input"],
        *usual_columns.SOURCE,
        *usual_columns.TEXT,
        *usual_columns.TOKENS,
        *usual_columns.PROMPT,
        *usual_columns.MESSAGES,
    )
}
_ID_NAME = re.compile(r".*(?<!val)id|(.*_)?(key|idx)")
_COUNTER_NAME = re.compile(r"(.*_)?(index|row|line|n[or]\.?|num|number)|#|unnamed:_0|")


@dataclass(frozen=True)
class Fields:
    """The rules by which one file's fields get their roles."""

    named: Mapping[str, str]
    """The name that the user gave to each role, if any."""
    dataset: Literal["texts", "classes"] | None = None
    """For a file of references, whether the metric compares texts, or classes, numbers and tags."""

    def candidates(self, role: str, keys: Iterable[str]) -> list[str]:
        """Returns the keys that could have this role."""
        taken = {name for other, name in self.named.items() if other != role}
        keys = [key for key in keys if key not in taken]
        if role in self.named:
            found = keys_named(self.named[role], keys)
            # Two files may call the id or the input differently, so such a name need fit only one of them.
            if found or role in ("pred", "label"):
                return found
        usual = USUAL_NAMES[role]
        found = keys_named(usual[0], keys) or [key for key in keys if normalize_name(key) in usual]
        return self._with_dataset_label(found, keys) if role == "label" else found

    def _with_dataset_label(self, found: list[str], keys: Sequence[str]) -> list[str]:
        """Adds the column that `megalith test` would score against, so that the user must choose if they differ."""
        if self.dataset is None or (tested := Column(_DATASET_LABELS[self.dataset], "").find(keys)) is None:
            return found
        # Training prefers "label" to its other names for a class, and a "score" beside a label is seldom one.
        is_settled = found and (normalize_name(found[0]) in ("label", "labels") or tested == "score")
        if is_settled and self.dataset == "classes":
            return found
        return list(dict.fromkeys([*found, tested]))

    def find(self, role: str, keys: Sequence[str], where: str) -> str | None:
        """Returns the key that has this role, or None. Raises if several could be the prediction, label or id."""
        found = self.candidates(role, keys)
        if len(found) > 1 and role != "input":
            fix = "rename one" if len(set(found)) == 1 else f"choose one with --{role}-field"
            raise EvalError(f"{where}: the fields {quote_some(found)} could each be the {role}; {fix}")
        return found[0] if found else None

    def is_row(self, keys: Sequence[str]) -> bool:
        """Returns whether an object or a header with these keys has a prediction or a label."""
        return any(self.candidates(role, keys) for role in ("pred", "label"))

    def inputs(self, keys: Sequence[str]) -> list[str]:
        """Returns the key that the user named as the input, or else all keys with a name that inputs usually have."""
        named = keys_named(self.named["input"], keys) if "input" in self.named else []
        return named or [key for key in keys if normalize_name(key) in _INPUT_NAMES]

    def columns(self, needed: Sequence[str]) -> list[Column]:
        """Returns the columns by which a table's header is known. Those of the `needed` roles must be there."""
        names = {role: [*usual] for role, usual in USUAL_NAMES.items()}
        if self.dataset:
            names["label"] += _DATASET_LABELS[self.dataset]
        names |= {role: [name] for role, name in self.named.items()}
        return [Column(names[role], f"--{role}-field", optional=role not in needed) for role in names]

    @property
    def label_number(self) -> int | None:
        """Returns the number of the label's column, if the user gave a number in place of a name."""
        name = self.named.get("label", "")
        return int(name) if Column([name], "").is_numbered else None


def is_id_name(key: str) -> bool:
    """Returns whether a field is named like an id, as `qid`, `question_id` and `idx` are."""
    return _ID_NAME.fullmatch(normalize_name(key)) is not None


def is_counter_name(key: str) -> bool:
    """Returns whether a field is named like a row number, as `index`, `#` and pandas' unnamed column are."""
    return _COUNTER_NAME.fullmatch(normalize_name(key)) is not None
