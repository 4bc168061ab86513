"""Tests a reward model on preferences."""

from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestRequest
from megalith.train.tasks.reward.encoder import RewardEncoder
from megalith.train.tasks.reward.objective import RewardObjective, scores_answers
from megalith.train.tasks.reward.settings import CENTER_KEY
from megalith.train.tasks.shared.preferences.scoring import COLUMNS, TEST_OPTIONS, ComparisonTest, holds_pairs


class RewardTest(ComparisonTest):
    """Gives the loss, the accuracy and the margin of any model whose head has one output."""

    @classmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Offers to score a reward model of ours on any file, and any other such model on a file of preferences."""
        if scores_answers(model.config) and (CENTER_KEY in model.identity or holds_pairs(model, request)):
            return Offer(Match.UNIQUE, "a reward model", TEST_OPTIONS, COLUMNS)
        return None

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        self.samples = self.read(model, request, RewardEncoder)
        self.objective = RewardObjective(model.config, float(model.identity.get(CENTER_KEY) or 0))
