"""Counts a training file's labels in one pass, so that the head can be chosen before any row is tokenized."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from megalith.train.tasks.labelled.examples import Example, no_examples_error
from megalith.train.tasks.labelled.held_out import text_key
from megalith.train.tasks.labelled.processor import Processor
from megalith.train.tasks.shared.cells import number_in
from megalith.train.tasks.shared.streaming import cached

_MAX_LABELS = 1 << 19


@dataclass(frozen=True)
class FileSummary:
    """Describes what one training file holds, which is found without keeping the file in memory."""

    file: str
    targets: str | None
    columns: dict[str, str]
    """The table's own name for each column that is read, by its role."""
    description: str
    """What the file is, if it is no table."""
    rows: int
    digest: str
    most_texts: int
    """The most texts that one example has. In tagging, those are its words."""
    class_names: dict[str, str]
    """The names that the file stores for labels that are numbers."""
    label_counts: dict[str, int]
    first_places: dict[str, str]
    """Where each label first occurs."""
    first_keys: dict[str, float]
    """The `text_key` of the example in which each label first occurs."""
    has_lists: bool
    """Whether some row has a list of labels, and not one."""

    @classmethod
    def of(cls, processor: Processor, file: str, targets: str | None, cache_dir: str | None) -> Self:
        """Returns the summary of a file, from the cache if it is there."""
        records = cached(
            lambda _: _summarise(processor, file, targets),
            [file, targets],
            cache_dir=cache_dir,
            tokenizer=None,
            settings=("summary", type(processor), processor.form),
        )
        return cls(file, targets, **records.facts)


class SeenLabel(NamedTuple):
    """A label of one training file."""

    first: Example
    """Stands for the first row with the label. It has only its place, that label, and its file's class names."""
    times: int

    @property
    def name(self) -> str:
        """Returns the name that the file stores for the label, or else the label itself."""
        return self.first.class_names.get(self.first.label, self.first.label)


def seen_labels(summaries: Sequence[FileSummary]) -> list[SeenLabel]:
    """Returns each file's labels, in the order in which they first occur."""
    return [
        SeenLabel(Example(summary.first_places[label], (), label, class_names=summary.class_names), count)
        for summary in summaries
        for label, count in summary.label_counts.items()
    ]


def stored_labels(summaries: Sequence[FileSummary]) -> list[str]:
    """Returns the class names that the files store, in the order of their numbers."""
    return list(dict.fromkeys(name for summary in summaries for name in summary.class_names.values()))


def _summarise(processor: Processor, file: str, targets: str | None) -> dict[str, Any]:
    """Reads the file once, and returns the fields of its `FileSummary` in a form that can be cached."""
    opened, digest = processor.open(file, targets), hashlib.sha256()
    counts, first_places, first_keys = Counter[str](), dict[str, str](), dict[str, float]()
    rows, most_texts, example, has_lists = 0, 0, None, False
    for example in opened.examples:
        digest.update(example.content())
        rows += 1
        most_texts = max(most_texts, len(example.texts))
        has_lists = has_lists or isinstance(example.label, tuple)
        for label in processor.labels_of(example):
            if len(counts) >= _MAX_LABELS and label not in counts:
                label = _rounded(example, label)
            counts[label] += 1
            if label not in first_places:
                first_places[label], first_keys[label] = example.place, text_key(example)
    if example is None:
        raise no_examples_error(file, has_rows=False)
    return {
        "columns": dict(opened.columns),
        "description": opened.description,
        "rows": rows,
        "digest": digest.hexdigest()[:32],
        "most_texts": most_texts,
        "class_names": dict(example.class_names),
        "label_counts": counts,
        "first_places": first_places,
        "first_keys": first_keys,
        "has_lists": has_lists,
    }


def _rounded(example: Example, label: str) -> str:
    """Returns a coarser label, which bounds the summary's size. Only a regression's numbers can be so many."""
    number = number_in(label)
    if number is None:
        raise example.error(
            f"there are over {_MAX_LABELS:,} different labels. Name another column in `data.columns.label`."
        )
    return f"{number:.4g}"
