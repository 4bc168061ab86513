"""What training, `test` and `predict` need to know of one kind of head."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from megalith.models import HeadConfig, ModelConfig
from megalith.tokenize import Tokenizer
from megalith.train.config.scoring import MetricConfig
from megalith.train.errors import TrainError
from megalith.train.tasks.labelled.examples import Example, Examples, LabelNumbers, Reading
from megalith.train.tasks.labelled.rows import Frame, TokenRows
from megalith.train.tasks.labelled.settings import LabelledData

logger = logging.getLogger("megalith.train")

Prediction = dict[str, Any]
"""A line of a predictions file: `input`, `pred`, and `label` if the example has one."""


class Judge(NamedTuple):
    """Scores predictions."""

    keys: Sequence[str]
    """The scores that a run logs. Higher is better for all."""
    score: Callable[[Sequence[Prediction]], dict[str, float]]
    """From the predictions to those, and perhaps more."""
    eval_options: str
    """With which `megalith eval` gives the same."""


@dataclass(frozen=True)
class Labelling(ABC):
    """Reads examples, makes rows of them, and turns a head's logits into predictions."""

    reading: Reading
    tokenizer: Tokenizer
    model: ModelConfig
    """Its head is needed from `encode` on."""

    roles: ClassVar[Sequence[str]]
    """Of the columns, with that of the labels last."""
    long_fate: ClassVar[str]
    """What becomes of an example that does not fit a row."""
    loses_text: ClassVar[bool] = False
    needs_table: ClassVar[bool] = False
    """Whether a line of text is too little for an input."""
    usual_length: ClassVar[int] = LabelledData.usual_length

    @abstractmethod
    def _read(self, file: str, targets: str | None, labelled: bool) -> Examples: ...

    @abstractmethod
    def encode(self, examples: Sequence[Example]) -> TokenRows:
        """Raises for a label that the head cannot learn."""

    @abstractmethod
    def predictions(
        self, examples: Sequence[Example], rows: TokenRows, outputs: Sequence[np.ndarray]
    ) -> list[Prediction]:
        """`outputs` has what `reduce` kept for each of the examples' rows."""

    @abstractmethod
    def labels_of(self, example: Example) -> Iterable[str]:
        """Returns the labels that the example counts towards."""

    @abstractmethod
    def judge(self, examples: Sequence[Example], metric: MetricConfig | None) -> Judge:
        """The head's own scores, and those of `metric`."""

    def reduce(self, logits: np.ndarray) -> np.ndarray:
        """Returns what `predictions` needs of one batch's logits. That is kept for a whole file."""
        return logits

    def no_labels(self, counts: Mapping[str, int], class_names: Mapping[str, str]) -> set[str]:
        """Returns those of a file's labels that say that a row has none. `counts` says how often each occurs."""
        return set()

    def read(self, file: str, targets: str | None = None, *, labelled: bool = True) -> list[Example]:
        """Returns all examples of a file. `targets` is a file that has the labels, line for line."""
        every = list(self.open(file, targets, labelled=labelled).rows)
        counts = Counter(label for one in every for label in self.labels_of(one)) if labelled else {}
        marks = self.no_labels(counts, every[0].class_names) if counts else set()
        examples = [one for one in every if one.label not in marks] if marks else every
        if labelled and not examples:
            raise no_examples(file, len(every))
        if len(examples) < len(every):
            logger.warning(describe_unlabelled(file, len(every) - len(examples), len(every)))
        return examples

    def open(self, file: str, targets: str | None = None, *, labelled: bool = True) -> Examples:
        """Finds a file's columns. Its rows are read as they are asked for."""
        if unknown := sorted(self.reading.columns.keys() - set(self.roles)):
            raise TrainError(
                f"this model reads no column {unknown[0]}; --column takes {', '.join(self.roles)}."
            )
        is_pipe = file == "-" or Path(file).is_fifo()
        if is_pipe and (
            labelled or self.reading.columns or self.reading.header is not None or self.needs_table
        ):
            raise TrainError(f"{file} is a pipe, and a table is read twice. Save it as a file.")
        return self._read(file, targets, labelled)

    def examples_of(self, inputs: Sequence[str | Sequence[str]]) -> list[Example]:
        """Those of texts, or of tuples of them, that are given in Python."""
        return [
            Example(f"input {number}", (texts,) if isinstance(texts, str) else tuple(texts))
            for number, texts in enumerate(inputs, 1)
        ]

    @property
    def head(self) -> HeadConfig:
        head = getattr(self.model, "head", None)
        assert head is not None
        return head

    @cached_property
    def label_numbers(self) -> LabelNumbers:
        return LabelNumbers(self.head.labels)

    @property
    def max_length(self) -> int:
        limit, wanted = self.model.position_limit, self.reading.max_length
        if wanted and limit and wanted > limit:
            raise TrainError(
                f"{self.reading.option('max_length')} ({wanted}) is above the model's {limit} positions; lower it."
            )
        return wanted or min(self.usual_length, limit or self.usual_length)

    def frame(self, texts: int) -> Frame:
        frame = Frame(self.tokenizer, self.model, texts)
        if self.max_length < frame.size + texts:
            raise TrainError(
                f"{self.reading.option('max_length')} ({self.max_length}) leaves no room for text; raise it."
            )
        return frame

    def describe_long(self, file: str, long: int, total: int) -> str:
        return (
            f"{long:,} of the {total:,} examples of {file} have over {self.max_length:,} "
            f"tokens, and are {self.long_fate}"
        )

    def refuse_metric(self, metric: MetricConfig, known: Sequence[str]) -> TrainError:
        return TrainError(
            f"the metric {metric.name} cannot score a {self.head.kind} head; use {', '.join(known)}, or leave it out."
        )


def no_examples(file: str, unlabelled: int) -> TrainError:
    cause = ", since each label says that its row has none, as -1 does" * bool(unlabelled)
    return TrainError(f"{file} has no examples{cause}. Give a file that has some.")


def describe_unlabelled(file: str, count: int, total: int) -> str:
    return f"{count:,} of the {total:,} rows of {file} are left out, since a label such as -1 says that they have none."


def listed_counts(counts: Mapping[str, int], most: int = 12) -> str:
    """The commonest and the rarest."""
    entries = [f"{name} ({count:,})" for name, count in sorted(counts.items(), key=lambda pair: -pair[1])]
    return ", ".join(entries if len(entries) <= most else [*entries[: most - 4], "…", *entries[-4:]])


def probabilities(logits: np.ndarray) -> np.ndarray:
    weights = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return np.nan_to_num(weights / weights.sum(-1, keepdims=True), copy=False)
