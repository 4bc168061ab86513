"""Tests a classification or regression model on labelled tables."""

from collections.abc import Sequence
from dataclasses import replace

from megalith.models import HeadConfig, ModelConfig
from megalith.train.config.registry import flag_of
from megalith.train.config.scoring import MetricConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestRequest
from megalith.train.tasks.classification.multi_label import MultiLabelProcessor
from megalith.train.tasks.classification.processor import ClassificationProcessor
from megalith.train.tasks.labelled.input_format import InputFormat
from megalith.train.tasks.labelled.test import HeadTest

_CLASS_OPTIONS = ("per_class", "probabilities", "top_k")


class ClassificationTest(HeadTest):
    """Gives accuracy and F1 for classes, or the correlations for numbers."""

    processor_class = ClassificationProcessor

    @classmethod
    def own_options(cls, head: HeadConfig) -> Sequence[str]:
        """Returns the options for classes. A regression has none."""
        return ("average", "positive_class", *_CLASS_OPTIONS) if head.labels else ()

    def input_format(self, model: OpenedModel, request: TestRequest) -> InputFormat:
        """Returns training's format, with the options that say how labels are read and predictions are made."""
        for name in ("probabilities", "top_k"):
            if name in request.options and not request.predictions:
                raise TrainError(f"{flag_of(name)} adds to the rows of --predictions; name that file too.")
        options = {name: value for name, value in request.options.items() if name != "per_class"}
        return super().input_format(model, request).with_options(**options)

    def metric(self, request: TestRequest) -> MetricConfig | None:
        """Returns the metric of --metric. Without that, --positive-class means binary_f1, and --average means f1."""
        if not (request.metric or request.average or request.positive_class):
            return None
        name = request.metric or ("binary_f1" if request.positive_class else "f1")
        return MetricConfig(name=name, average=request.average, positive_class=request.positive_class)


class MultiLabelTest(ClassificationTest):
    """Gives micro and macro F1 at the model's threshold."""

    processor_class = MultiLabelProcessor

    @classmethod
    def own_options(cls, head: HeadConfig) -> Sequence[str]:
        """Returns the options for classes, for reading several labels, and for the threshold."""
        return *_CLASS_OPTIONS, "label_separator", "threshold"

    def update_model(self, model: ModelConfig) -> None:
        """Takes the model's latest threshold."""
        self._processor = replace(self._processor, model=model)
