"""Predicts the span of a context that answers a question."""

from megalith.train.tasks.labelled.predict import HeadPrediction
from megalith.train.tasks.spans.processor import SpanProcessor


class SpanPrediction(HeadPrediction):
    """Gives each question its answer, and the character of the context at which that starts."""

    processor_class = SpanProcessor
    own_options = ("no_answer_threshold",)
