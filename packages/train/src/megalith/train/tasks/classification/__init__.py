"""Classification and regression of texts, or of pairs of texts."""

from megalith.train.config.registry import TaskContents

CONTENTS = TaskContents(
    settings="settings:ClassificationData",
    task="task:ClassificationTask",
    test_jobs=["test:ClassificationTest"],
    predict_jobs=["predict:ClassificationPrediction"],
)
