"""Settings for chat and instruction tuning."""

from typing import Any, Literal

from megalith.train.settings.rows import EpochData

DEFAULTS: dict[str, dict[str, Any]] = {}
"""By kind, the native fields that a run gets unless it sets them."""


class ChatData(EpochData):
    kind: Literal["chat"] = "chat"
