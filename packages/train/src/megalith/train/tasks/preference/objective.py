"""The losses of DPO, IPO and SimPO, and the rows in which a pair's two answers share their prompt."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from megalith.models import FinalStates, ModelConfig, linear_log_probs
from megalith.train.errors import TrainError
from megalith.train.tasks.preference.settings import PreferenceLoss
from megalith.train.tasks.shared.preferences.encoder import ComparisonEncoder, Tokens
from megalith.train.tasks.shared.preferences.objective import ComparisonObjective, PairValues, padded
from megalith.train.tasks.shared.preferences.table import Comparison

_NO_LABEL = -1


class AnswerEncoder(ComparisonEncoder):
    """Tokenizes pairs for their answers' log-probabilities, so that each sequence ends where its answer does."""

    def encode_alike(self, rows: Sequence[Comparison]) -> Iterator[list[Tokens]]:
        """Yields the sequences without what a template writes after the answer. Raises if one has no prompt."""
        for row, sequences in zip(rows, super().encode_alike(rows), strict=True):
            if any(one.marks[:1].any() for one in sequences):
                raise TrainError(
                    f"{row.where}: no prompt comes before the answers. Add one, or remove the row."
                )
            if not all(one.marks.any() for one in sequences):
                raise TrainError(
                    f"{row.where}: no token of an answer is left to learn. Correct or remove the row."
                )
            yield [one.select(slice(np.flatnonzero(one.marks)[-1] + 1)) for one in sequences]


class _Segment(NamedTuple):
    """A span of a sequence's input tokens. Each one's label is the next token, if that belongs to an answer."""

    tokens: np.ndarray
    labels: np.ndarray
    positions: np.ndarray

    @classmethod
    def of(cls, sequence: Tokens, start: int, stop: int) -> "_Segment":
        """Returns the segment of a sequence's input tokens from `start` up to `stop`."""
        following = sequence.select(slice(start + 1, stop + 1))
        labels = np.where(following.marks, following.ids, _NO_LABEL)
        return cls(sequence.ids[start:stop], labels, np.arange(start, stop))


class PreferenceObjective(ComparisonObjective):
    """Compares the log-probabilities of a pair's answers, less those of the reference, which a batch has as `baseline`.

    A pair is one row: the tokens that both sequences start with, then the rest of the chosen one, then the rest of the
    rejected one. Attention keeps the two rests apart, so the row gives what two would.
    """

    pair_input = "reference"

    def __init__(self, model: ModelConfig, settings: PreferenceLoss) -> None:
        super().__init__(model)
        self.settings = settings
        self.losses = ["preference_loss", *["sft_loss"] * bool(settings.sft_weight)]
        moe = getattr(model, "moe", None)
        # Experts with a capacity would make the two answers compete, and a position bias counts along the row.
        self.shares_prompts = not model.has_position_bias and (moe is None or moe.is_causal)

    def lay_out(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the rows. `label_counts` [pairs, 3] has the labels of each pair's shared part and its two rests."""
        pairs = [self._segments(*pair) for pair in batch["pairs"]]
        rows = pairs if self.shares_prompts else [[segment] for pair in pairs for segment in pair[1:]]
        tokens, labels, positions = zip(
            *(map(np.concatenate, zip(*row, strict=True)) for row in rows), strict=True
        )
        laid_out = {
            "tokens": padded(tokens),
            "labels": padded(labels, _NO_LABEL),
            "lengths": np.array([len(row) for row in tokens]),
        }
        if self.shares_prompts:
            branches = [np.repeat([0, 1, 2], [len(segment.tokens) for segment in row]) for row in rows]
            laid_out |= {"positions": padded(positions), "branches": padded(branches)}
        counts = torch.tensor([[int((segment.labels >= 0).sum()) for segment in pair] for pair in pairs])
        return laid_out | {
            "pair_inputs": {"label_counts": counts, "reference": torch.from_numpy(batch["baseline"])}
        }

    def log_probs(self, states: FinalStates, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Returns `log_probs` [pairs, 2], the sums over each answer's tokens. This is the reference's readout."""
        by_token, counts = states.over_vocabulary(linear_log_probs), inputs["label_counts"]
        ends, places = counts.flatten().cumsum(0)[:, None], torch.arange(len(by_token), device=counts.device)
        # A masked sum is deterministic on a GPU, which a scatter is not.
        is_own = (places < ends) & (places >= ends - counts.view(-1, 1))
        return {"log_probs": _by_answer(by_token.where(is_own, 0).sum(1).view_as(counts))}

    def pair_values(self, states: FinalStates, inputs: Mapping[str, Tensor]) -> PairValues:
        """Returns each answer's reward, which is beta times its log-ratio, and each pair's losses."""
        settings, log_probs = self.settings, self.log_probs(states, inputs)["log_probs"]
        tokens = _by_answer(inputs["label_counts"]).clamp(min=1)
        ratios = (log_probs - inputs["reference"]) / (tokens if settings.is_per_token else 1)
        beta, lead = settings.reward_scale, ratios[:, 0] - ratios[:, 1]
        if settings.loss == "ipo":
            losses = {"preference_loss": (lead - 1 / (2 * beta)).square()}
        else:
            gamma = settings.gamma if settings.loss == "simpo" else 0
            losses = {"preference_loss": -F.logsigmoid(beta * lead - gamma)}
        if settings.sft_weight:
            chosen = log_probs[:, 0] / (tokens[:, 0] if settings.sft_per_token else 1)
            losses["sft_loss"] = -settings.sft_weight * chosen
        return PairValues(beta * ratios, losses)

    def _segments(self, chosen: Tokens, rejected: Tokens) -> list[_Segment]:
        """Returns a pair's shared part and its two rests. The last common token has two labels, so it is in both."""
        shared = 0
        if self.shares_prompts:
            most = min(len(chosen.ids), len(rejected.ids)) - 1
            first, second = chosen.select(slice(most)), rejected.select(slice(most))
            is_common = (first.ids == second.ids) & (first.marks == second.marks)
            shared = max(0, int(is_common.cumprod().sum()) - 1)
        rests = [_Segment.of(one, shared, len(one.ids) - 1) for one in (chosen, rejected)]
        return [_Segment.of(chosen, 0, shared), *rests]


def _by_answer(by_segment: Tensor) -> Tensor:
    """Returns [pairs, 2] from [pairs, 3], by adding the shared part to each rest."""
    return by_segment[:, :1] + by_segment[:, 1:]
