"""The option that the tasks on preferences add to `megalith test`."""

from megalith.train.config.registry import CommandOption

PLAIN_TEXT = CommandOption(
    "plain_text",
    "Preferences: whether a prompt and an answer are joined with no chat template. [default: as in training]",
    metavar="true|false",
)
