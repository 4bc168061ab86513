"""Counts a training file's labels in one pass, so that the head can be chosen before any row is tokenized."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from megalith.indexed_data import RecordWriter
from megalith.train.tasks.classification.labelling import number_in
from megalith.train.tasks.labelled.examples import Example
from megalith.train.tasks.labelled.labelling import Labelling, no_examples
from megalith.train.tasks.shared.streaming import cached

_MOST_LABELS = 1 << 19


@dataclass(frozen=True)
class Survey:
    file: str
    columns: dict[str, str]
    """The table's own name for each, by its role."""
    form: str
    """What the file is, if it is no table."""
    rows: int
    digest: str
    most_texts: int
    """Of any example. For tagging, those are its words."""
    class_names: dict[str, str]
    labels: dict[str, tuple[int, str]]
    """How often each occurs, and where first."""

    @classmethod
    def of(cls, labelling: Labelling, file: str, targets: str | None, cache_dir: str | None) -> Self:
        def build(_: RecordWriter) -> dict[str, Any]:
            return _survey(labelling, file, targets)

        records = cached(
            build, [file, targets], cache_dir, None, "survey", type(labelling), labelling.reading
        )
        return cls(file, **records.facts)


class SeenLabel(NamedTuple):
    first: Example
    """It stands for the first row with the label, and has only its place, that label and its file's class names."""
    times: int

    @property
    def name(self) -> str:
        return self.first.class_names.get(self.first.label, self.first.label)


def seen_labels(surveys: Sequence[Survey]) -> list[SeenLabel]:
    """Returns each file's labels, in the order in which they first occur."""
    return [
        SeenLabel(Example(place, (), label, None, survey.class_names), count)
        for survey in surveys
        for label, (count, place) in survey.labels.items()
    ]


def stored_order(surveys: Sequence[Survey]) -> list[str]:
    """Returns the class names that the files store, in the order of their numbers."""
    return list(dict.fromkeys(name for survey in surveys for name in survey.class_names.values()))


def _survey(labelling: Labelling, file: str, targets: str | None) -> dict[str, Any]:
    examples, digest = labelling.open(file, targets), hashlib.sha256()
    counts, places = Counter[str](), dict[str, str]()
    rows, most_texts, example = 0, 0, None
    for example in examples.rows:
        digest.update(example.content())
        rows, most_texts = rows + 1, max(most_texts, len(example.texts))
        for label in labelling.labels_of(example):
            if len(places) >= _MOST_LABELS and label not in places:
                if (number := number_in(label)) is None:
                    raise example.refusal(
                        f"there are over {_MOST_LABELS:,} different labels. Name another column in "
                        "`data.columns.label`."
                    )
                label = f"{number:.4g}"  # These are a regression's, and are only described.
            counts[label] += 1
            places.setdefault(label, example.place)
    if example is None:
        raise no_examples(file, 0)
    return {
        "columns": dict(examples.columns),
        "form": examples.form,
        "rows": rows,
        "digest": digest.hexdigest()[:32],
        "most_texts": most_texts,
        "class_names": dict(example.class_names),
        "labels": {label: (count, places[label]) for label, count in counts.items()},
    }
