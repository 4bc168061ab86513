"""Tagging the words of a sentence, as for named entities or parts of speech."""

from megalith.train.config.registry import TaskContents
from megalith.train.tasks.labelled.options import PER_CLASS

CONTENTS = TaskContents(
    settings="settings:TaggingData",
    task="task:TaggingTask",
    test_jobs=["test:TaggingTest"],
    predict_jobs=["predict:TaggingPrediction"],
    test_options=[PER_CLASS],
)
