"""A toy task, laid out as a built-in one is: a BERT learns how many words a line has."""

from megalith.train.config.registry import CommandOption, TaskContents

CONTENTS = TaskContents(
    settings="settings:WordCountData",
    task="task:WordCountTask",
    test_jobs=["test:WordCountTest"],
    predict_jobs=["predict:WordCountPrediction"],
    test_options=[
        CommandOption(
            "also", "Word counts: further files.", metavar="FILE...", multiple=True, is_input_file=True
        )
    ],
    predict_options=[CommandOption("decimals", "Word counts: round to this many places.", int, minimum=0)],
)
