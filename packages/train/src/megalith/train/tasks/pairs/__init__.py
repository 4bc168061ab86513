"""Fine-tuning T5 on pairs of a source and a target text."""

from megalith.train.config.registry import TaskContents

CONTENTS = TaskContents(
    settings="settings:PairData",
    task="task:PairTask",
    test_jobs=["test:PairTest"],
    predict_jobs=["predict:PairPrediction"],
)
