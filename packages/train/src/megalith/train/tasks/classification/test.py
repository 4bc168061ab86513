"""Tests a classification or regression model on labelled tables."""

from collections.abc import Sequence

from megalith.models import HeadConfig
from megalith.train.config.scoring import MetricConfig
from megalith.train.interfaces.test_job import TestRequest
from megalith.train.tasks.classification.processor import ClassificationProcessor
from megalith.train.tasks.labelled.test import HeadTest


class ClassificationTest(HeadTest):
    """Gives accuracy and F1 for classes, or the correlations for numbers."""

    processor_class = ClassificationProcessor

    @classmethod
    def own_options(cls, head: HeadConfig) -> Sequence[str]:
        """Returns the options of the metrics for classes. A regression has none."""
        return ("average", "positive_class") if head.labels else ()

    def metric(self, request: TestRequest) -> MetricConfig | None:
        """Returns the metric of --metric. Without that, --positive-class means binary_f1, and --average means f1."""
        if not (request.metric or request.average or request.positive_class):
            return None
        name = request.metric or ("binary_f1" if request.positive_class else "f1")
        return MetricConfig(name=name, average=request.average, positive_class=request.positive_class)
