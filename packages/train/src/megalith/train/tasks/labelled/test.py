"""The base of the `test` jobs that score a model's head."""

from collections.abc import Sequence
from typing import Any, ClassVar

from megalith.models import HeadConfig
from megalith.train.config.scoring import MetricConfig
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestJob, TestRequest, TestResult
from megalith.train.tasks.labelled.examples import Example
from megalith.train.tasks.labelled.input_format import InputFormat
from megalith.train.tasks.labelled.processor import Processor, describe_head
from megalith.train.tasks.labelled.token_rows import log_warnings


class HeadTest(TestJob):
    """Reads labelled files as the model's training did, and gives the head's scores and its loss."""

    processor_class: ClassVar[type[Processor]]

    @classmethod
    def own_options(cls, head: HeadConfig) -> Sequence[str]:
        """Returns the options that this head honours, beyond those that every head does."""
        return ()

    def input_format(self, model: OpenedModel, request: TestRequest) -> InputFormat:
        """Returns training's format, with whatever the options replace."""
        form = InputFormat.like_training(model.identity).with_columns(request.columns)
        return form.with_options(header=request.header, max_length=request.max_length)

    def adapt(self, processor: Processor, examples: Sequence[Example]) -> Processor:
        """Returns the processor with whatever the examples decide."""
        return processor

    def metric(self, request: TestRequest) -> MetricConfig | None:
        """Returns the metric that the options ask for beyond the head's own, if any."""
        return MetricConfig(name=request.metric) if request.metric else None

    @classmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Offers to score any model whose head the processor serves."""
        head = model.head
        if head is None or not cls.processor_class.serves(head):
            return None
        options = ("header", "metric", "predictions", "max_length", *cls.own_options(head))
        return Offer(Match.MODEL, describe_head(head), options, (*cls.processor_class.roles, "ignore"))

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        processor = self.processor_class(self.input_format(model, request), model.tokenizer, model.config)
        self._examples = [example for files in request.sets() for example in processor.read_labelled(*files)]
        metric, self._reports_classes = self.metric(request), request.options.get("per_class")
        self._processor = processor = self.adapt(processor, self._examples).for_metric(metric)
        self._metrics = processor.metrics(self._examples, metric)
        self.eval_options = self._metrics.eval_options
        self._rows = processor.encode(self._examples)
        processor.report_long(", ".join(request.files), self._rows.long_examples, len(self._examples))
        log_warnings(self._rows.warnings)
        self.metrics = {
            **dict.fromkeys(self._metrics.keys, "max"),
            **({"loss": "min"} if self._rows.has_loss else {}),
        }

    def run(self, runner: BatchRunner) -> TestResult:
        """Returns the head's scores, its loss where that has a meaning, and the predictions."""
        predictions, loss = self._processor.run(runner, self._examples, self._rows)
        scores: dict[str, Any] = self._metrics.score(predictions)
        if self._rows.has_loss:
            scores["loss"] = loss
        scores["total"] = len(predictions)
        if self._reports_classes and self._metrics.per_class:
            scores["per_class"] = self._metrics.per_class(predictions)
        return TestResult(scores, predictions)
