"""The options of `test` that several tasks with a head share."""

from megalith.train.config.registry import CommandOption

PER_CLASS = CommandOption(
    "per_class", "Classes, tags: add each one's precision, recall, F1 and support.", bool
)
