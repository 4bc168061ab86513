"""Tokenizes texts for a classification or regression head, and turns its logits into predictions."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from megalith.eval import NO_LABELS, is_no_label
from megalith.indexed_data import read_lines, table_format
from megalith.train.config.scoring import MetricConfig
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.classification.data import open_classified_table
from megalith.train.tasks.classification.metrics import classification_metrics
from megalith.train.tasks.labelled.examples import Example, ExampleFile
from megalith.train.tasks.labelled.processor import HeadMetrics, Processor
from megalith.train.tasks.labelled.token_rows import LabelLayout, TokenRows
from megalith.train.tasks.shared.cells import number_in
from megalith.train.tasks.shared.cutting import cut_longest_first, without_middle
from megalith.train.tasks.shared.streaming import chunks

# With more classes, a prediction lists all probabilities only if it is asked to.
_MAX_LISTED_CLASSES = 20


class Ranking(NamedTuple):
    """The likeliest classes of one row, likeliest first."""

    classes: np.ndarray
    probabilities: np.ndarray

    @classmethod
    def of(cls, probabilities: np.ndarray, count: int) -> Self:
        """Returns the `count` likeliest classes of one row's probabilities. Of equal ones, the first class leads."""
        if count == 1:
            classes = probabilities.argmax(0, keepdims=True)
        else:
            classes = np.argsort(-probabilities, kind="stable")[:count].astype(np.int32)
        return cls(classes, probabilities[classes])


class ClassificationProcessor(Processor):
    """Gives each text, or pair of texts, one row and one class or number. A long example is cut."""

    head_kinds = ("classification", "regression")
    roles = ("text", "text_pair", "label")

    @property
    def label_layout(self) -> LabelLayout:
        """Returns one label for each row: a class's number, or a float."""
        return LabelLayout(is_float=self.head.kind == "regression")

    def open_file(self, file: str, targets: str | None, labelled: bool) -> ExampleFile:
        """Opens a table or, if no labels are needed and nothing suggests a table, a file of lines."""
        if labelled or table_format(file) or self.form.columns or self.form.header is not None:
            return open_classified_table(file, self.form, labelled)
        return ExampleFile(self.examples_of(read_lines(file)), description="lines")

    def labels_of(self, example: Example) -> Iterable[str]:
        """Returns the example's one label, or those of its list."""
        return example.label if isinstance(example.label, tuple) else [example.label]

    def unlabelled_marks(self, counts: Mapping[str, int], class_names: Mapping[str, str]) -> set[str]:
        """Returns the labels such as -1 that are no class of the head or of the file, and mark a row as unlabelled."""
        classes = self.head.labels
        if not classes:
            return set()
        candidates = {mark for mark in NO_LABELS if mark in counts and mark not in (*classes, *class_names)}
        return {mark for mark in candidates if class_names or is_no_label(mark, counts, len(classes))}

    def encode(self, examples: Sequence[Example]) -> TokenRows:
        """Returns one row for each example. Raises for a label that the head lacks."""
        text_count = self._text_count(examples)
        rows = TokenRows(self.template(text_count), self.label_layout)
        room = self.max_length - rows.template.size
        targets = map(self.targets_of, examples)
        for chunk in chunks(examples, lambda example: example.texts):
            columns = [
                self.tokenizer.encode_batch(without_middle(example.texts[number], room) for example in chunk)
                for number in range(text_count)
            ]
            for texts in zip(*columns, strict=True):
                is_long = sum(map(len, texts)) > room
                rows.add_row(
                    cut_longest_first(texts, room, self.form.cut) if is_long else texts, next(targets)
                )
                rows.end_example(is_long)
        return rows

    def targets_of(self, example: Example) -> list[Any]:
        """Returns what the head should give the example: its class's number, or its value. It is 0 with no label."""
        if example.label is None:
            return [0]
        if isinstance(example.label, tuple):
            fix = (
                "use lists in the training files too"
                if self.form.is_training
                else "train a multi-label model"
            )
            raise example.error(
                f"there are {len(example.label)} labels, but the model gives each row one. Give it one, or {fix}."
            )
        return [self.class_number(example, example.label) if self.head.labels else _value(example)]

    def class_number(self, example: Example, label: str) -> int:
        """Returns the number of one of the example's labels, and raises if the head lacks it."""
        number = self.label_index.find(label, example.class_names)
        if number is None:
            raise self.label_index.unknown_label_error(
                example, label, noun="label", is_training=self.form.is_training
            )
        return number

    def for_metric(self, metric: MetricConfig | None) -> Self:
        """Returns a processor that lists every class's probability, if the metric is average precision."""
        is_needed = metric is not None and metric.name == "average_precision"
        return replace(self, form=replace(self.form, lists_probabilities=is_needed))

    def reduce(self, logits: np.ndarray) -> Any:
        """Returns a `Ranking` for each row, of as few classes as its prediction needs; or a regression's numbers."""
        if not self.head.labels:
            return logits
        return [Ranking.of(row, max(1, self.reported_classes)) for row in _softmax(logits)]

    @property
    def reported_classes(self) -> int:
        """Returns of how many classes a prediction gives the probabilities, apart from those that it predicts."""
        return len(self.head.labels) if self._lists_all or self.form.probabilities else self.form.top_k or 0

    def predictions(
        self, examples: Sequence[Example], rows: TokenRows, outputs: Sequence[Any]
    ) -> list[Prediction]:
        """Returns each example's prediction with its probabilities, and any true label in the head's spelling."""
        predictions = []
        for example, output in zip(examples, outputs, strict=True):
            row: Prediction = dict(zip(("input", "input_pair"), example.texts, strict=False))
            if self.head.labels:
                row |= self.decide(output) | self._probabilities(output)
            else:
                row["pred"] = float(output[0]) if math.isfinite(output[0]) else None
            if example.label is not None:
                row["label"] = self.true_label(example)
            predictions.append(row)
        return predictions

    def decide(self, ranking: Ranking) -> Prediction:
        """Returns the likeliest class as `pred`, and its probability as `score`."""
        return {"pred": self.head.labels[ranking.classes[0]], "score": float(ranking.probabilities[0])}

    def true_label(self, example: Example) -> Any:
        """Returns the example's class as the head spells it, or its number."""
        (target,) = self.targets_of(example)
        return self.head.labels[target] if self.head.labels else target

    @property
    def _lists_all(self) -> bool:
        return len(self.head.labels) <= _MAX_LISTED_CLASSES or self.form.lists_probabilities

    def _probabilities(self, ranking: Ranking) -> Prediction:
        """Returns all `probabilities` in the labels' order, and `class_probabilities` by name, as each is wanted."""
        (classes, probabilities), found = ranking, Prediction()
        if self._lists_all:
            found["probabilities"] = probabilities[np.argsort(classes)].tolist()
        if self.form.probabilities or self.form.top_k:
            names = (self.head.labels[number] for number in classes[: self.form.top_k])
            found["class_probabilities"] = dict(zip(names, probabilities.tolist(), strict=False))
        return found

    def metrics(self, examples: Sequence[Example], metric: MetricConfig | None) -> HeadMetrics:
        """Returns accuracy and F1 for classes, or the correlations for numbers."""
        return classification_metrics(self.head, metric)

    def _text_count(self, examples: Sequence[Example]) -> int:
        """Returns whether the model reads one text or two. Raises for an example that has another number."""
        if self.form.columns.get("text_pair"):
            count = 2
        elif self.form.trained:
            count = 2 if "text_pair" in self.form.trained.columns else 1
        else:
            count = len(examples[0].texts)
        for example in examples:
            if len(example.texts) != count or count > 2:
                raise example.error(
                    f"the model reads {'one text' if count == 1 else 'a pair of texts'}; give that."
                )
        return count


def _value(example: Example) -> float:
    """Returns an example's label as a number, and raises if it is none."""
    value = number_in(example.label)
    if value is None:
        raise example.error(f"the label {example.label[:60]!r} is no number. Correct it.")
    return value


def _softmax(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return np.nan_to_num(weights / weights.sum(-1, keepdims=True), copy=False)
