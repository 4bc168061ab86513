"""Chooses each prompt's tokens: greedily, by sampling, or by beam search."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..errors import ModelError
from ..ops import devices

Ending = Literal["end", "stop", "limit"]

Candidates = Sequence[tuple[int, float]]
"""The tokens that may extend one beam, each with its log-probability."""

# Most draws fall on one of this many likeliest tokens, and then the rest of the vocabulary need not be sorted.
_SHORTLIST = 256


class Completion(NamedTuple):
    """Holds what a model wrote after one prompt."""

    tokens: list[int]
    """The new tokens, without an end token."""
    log_probs: list[float]
    """The log-probability that the model gave each, before any temperature, top-k or top-p."""
    ending: Ending
    """What ended it: an end token, the caller's `stop`, or the limit on new tokens or on the model's positions."""


class Sampler(NamedTuple):
    """Draws tokens by inverting the cumulative distribution, with the likeliest token first."""

    temperature: float
    top_k: int
    top_p: float

    def pick(self, logits: Tensor, draws: Tensor) -> Tensor:
        """Returns [rows, 1] tokens, for [rows, vocabulary] logits and [rows, 1] uniform draws from [0, 1)."""
        count = min(self.top_k or logits.shape[1], logits.shape[1])
        if count < logits.shape[1] or count <= _SHORTLIST or not devices.is_free_to_read(logits):
            return self._among_likeliest(logits, draws, count)
        top, tokens = logits.topk(_SHORTLIST)
        probabilities = ((logits - top[:, :1]) / self.temperature).softmax(-1).gather(1, tokens)
        listed = probabilities.cumsum(-1)[:, -1]
        is_beyond = listed < self.top_p if self.top_p < 1 else listed <= draws[:, 0]
        picks = tokens.gather(1, self._invert(probabilities, draws, is_whole=self.top_p < 1))
        picks[is_beyond] = self._among_likeliest(logits[is_beyond], draws[is_beyond], count)
        return picks

    def _among_likeliest(self, logits: Tensor, draws: Tensor, count: int) -> Tensor:
        """Samples a token for each row from its `count` likeliest."""
        logits, tokens = logits.topk(count)
        return tokens.gather(
            1, self._invert(((logits - logits[:, :1]) / self.temperature).softmax(-1), draws)
        )

    def _invert(self, probabilities: Tensor, draws: Tensor, is_whole: bool = True) -> Tensor:
        """Returns each draw's place among falling probabilities. `is_whole` says that no other token may be drawn."""
        if self.top_p < 1:
            probabilities = probabilities * (probabilities.cumsum(-1) - probabilities < self.top_p)
        totals = probabilities.cumsum(-1)
        places = torch.searchsorted(totals, draws * totals[:, -1:] if is_whole else draws)
        return places.clamp(max=totals.shape[1] - 1)


def candidates_of(logits: Tensor, tokens: Tensor) -> list[Candidates]:
    """Returns each row's [rows, count] tokens with their log-probabilities. Raises if the logits have overflowed."""
    log_probs = logits.log_softmax(-1).gather(1, tokens).tolist()
    if any(row[0] != row[0] for row in log_probs):
        raise ModelError("the model's logits are not finite; if it runs in fp16, use bf16 or fp32")
    return [list(zip(*row, strict=True)) for row in zip(tokens.tolist(), log_probs, strict=True)]


class Beam(NamedTuple):
    """An unfinished continuation."""

    score: float
    """The sum of `log_probs`."""
    tokens: list[int]
    log_probs: list[float]
    slot: int
    """The decoder's slot that holds it, apart from its last token."""


class Search:
    """One prompt's beams. Finished ones are ranked by mean log-probability, as transformers ranks them.

    Greedy and sampled decoding are the case of one beam that is offered one token at each step.
    """

    def __init__(
        self,
        number: int,
        width: int,
        budget: int,
        ends: set[int],
        stop: Callable[[int, list[int]], bool] | None,
    ) -> None:
        self.number, self.budget = number, budget
        self._width, self._ends, self._stop = width, ends, stop
        self.restart()

    def restart(self) -> None:
        """Forgets all that has been written."""
        self.open = [Beam(0.0, [], [], -1)]
        self._finished: list[tuple[float, Completion]] = []

    @property
    def written(self) -> int:
        """Returns the length of the open beams."""
        return len(self.open[0].tokens)

    @property
    def best(self) -> Completion:
        """Returns the result, once no beam is open."""
        return self._finished[0][1]

    def extend(self, candidates: Sequence[Candidates]) -> None:
        """Takes the candidates of each open beam, and keeps the best extensions. They have their parents' slots."""
        options = [
            (beam.score + log_prob, beam, token, log_prob)
            for beam, own in zip(self.open, candidates, strict=True)
            for token, log_prob in own
        ]
        self.open = []
        for rank, (score, parent, token, log_prob) in enumerate(
            sorted(options, key=lambda option: -option[0])
        ):
            if len(self.open) == self._width:
                break
            beam = Beam(score, [*parent.tokens, token], [*parent.log_probs, log_prob], parent.slot)
            if (ending := self._ending(beam.tokens)) is None:
                self.open.append(beam)
            elif rank < self._width:
                kept = parent if ending == "end" else beam
                self._finished.append(
                    (score / len(beam.tokens), Completion(kept.tokens, kept.log_probs, ending))
                )
        self._finished = sorted(self._finished, key=lambda result: -result[0])[: self._width]
        is_full = self.open and len(self._finished) == self._width
        if is_full and self.open[0].score / self.written <= self._finished[-1][0]:
            self.open = []

    def _ending(self, tokens: list[int]) -> Ending | None:
        """Returns why the sequence ends with its last token, or None if it goes on."""
        if tokens[-1] in self._ends:
            return "end"
        if self._stop and self._stop(self.number, tokens):
            return "stop"
        return "limit" if len(tokens) >= self.budget else None
