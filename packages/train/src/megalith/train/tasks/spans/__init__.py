"""Extractive question answering: finding the span of a context that answers a question."""

from megalith.train.config.registry import CommandOption, TaskContents

_THRESHOLD = CommandOption(
    "no_answer_threshold", "Spans: give no answer if that outscores the best span by more than this.", float
)

CONTENTS = TaskContents(
    settings="settings:SpanData",
    task="task:SpanTask",
    test_jobs=["test:SpanTest"],
    predict_jobs=["predict:SpanPrediction"],
    test_options=[_THRESHOLD],
    predict_options=[_THRESHOLD],
)
