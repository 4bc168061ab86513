"""Tagging the words of a sentence, as for named entities or parts of speech."""

from megalith.train.config.registry import TaskContents

CONTENTS = TaskContents(
    settings="settings:TaggingData",
    task="task:TaggingTask",
    test_jobs=["test:TaggingTest"],
    predict_jobs=["predict:TaggingPrediction"],
)
