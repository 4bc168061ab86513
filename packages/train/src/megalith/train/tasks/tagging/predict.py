"""Predicts a tag for each word of a text."""

from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.labelled.predict import HeadPrediction
from megalith.train.tasks.tagging.processor import TaggingProcessor


class TaggingPrediction(HeadPrediction):
    """Gives each input its words, their tags, and the entities that those mark."""

    processor_class = TaggingProcessor

    def as_text(self, row: Prediction) -> str:
        """Returns each word with its tag, as in "Ada/B-PER wrote/O"."""
        return " ".join(f"{word}/{tag}" for word, tag in zip(row["tokens"], row["pred"], strict=True))
