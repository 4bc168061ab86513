"""Training a head that gives each text, or pair of texts, a class or a number."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from megalith.models import HeadConfig
from megalith.train.errors import TrainError
from megalith.train.heads.classes import Classes, number_in
from megalith.train.heads.examples import Example, refuse_twins
from megalith.train.heads.labelling import listed_counts
from megalith.train.settings.labelled import ClassificationData
from megalith.train.tasks.labelled import LabelledTask
from megalith.train.tasks.showing import marked

_MANY_CLASSES = 100


class ClassificationTask(LabelledTask):
    labelling_class = Classes
    labelling: Classes

    def find_head(self, examples: Sequence[Example], earlier: HeadConfig | None) -> tuple[str, Sequence[str]]:
        data, counts = self.config.data, Counter(example.label for example in examples)
        assert isinstance(data, ClassificationData)
        if data.labels:
            return "classification", data.labels
        numbers = [number for name in counts if (number := number_in(name)) is not None]
        was_regression = earlier is not None and earlier.kind == "regression"
        # A stray word among numbers is a mistake in its row, and no reason to make each number a class.
        are_numbers = 2 * len(numbers) > len(counts) and any(number % 1 for number in numbers)
        if data.regression or (
            data.regression is None and (are_numbers or (was_regression and self.resumed))
        ):
            return "regression", ()
        if earlier and earlier.kind == "classification" and counts.keys() <= set(earlier.labels):
            return "classification", earlier.labels
        files = ", ".join(data.train.files)
        if len(counts) < 2:
            raise TrainError(
                f"{files}: every label is {examples[0].label[:60]!r}. Give examples of two classes or more, or name "
                "another column in `data.columns.label`."
            )
        if len(counts) > max(_MANY_CLASSES, len(examples) / 2):
            raise TrainError(
                f"{files}: {len(examples):,} rows have {len(counts):,} different labels, such as "
                f"{examples[0].label[:60]!r}. Name another column in `data.columns.label`, set `data.regression`=true, "
                "or list the classes in `data.labels`."
            )
        refuse_twins(((example, example.label) for example in examples), "label")
        is_numbered = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in counts)
        return "classification", sorted(counts, key=int) if is_numbered else sorted(counts)

    def describe_labels(self, examples: Sequence[Example]) -> Iterator[str]:
        targets, labels = self.labelling.targets(examples), self.labelling.head.labels
        if labels:
            counts = dict.fromkeys(labels, 0) | Counter(labels[int(target)] for target in targets)
            yield f"{len(labels):,} labels: {listed_counts(counts)}"
        else:
            yield f"Regression: labels from {min(targets):g} to {max(targets):g}, with a mean of {fmean(targets):.3g}"

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        ids, labels = sample["tokens"][: sample["lengths"]], self.labelling.head.labels
        label = labels[sample["labels"]] if labels else f"{sample['labels']:g}"
        yield f"{marked(self.labelling.tokenizer, ids, [False] * len(ids))} → ⟦{label}⟧"
