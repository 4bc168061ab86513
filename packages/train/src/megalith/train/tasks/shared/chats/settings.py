"""The settings that name the columns of a table of conversations."""

from megalith.train.config.task_settings import IgnoredColumns

DEFAULT_MAX_LENGTH = 2048
"""The most tokens of a conversation, unless the settings or the model say otherwise."""


class ChatColumns(IgnoredColumns):
    """The columns of a table of conversations, or of prompts and responses."""

    messages: str | None = None
    """The column of whole conversations; null is `messages` or `conversations`."""
    prompt: str | None = None
    """The column of questions; null is `prompt`, `instruction`, `question` or `input`."""
    response: str | None = None
    """The column of answers; null is `response`, `completion`, `output` or `answer`."""
    context: str | None = None
    """The column of texts that follow the question, after a blank line; null is `input`, `context` or `passage`."""
