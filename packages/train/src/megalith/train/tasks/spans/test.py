"""Tests a question-answering model on questions with known answers."""

from collections.abc import Sequence
from dataclasses import replace

from megalith.models import HeadConfig
from megalith.train.config.scoring import MetricConfig
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestRequest
from megalith.train.tasks.labelled.examples import Example
from megalith.train.tasks.labelled.input_format import InputFormat
from megalith.train.tasks.labelled.processor import Processor
from megalith.train.tasks.labelled.test import HeadTest
from megalith.train.tasks.spans.processor import SpanProcessor, allowing_no_answer


class SpanTest(HeadTest):
    """Gives SQuAD's exact match and F1."""

    processor_class = SpanProcessor

    @classmethod
    def own_options(cls, head: HeadConfig) -> Sequence[str]:
        """Returns the options for the metric, the windows, and giving no answer."""
        return "language", "stride", "no_answer_threshold"

    def input_format(self, model: OpenedModel, request: TestRequest) -> InputFormat:
        """Returns training's format, with any other stride and threshold too."""
        form = super().input_format(model, request)
        return form.with_options(
            stride=request.stride, no_answer_threshold=request.options.get("no_answer_threshold")
        )

    def adapt(self, processor: Processor, examples: Sequence[Example]) -> Processor:
        """Lets a model from elsewhere give no answer if some questions have none. It does not record whether it can."""
        if processor.form.trained or all(example.label for example in examples):
            return processor
        return replace(processor, form=allowing_no_answer(processor.form))

    def metric(self, request: TestRequest) -> MetricConfig | None:
        """Returns the metric with the language of --language."""
        return MetricConfig(name=request.metric or "squad", language=request.language)
