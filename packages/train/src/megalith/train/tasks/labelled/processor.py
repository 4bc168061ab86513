"""The steps between a file and a head's scores, which training, `test` and `predict` all take in the same way."""

import logging
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from megalith.models import HeadConfig, ModelConfig
from megalith.tokenize import Tokenizer
from megalith.train.config.scoring import MetricConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.labelled.examples import (
    Example,
    ExampleFile,
    describe_unlabelled,
    no_examples_error,
)
from megalith.train.tasks.labelled.input_format import InputFormat
from megalith.train.tasks.labelled.label_index import LabelIndex
from megalith.train.tasks.labelled.settings import LabelledData
from megalith.train.tasks.labelled.special_tokens import TokenTemplate
from megalith.train.tasks.labelled.token_rows import LabelLayout, TokenRows

logger = logging.getLogger("megalith.train")

ClassReport = dict[str, dict[str, float]]
"""The `precision`, `recall`, `f1` and `support` of each class."""


class HeadMetrics(NamedTuple):
    """Says how a head's predictions are scored. It must be picklable, since `test` sends it to its ranks."""

    keys: Sequence[str]
    """The scores that a run logs. Higher is better for all."""
    score: Callable[[Sequence[Prediction]], dict[str, float]]
    """Returns those scores, and perhaps more, from predictions that have their `label`."""
    eval_options: str
    """The options with which `megalith eval` gives the same."""
    per_class: Callable[[Sequence[Prediction]], ClassReport] | None = None
    """Returns the scores of each class from the same predictions, if the head has classes."""


@dataclass(frozen=True)
class Processor(ABC):
    """Reads examples, tokenizes them into rows, turns the head's logits into predictions, and scores those.

    Each task with a head has one subclass.
    """

    form: InputFormat
    tokenizer: Tokenizer
    model: ModelConfig
    """Its head is needed from `encode` on. Training reads the labels first, and chooses the head from them."""

    head_kinds: ClassVar[Sequence[str]]
    """The values of `HeadConfig.kind` that the processor serves."""
    roles: ClassVar[Sequence[str]]
    """The roles of the columns that it reads, with that of the labels last."""
    default_max_length: ClassVar[int] = LabelledData.default_max_length
    long_examples_are: ClassVar[str] = "cut"
    """What becomes of an example that does not fit one row. Only "cut" loses text, and is warned of."""
    needs_table: ClassVar[bool] = False
    """Whether a line of text is too little for an input."""

    @classmethod
    def serves(cls, head: HeadConfig | None) -> bool:
        """Returns whether this is the processor for such a head."""
        return head is not None and head.kind in cls.head_kinds and not head.multi_label

    @abstractmethod
    def open_file(self, file: str, targets: str | None, labelled: bool) -> ExampleFile:
        """Finds a file's columns, without its labels unless it is `labelled`. Callers use `open` or `read`."""

    @abstractmethod
    def labels_of(self, example: Example) -> Iterable[str]:
        """Returns the labels that the example counts towards."""

    @abstractmethod
    def encode(self, examples: Sequence[Example]) -> TokenRows:
        """Returns the examples' rows. Raises for a label that the head cannot learn."""

    @abstractmethod
    def predictions(
        self, examples: Sequence[Example], rows: TokenRows, outputs: Sequence[Any]
    ) -> list[Prediction]:
        """Returns each example's prediction, with any `label` that it has. `outputs` are each row's, from `reduce`."""

    @abstractmethod
    def metrics(self, examples: Sequence[Example], metric: MetricConfig | None) -> HeadMetrics:
        """Returns the head's own metrics, with any further one. Raises if that does not suit the head."""

    @property
    def label_layout(self) -> LabelLayout:
        """Returns the type and the shape of the rows' labels."""
        return LabelLayout()

    def for_metric(self, metric: MetricConfig | None) -> Self:
        """Returns a processor whose predictions have all that this metric reads."""
        return self

    def reduce(self, logits: np.ndarray) -> Any:
        """Returns what `predictions` needs of each of a batch's logits. Keep it small: a whole file's is held."""
        return logits

    def unlabelled_marks(self, counts: Mapping[str, int], class_names: Mapping[str, str]) -> set[str]:
        """Returns those of a file's labels that say that a row has none. `counts` says how often each occurs."""
        return set()

    def examples_of(self, inputs: Sequence[str | Sequence[str]]) -> list[Example]:
        """Returns an example without a label for each text, or tuple of texts."""
        return [
            Example(f"input {number}", (texts,) if isinstance(texts, str) else tuple(texts))
            for number, texts in enumerate(inputs, 1)
        ]

    def open(self, file: str, targets: str | None = None, *, labelled: bool = True) -> ExampleFile:
        """Returns a file whose examples are read as they are asked for. `targets` has the labels, line for line."""
        may_be_table = labelled or self.needs_table or self.form.columns or self.form.header is not None
        if may_be_table and (file == "-" or Path(file).is_fifo()):
            raise TrainError(f"{file} is a pipe, and a table is read twice. Save it as a file.")
        return self.open_file(file, targets, labelled)

    def read_labelled(self, file: str, targets: str | None = None) -> list[Example]:
        """Returns all examples of a file, apart from those whose label says that they have none."""
        examples = list(self.open(file, targets).examples)
        counts = Counter(label for example in examples for label in self.labels_of(example))
        marks = self.unlabelled_marks(counts, examples[0].class_names) if counts else set()
        kept = [example for example in examples if example.label not in marks] if marks else examples
        if not kept:
            raise no_examples_error(file, has_rows=bool(examples))
        if len(kept) < len(examples):
            logger.warning(describe_unlabelled(file, len(examples) - len(kept), len(examples)))
        return kept

    def run(
        self, runner: BatchRunner, examples: Sequence[Example], rows: TokenRows
    ) -> tuple[list[Prediction], float]:
        """Runs the model on the examples' rows, and returns their predictions and the mean loss."""

        def run_batch(indices: np.ndarray) -> tuple[Any, float, int]:
            """Returns a batch's reduced logits, its summed loss, and the number of terms in that."""
            inputs, counts = runner.prepare(rows.batch(indices))
            logits = runner.model.predict(inputs)
            loss = runner.model.head.loss(logits, inputs["labels"])
            return self.reduce(logits.cpu().numpy()), float(loss), counts["task_loss"]

        batches = runner.batches(rows.lengths)
        outputs, losses, counts = zip(*runner.map(run_batch, batches), strict=True)
        by_row = rows.split_outputs(outputs, np.concatenate(batches))
        return self.predictions(examples, rows, by_row), sum(losses) / max(1, sum(counts))

    @property
    def head(self) -> HeadConfig:
        """Returns the model's head."""
        head = getattr(self.model, "head", None)
        assert head is not None
        return head

    @cached_property
    def label_index(self) -> LabelIndex:
        """Returns the index of the head's labels."""
        return LabelIndex(self.head.labels)

    @property
    def max_length(self) -> int:
        """Returns the most tokens of a row. Raises if the user asks for more than the model reads."""
        limit, wanted = self.model.position_limit, self.form.max_length
        if wanted and limit and wanted > limit:
            raise TrainError(
                f"{self.form.option('max_length')} ({wanted}) is above the model's {limit} positions; lower it."
            )
        return wanted or min(self.default_max_length, limit or self.default_max_length)

    def template(self, text_count: int) -> TokenTemplate:
        """Returns the special tokens for a row of so many texts. Raises if they leave the texts no room."""
        template = TokenTemplate(self.tokenizer, self.model, text_count)
        if self.max_length < template.size + text_count:
            raise TrainError(
                f"{self.form.option('max_length')} ({self.max_length}) leaves no room for text; raise it."
            )
        return template

    def report_long(self, file: str, long: int, total: int) -> str:
        """Returns a sentence on how many of a file's examples did not fit one row, and warns if that loses text."""
        report = (
            f"{long:,} of the {total:,} examples of {file} have over {self.max_length:,} tokens, and are "
            f"{self.long_examples_are}"
        )
        if long and self.long_examples_are == "cut":
            if not self.form.is_training:
                logger.warning(f"{report}.")
            elif self.max_length == self.model.position_limit:
                logger.warning(f"{report}; the model reads no more.")
            else:
                logger.warning(f"{report}; raise `data.max_length` to keep them whole.")
        return report


def describe_head(head: HeadConfig) -> str:
    """Returns what messages call a model with this head."""
    return f"a {'multi-label' if head.multi_label else head.kind} model"


def unsuited_metric_error(metric: MetricConfig, head_kind: str, suited: Sequence[str]) -> TrainError:
    """Returns the error for a metric that cannot score this kind of head."""
    return TrainError(
        f"the metric {metric.name} cannot score a {head_kind} head; use {', '.join(suited)}, or leave it out."
    )
