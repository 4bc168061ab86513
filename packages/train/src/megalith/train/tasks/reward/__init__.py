"""Reward models, which give a prompt and its answer one score."""

from megalith.train.config.registry import TaskContents
from megalith.train.tasks.shared.preferences.options import PLAIN_TEXT

CONTENTS = TaskContents(
    settings="settings:RewardData",
    task="task:RewardTask",
    test_jobs=["test:RewardTest"],
    predict_jobs=["predict:RewardPrediction"],
    test_options=[PLAIN_TEXT],
)
