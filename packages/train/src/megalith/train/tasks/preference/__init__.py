"""Preference tuning of a GPT: DPO, IPO and SimPO."""

from megalith.train.config.registry import CommandOption, TaskContents
from megalith.train.tasks.shared.preferences.options import PLAIN_TEXT

CONTENTS = TaskContents(
    settings="settings:PreferenceData",
    task="task:PreferenceTask",
    test_jobs=["test:PreferenceTest"],
    test_options=[
        CommandOption(
            "reference_model",
            "Preferences: the model that rewards are measured from. [default: the one that tuning started from]",
            metavar="MODEL",
        ),
        PLAIN_TEXT,
    ],
)
