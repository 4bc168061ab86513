"""Settings for low-rank adaptation."""

from typing import Any

from pydantic import PositiveInt

from megalith.train.settings.section import Section

DEFAULTS: dict[str, Any] = {}
"""The native fields that a run with LoRA gets unless it sets them. They win over those of its data."""


class LoraConfig(Section):
    rank: PositiveInt = 8
    """The rank of each update."""
