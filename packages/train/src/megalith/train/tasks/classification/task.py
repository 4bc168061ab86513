"""Trains a head that gives each text, or pair of texts, a class or a number."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from megalith.eval import NO_LABELS
from megalith.models import HeadConfig
from megalith.train.tasks.classification.labels import find_classes, is_regression, refuse_joined_labels
from megalith.train.tasks.classification.processor import ClassificationProcessor
from megalith.train.tasks.classification.settings import ClassificationData
from megalith.train.tasks.labelled.label_index import list_counts
from megalith.train.tasks.labelled.summary import stored_labels
from megalith.train.tasks.labelled.task import LabelledTask
from megalith.train.tasks.shared.showing import marked


class ClassificationTask(LabelledTask):
    """Classification, whose loss is the cross-entropy; and regression, whose loss is the squared error."""

    processor_class = ClassificationProcessor
    processor: ClassificationProcessor

    def choose_head(self, existing: HeadConfig | None) -> tuple[str, Sequence[str]]:
        """Returns the head that the settings ask for; or the model's own, if that fits; or one for the labels."""
        data = self.config.data
        assert isinstance(data, ClassificationData)
        if data.labels:
            return "classification", data.labels
        resumes_regression = self.resumed and existing and existing.kind == "regression"
        if data.regression or (data.regression is None and resumes_regression):
            return "regression", ()

        stored, counts = stored_labels(self.summaries), Counter[str]()
        for seen in self.labels:
            # Where the files store their classes' names, a label such as -1 is surely none of the classes.
            if not stored or seen.name in stored or seen.name not in NO_LABELS:
                counts[seen.name] += seen.times
        counted = [seen for seen in self.labels if seen.name in counts]
        if existing and self.can_keep(existing, "classification", counted):
            return "classification", existing.labels
        if len(stored) > 1 and counts.keys() <= set(stored):
            return "classification", stored

        refuse_joined_labels(self.labels, counts)
        if data.regression is None and is_regression(self.labels, counts):
            return "regression", ()
        classes = find_classes(self.labels, counts, ", ".join(data.train.files))
        if existing and existing.kind == "classification" and set(classes) <= set(existing.labels):
            return "classification", existing.labels
        return "classification", classes

    def describe_labels(self) -> Iterator[str]:
        """Yields the count of each class, or the range and the mean of the numbers."""
        if labels := self.processor.head.labels:
            yield f"{len(labels):,} labels: {list_counts(self.label_counts())}"
        else:
            values = self.processor.targets([seen.first for seen in self.labels])
            mean = np.average(values, weights=[seen.times for seen in self.labels])
            yield f"Regression: labels from {min(values):g} to {max(values):g}, with a mean of {mean:.3g}"

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        """Yields the row's text, followed by its label."""
        ids, labels = sample["tokens"][: sample["lengths"]], self.processor.head.labels
        label = labels[sample["labels"]] if labels else f"{sample['labels']:g}"
        yield f"{marked(self.processor.tokenizer, ids, [False] * len(ids))} → ⟦{label}⟧"
