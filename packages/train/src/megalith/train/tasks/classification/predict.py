"""Predicts a class, a set of labels or a number for each text, or pair of texts."""

from collections.abc import Mapping
from typing import Any

from megalith.train.interfaces.offer import Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.classification.multi_label import MultiLabelProcessor
from megalith.train.tasks.classification.processor import ClassificationProcessor
from megalith.train.tasks.labelled.predict import HeadPrediction


class ClassificationPrediction(HeadPrediction):
    """Gives each input its class with the probabilities, or its number."""

    processor_class = ClassificationProcessor

    @classmethod
    def offer(cls, model: OpenedModel, options: Mapping[str, Any]) -> Offer | None:
        """Adds the options for probabilities, if the head has classes."""
        offer = super().offer(model, options)
        if offer and model.head and model.head.labels:
            return offer._replace(options=(*offer.options, "probabilities", "top_k"))
        return offer

    def as_text(self, row: Prediction) -> str:
        """Returns the prediction, followed after a tab by any probabilities that were asked for."""
        text = ", ".join(row["pred"]) if isinstance(row["pred"], list) else str(row["pred"])
        named = ", ".join(f"{name} {value:.4f}" for name, value in row.get("class_probabilities", {}).items())
        return f"{text}\t{named}" if named else text


class MultiLabelPrediction(ClassificationPrediction):
    """Gives each input the labels whose probabilities are above the threshold."""

    processor_class = MultiLabelProcessor
    own_options = ("threshold",)
