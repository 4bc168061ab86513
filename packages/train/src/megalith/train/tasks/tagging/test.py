"""Tests a tagger on tagged sentences."""

from collections.abc import Sequence

from megalith.models import HeadConfig
from megalith.train.tasks.labelled.test import HeadTest
from megalith.train.tasks.tagging.processor import TaggingProcessor


class TaggingTest(HeadTest):
    """Gives the F1 of entities, or of words if the tags mark no entities."""

    processor_class = TaggingProcessor

    @classmethod
    def own_options(cls, head: HeadConfig) -> Sequence[str]:
        """Returns --references, which names files that have the tags line for line, and --per-class."""
        return "references", "per_class"
