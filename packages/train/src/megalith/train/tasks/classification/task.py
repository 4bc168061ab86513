"""Trains a head that gives each text, or pair of texts, a class, several labels or a number."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from megalith.eval import NO_LABELS
from megalith.models import HeadConfig, ModelConfig
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.errors import TrainError
from megalith.train.tasks.classification.labels import (
    find_classes,
    is_regression,
    refuse_joined_labels,
    sorted_classes,
)
from megalith.train.tasks.classification.multi_label import (
    MultiLabelEvaluation,
    MultiLabelProcessor,
    Threshold,
)
from megalith.train.tasks.classification.processor import ClassificationProcessor
from megalith.train.tasks.classification.settings import ClassificationData
from megalith.train.tasks.labelled import held_out
from megalith.train.tasks.labelled.evaluation import HeadEvaluation
from megalith.train.tasks.labelled.examples import Example
from megalith.train.tasks.labelled.label_index import list_counts
from megalith.train.tasks.labelled.processor import Processor
from megalith.train.tasks.labelled.summary import stored_labels
from megalith.train.tasks.labelled.task import LabelledTask
from megalith.train.tasks.shared.scored_sets import ScoredSet
from megalith.train.tasks.shared.showing import marked


class ClassificationTask(LabelledTask):
    """Trains one class by cross-entropy, several labels by binary cross-entropy, or a number by squared error."""

    processor_class = ClassificationProcessor
    processor: ClassificationProcessor

    def open(self) -> None:
        """Opens the files, and refuses the settings that turn out to have no use."""
        super().open()
        data, head = self._settings, self.processor.head
        unused = ["threshold"] * (not head.multi_label) + ["class_weights", "label_smoothing"] * (
            not head.labels
        )
        if field := next((field for field in unused if getattr(data, field)), None):
            labels = "one label for each row" if head.labels else "numbers"
            raise TrainError(f"`data.{field}` has no use, since the training files have {labels}; remove it.")
        if data.validation_share not in (0, "auto") and not self.held_out_examples:
            raise TrainError(
                f"`data.validation_share` ({data.validation_share}) holds out no row, since the training files have "
                "too few different texts. Raise it, or give `data.validation.files`."
            )
        self._threshold = Threshold(data.threshold or head.threshold)

    def choose_head(self, existing: HeadConfig | None) -> tuple[str, Sequence[str]]:
        """Returns the head that the settings ask for; or the model's own, if that fits; or one for the labels."""
        data, files = self._settings, ", ".join(self._settings.train.files)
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

        if data.label_separator or not self._has_lists:
            refuse_joined_labels(self.labels, counts)
        if self._has_lists:
            classes = sorted_classes(self.labels, list(counts), files)
        elif data.regression is None and is_regression(self.labels, counts):
            return "regression", ()
        else:
            classes = find_classes(self.labels, counts, files)
        if existing and existing.kind == "classification" and set(classes) <= set(existing.labels):
            return "classification", existing.labels
        return "classification", classes

    def head_for(self, model: ModelConfig) -> HeadConfig:
        """Returns the head to train. It is multi-label if the files have lists, or if the model's own is and stays."""
        head, existing = super().head_for(model), getattr(model, "head", None)
        is_kept = bool(existing and existing.multi_label and existing.labels == head.labels)
        multi_label = head.kind == "classification" and (self._has_lists or is_kept)
        threshold = _stored_threshold(self.resumed) or (head.threshold if is_kept else None)
        fields = head.model_dump(exclude={"threshold"}) | {"multi_label": multi_label}
        return HeadConfig(**fields, **({"threshold": threshold} if multi_label and threshold else {}))

    def processor_for(self, head: HeadConfig) -> type[Processor]:
        """Returns the processor for several labels, or that for one class or number."""
        return MultiLabelProcessor if head.multi_label else ClassificationProcessor

    def choose_held_out(self) -> held_out.HeldOut:
        """Returns the share of `data.validation_share`. With auto, a resumed run keeps the one that it began with."""
        share, data = self._settings.validation_share, self._settings
        if share == "auto" and self.resumed:
            share = float(self.resumed.identity.get(held_out.IDENTITY_KEY) or 0)
        elif share == "auto":
            is_needed = data.validation is None and 0 not in self.config.validation.limits("validation")
            share = held_out.automatic_share(sum(one.rows for one in self.summaries)) if is_needed else 0.0
        firsts = (key for summary in self.summaries for key in summary.first_keys.values() if key < share)
        return held_out.HeldOut(share, frozenset(firsts if self.processor.head.labels else ()))

    def evaluation_of(self, scored: ScoredSet, examples: list[Example]) -> HeadEvaluation:
        """Returns the set's evaluation. For several labels, the first validation set chooses the threshold."""
        if not self.processor.head.multi_label:
            return super().evaluation_of(scored, examples)
        chooses = (scored.part, scored.number, self._settings.threshold) == ("validation", 0, None)
        return MultiLabelEvaluation(
            self.processor, scored, examples, self.stored_format(), self._threshold, chooses=chooses
        )

    def stored_model(self, model: ModelConfig, checkpoint: Checkpoint | None) -> ModelConfig:
        """Returns a multi-label model with its threshold: the checkpoint's, or else the last that was chosen."""
        head = self.processor.head
        if not head.multi_label:
            return model
        threshold = self._settings.threshold or _stored_threshold(checkpoint) or self._threshold.value
        return model.model_copy(update={"head": head.model_copy(update={"threshold": threshold})})

    def describe_labels(self) -> Iterator[str]:
        """Yields the count of each class, or the range and the mean of the numbers."""
        head = self.processor.head
        if not head.labels:
            values = [self.processor.true_label(seen.first) for seen in self.labels]
            mean = np.average(values, weights=[seen.times for seen in self.labels])
            yield f"Regression: labels from {min(values):g} to {max(values):g}, with a mean of {mean:.3g}"
            return
        yield f"{len(head.labels):,} labels: {list_counts(self.label_counts())}"
        if head.multi_label:
            mean = sum(seen.times for seen in self.labels) / sum(summary.rows for summary in self.summaries)
            is_chosen = self._settings.threshold is None and (
                self._settings.validation or self.held_out_examples
            )
            threshold = "is chosen on the validation data" if is_chosen else f"is {self._threshold.value:g}"
            yield f"The task is multi-label: a row has {mean:.2f} labels on average, and the threshold {threshold}."

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        """Yields the row's text, followed by its labels."""
        ids, head = sample["tokens"][: sample["lengths"]], self.processor.head
        if head.multi_label:
            label = ", ".join(head.labels[number] for number in np.flatnonzero(sample["labels"]))
        else:
            label = head.labels[sample["labels"]] if head.labels else f"{sample['labels']:g}"
        yield f"{marked(self.processor.tokenizer, ids, [False] * len(ids))} → ⟦{label}⟧"

    @property
    def _settings(self) -> ClassificationData:
        assert isinstance(self.config.data, ClassificationData)
        return self.config.data

    @property
    def _has_lists(self) -> bool:
        return any(summary.has_lists for summary in self.summaries)


def _stored_threshold(checkpoint: Checkpoint | None) -> float | None:
    """Returns the threshold of the model in a checkpoint, if it has one."""
    model = (checkpoint.config["model"] if checkpoint else None) or {}
    return (model.get("head") or {}).get("threshold")
