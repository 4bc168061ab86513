"""Classification and regression of texts, or of pairs of texts."""

from megalith.train.config.registry import CommandOption, TaskContents
from megalith.train.tasks.labelled.options import PER_CLASS

_PROBABILITIES = CommandOption("probabilities", "Classes: give every class's probability, by its name.", bool)
_THRESHOLD = CommandOption(
    "threshold", "Several labels: predict those above this probability.  [default: the model's own]", float
)

CONTENTS = TaskContents(
    settings="settings:ClassificationData",
    task="task:ClassificationTask",
    test_jobs=["test:ClassificationTest", "test:MultiLabelTest"],
    predict_jobs=["predict:ClassificationPrediction", "predict:MultiLabelPrediction"],
    test_options=[
        PER_CLASS,
        _PROBABILITIES,
        CommandOption(
            "top_k", "Classes: give the probabilities of the K likeliest, by name.", int, "K", minimum=1
        ),
        _THRESHOLD,
        CommandOption(
            "label_separator", "Several labels: what stands between them.  [default: as in training]"
        ),
    ],
    predict_options=[_PROBABILITIES, _THRESHOLD],
)
