"""Matches the labels in a file to those of a model's head."""

import unicodedata
from collections.abc import Iterable, Mapping, Sequence

from megalith.train.errors import TrainError, did_you_mean
from megalith.train.tasks.labelled.examples import Example

_LABELS_SHOWN = 12


class LabelIndex:
    """Finds a label's number among a head's: by its spelling, in another case or with a full stop, or as a number."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels
        self._exact = {label: number for number, label in enumerate(labels)}
        self._loose = {_loose_spelling(label): number for number, label in enumerate(labels)}
        if not any(label.lstrip("-").isdecimal() for label in labels):
            self._loose |= {str(number): number for number in range(len(labels))}
        # All examples of a file share one mapping of class names, so the verdict on it is kept.
        self._last_class_names: Mapping[str, str] = {}
        self._uses_last_class_names = False

    def find(self, label: str, class_names: Mapping[str, str] = {}) -> int | None:
        """Returns the label's number in the head, or None. `class_names` are those that the label's file stores."""
        name = self.name_of(label, class_names)
        return self._exact[name] if name in self._exact else self._loose.get(_loose_spelling(name))

    def name_of(self, label: str, class_names: Mapping[str, str]) -> str:
        """Returns the name that the file stores for a class number, unless the head calls its classes otherwise."""
        if label not in class_names:
            return label
        if class_names is not self._last_class_names:
            known = [name for name in class_names.values() if self.find(name) is not None]
            self._last_class_names = class_names
            self._uses_last_class_names = len(known) == len(class_names) or not all(map(str.isdecimal, known))
        return class_names[label] if self._uses_last_class_names else label

    def unknown_label_error(
        self, example: Example, label: str, *, noun: str, is_training: bool
    ) -> TrainError:
        """Returns the error for a label that the head lacks. `noun` is "label" or "tag"."""
        name = self.name_of(label, example.class_names)
        listed = ", ".join(self._labels[:_LABELS_SHOWN])
        if (more := len(self._labels) - _LABELS_SHOWN) > 0:
            listed += f" and {more:,} more"
        fix = (
            "Correct it, or add it to the training files or to `data.labels`."
            if is_training
            else "Correct it, or give the file the model's names."
        )
        hint = did_you_mean(name, self._labels)
        return example.error(f"the {noun} {name[:60]!r} is none of the model's ({listed}).{hint} {fix}")


def refuse_similar_labels(examples: Iterable[Example], noun: str) -> None:
    """Raises for two labels such as `Spam` and `spam`, since only the user knows whether they are one class."""
    first_spellings: dict[str, str] = {}
    for example in examples:
        first = first_spellings.setdefault(_loose_spelling(example.label), example.label)
        if first != example.label:
            raise example.error(
                f"the {noun} {example.label[:60]!r} is also spelt {first[:60]!r}. List all {noun}s in `data.labels`: "
                "with one of the two they count as one, and with both as two."
            )


def list_counts(counts: Mapping[str, int]) -> str:
    """Returns the labels with their counts, the commonest first. A long list loses its middle."""
    entries = [f"{name} ({count:,})" for name, count in sorted(counts.items(), key=lambda entry: -entry[1])]
    if len(entries) > _LABELS_SHOWN:
        entries = [*entries[: _LABELS_SHOWN - 4], "…", *entries[-4:]]
    return ", ".join(entries)


def _loose_spelling(label: str) -> str:
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label
