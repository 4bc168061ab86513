"""Training a head that gives each text, or pair of texts, a class or a number."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from megalith.eval import NO_LABELS, is_no_label, joined_labels
from megalith.models import HeadConfig
from megalith.train.errors import TrainError
from megalith.train.tasks.classification.labelling import Classes, number_in
from megalith.train.tasks.labelled.examples import refuse_twins
from megalith.train.tasks.labelled.labelling import listed_counts
from megalith.train.tasks.labelled.settings import ClassificationData
from megalith.train.tasks.labelled.survey import SeenLabel, stored_order
from megalith.train.tasks.labelled.task import LabelledTask
from megalith.train.tasks.shared.showing import marked

_MANY_CLASSES = 100
_FEWEST_NUMBERS = 5


class ClassificationTask(LabelledTask):
    labelling_class = Classes
    labelling: Classes

    def find_head(self, earlier: HeadConfig | None) -> tuple[str, Sequence[str]]:
        data, counts = self.config.data, Counter[str]()
        assert isinstance(data, ClassificationData)
        for seen in self.labels:
            counts[seen.name] += seen.times
        if data.labels:
            return "classification", data.labels
        if data.regression or (
            data.regression is None and self.resumed and earlier and earlier.kind == "regression"
        ):
            return "regression", ()
        if stored := stored_order(self.surveys):  # Then -1 is surely none of the classes.
            counts = Counter(
                {name: count for name, count in counts.items() if name in stored or name not in NO_LABELS}
            )
        if earlier and self.keeps(
            earlier, "classification", [seen for seen in self.labels if seen.name in counts]
        ):
            return "classification", earlier.labels
        if len(stored) > 1 and counts.keys() <= set(stored):
            return "classification", stored
        self._refuse_several(counts)
        numbers = [number for name in counts if (number := number_in(name)) is not None]
        # A stray word among numbers is a mistake in its row, and no reason to make each number a class.
        if (
            data.regression is None
            and 2 * len(numbers) > len(counts)
            and any(number % 1 for number in numbers)
        ):
            self._refuse_missing_numbers(numbers)
            return "regression", ()
        labels = self._classes(counts, ", ".join(data.train.files))
        if earlier and earlier.kind == "classification" and set(labels) <= set(earlier.labels):
            return "classification", earlier.labels
        return "classification", labels

    def _classes(self, counts: Mapping[str, int], files: str) -> list[str]:
        rows, classes = sum(counts.values()), list(counts)
        for mark in (mark for mark in NO_LABELS if mark in counts):
            if (verdict := is_no_label(mark, counts)) is None:
                others = sorted(set(classes) - {mark})
                shown = ",".join(others[:5] + ["..."] * (len(others) > 5))
                raise self._first(mark).first.refusal(
                    f"{counts[mark]:,} of the {rows:,} rows have the label {mark}, which may be a class or say that a "
                    f"row has none. Add `data.labels`=[{shown}] to leave those rows out, or list {mark} there too."
                )
            if verdict:
                classes.remove(mark)
        if len(classes) < 2:
            raise TrainError(
                f"{files}: every label is {classes[0][:60]!r}. Give examples of two classes or more, or name "
                "another column in `data.columns.label`."
            )
        if len(classes) > max(_MANY_CLASSES, rows / 2):
            raise TrainError(
                f"{files}: {rows:,} rows have {len(classes):,} different labels, such as "
                f"{classes[0][:60]!r}. Name another column in `data.columns.label`, set `data.regression`=true, "
                "or list the classes in `data.labels`."
            )
        refuse_twins((seen.first._replace(label=seen.name) for seen in self.labels), "label")
        is_numbered = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in classes)
        return sorted(classes, key=int) if is_numbered else sorted(classes)

    def _refuse_several(self, counts: Mapping[str, int]) -> None:
        if (label := joined_labels(counts)) is not None:
            other = "a number with a decimal comma, add `data.regression`=true"
            other = other if number_in(label) is not None else "one class, list all classes in `data.labels`"
            raise self._first(label).first.refusal(
                f"the label {label[:60]!r} seems to be several labels, and multi-label classification is not built. "
                f"Give each row one label; or, if this is {other}."
            )

    def _refuse_missing_numbers(self, numbers: Sequence[float]) -> None:
        """GLUE marks a missing similarity with -1, where all others are 0 or more."""
        if [number for number in numbers if number < 0] == [-1] and len(numbers) >= _FEWEST_NUMBERS:
            raise next(seen for seen in self.labels if number_in(seen.name) == -1).first.refusal(
                "the label is -1 and no other is below 0, so it may say that the row has none. Remove such rows, or "
                "add `data.regression`=true if it is a number like the others."
            )

    def _first(self, name: str) -> SeenLabel:
        return next(seen for seen in self.labels if seen.name == name)

    def describe_labels(self) -> Iterator[str]:
        if labels := self.labelling.head.labels:
            yield f"{len(labels):,} labels: {listed_counts(self.label_counts())}"
        else:
            targets = self.labelling.targets([seen.first for seen in self.labels])
            mean = np.average(targets, weights=[seen.times for seen in self.labels])
            yield f"Regression: labels from {min(targets):g} to {max(targets):g}, with a mean of {mean:.3g}"

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        ids, labels = sample["tokens"][: sample["lengths"]], self.labelling.head.labels
        label = labels[sample["labels"]] if labels else f"{sample['labels']:g}"
        yield f"{marked(self.labelling.tokenizer, ids, [False] * len(ids))} → ⟦{label}⟧"
