"""Predicts a class or a number for each text, or pair of texts."""

from megalith.train.tasks.classification.processor import ClassificationProcessor
from megalith.train.tasks.labelled.predict import HeadPrediction


class ClassificationPrediction(HeadPrediction):
    """Gives each input its class with the probabilities, or its number."""

    processor_class = ClassificationProcessor
