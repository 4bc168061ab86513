"""Settings for labelled texts."""

from typing import Any, Literal

from megalith.train.settings.rows import EpochData

DEFAULTS: dict[str, dict[str, Any]] = {}
"""By kind, the native fields that a run gets unless it sets them."""


class ClassificationData(EpochData):
    kind: Literal["classification"] = "classification"


class TaggingData(EpochData):
    kind: Literal["tagging"] = "tagging"


class SpanData(EpochData):
    kind: Literal["spans"] = "spans"
