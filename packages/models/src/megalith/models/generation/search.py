"""Greedy, sampled and beam decoding."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..config import ModelConfig, T5Config
from ..errors import ModelError
from ..families.gpt import Gpt
from ..families.t5 import T5
from .decoders import Decoder, start_decoder


@torch.inference_mode()
def generate(
    model: nn.Module,
    prompts: Sequence[Sequence[int]],
    *,
    eos_id: int | Collection[int] | None,
    max_new_tokens: int,
    beams: int = 1,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    generator: torch.Generator | None = None,
) -> list[list[int]]:
    """The new tokens for each prompt, without EOS, from a plain GPT or T5. All prompts run as one batch.

    `eos_id` is one token that ends a sequence, or several. A sequence also ends when it fills the model's positions.
    Temperature 0 is greedy. Each prompt takes a fixed number of draws from the generator in turn, so samples do not
    depend on how prompts are batched.
    """
    if not isinstance(model, Gpt | T5):
        raise ModelError(f"only GPT and T5 generate text, and this model is a {type(model).__name__}")
    if head := getattr(model.config, "head", None):
        raise ModelError(f"this model has a {head.kind} head, and generates no text")
    _check_options(max_new_tokens, beams, temperature, top_k, top_p)
    if any(len(prompt) == 0 for prompt in prompts):
        raise ModelError("a prompt has no tokens; give it at least one, such as the tokenizer's BOS")
    if len(prompts) == 0:
        return []
    budgets = [token_budget(model.config, len(prompt), max_new_tokens) for prompt in prompts]
    ends = set(eos_id) if isinstance(eos_id, Collection) else set() if eos_id is None else {eos_id}
    sampler = None
    if temperature:
        # With room for any budget, so that a prompt's draws do not depend on the other prompts' lengths.
        shape = len(prompts), min(max_new_tokens, model.config.position_limit or max_new_tokens)
        draws = torch.rand(shape, generator=generator, device=generator.device if generator else None)
        sampler = _Sampler(temperature, top_k, top_p, draws.to(model.embedding.weight.device))
    was_training = model.training
    model.eval()
    try:
        # Not cuDNN, which would build a new plan for every length.
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
            decoder = start_decoder(model, prompts)
            if beams > 1:
                return _beam_search(decoder, budgets, ends, beams)
            return _single_path(decoder, budgets, ends, sampler)
    finally:
        model.train(was_training)


def _check_options(max_new_tokens: int, beams: int, temperature: float, top_k: int, top_p: float) -> None:
    rules = {
        f"max_new_tokens is {max_new_tokens}; it must be at least 1": max_new_tokens >= 1,
        f"beams is {beams}; it must be at least 1": beams >= 1,
        f"temperature is {temperature}; it must be 0 (greedy) or more": temperature >= 0,
        f"top_k is {top_k}; it must be 0 (no limit) or more": top_k >= 0,
        f"top_p is {top_p}; it must be above 0 and at most 1": 0 < top_p <= 1,
        "beam search does not sample; use one beam, or temperature 0": beams == 1 or temperature == 0,
        "top_k and top_p apply to sampling only; set a temperature": temperature > 0
        or (top_k, top_p) == (0, 1),
    }
    for message, holds in rules.items():
        if not holds:
            raise ModelError(message)


def token_budget(config: ModelConfig, prompt_length: int, max_new_tokens: int) -> int:
    """How many tokens `generate` can add to a prompt, within the model's positions."""
    limit = config.position_limit
    if limit is None:
        return max_new_tokens
    # The last new token is never read, so it needs no position.
    return min(max_new_tokens, limit if isinstance(config, T5Config) else limit - prompt_length + 1)


def _logits(decoder: Decoder) -> Tensor:
    logits = decoder.logits.float()
    if not logits.amax(-1).isfinite().all():
        raise ModelError("the model's logits are not finite; if it runs in fp16, use bf16 or fp32")
    return logits


class _Sampler(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    draws: Tensor
    """[prompts, steps], uniform in [0, 1)."""

    def pick(self, logits: Tensor, prompts: list[int], step: int) -> Tensor:
        logits, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        probabilities = ((logits - logits[:, :1]) / self.temperature).softmax(-1)
        if self.top_p < 1:
            probabilities *= probabilities.cumsum(-1) - probabilities < self.top_p
        totals = probabilities.cumsum(-1)
        picks = torch.searchsorted(totals, self.draws[prompts, step, None] * totals[:, -1:])
        return tokens.gather(1, picks).squeeze(1)


def _single_path(
    decoder: Decoder, budgets: list[int], ends: set[int], sampler: _Sampler | None
) -> list[list[int]]:
    outputs: list[list[int]] = [[] for _ in budgets]
    active = list(range(len(budgets)))
    for step in range(max(budgets)):
        logits = _logits(decoder)
        tokens = sampler.pick(logits, active, step) if sampler else logits.argmax(-1)
        going = []
        for row, (prompt, token) in enumerate(zip(active, tokens.tolist(), strict=True)):
            if token not in ends:
                outputs[prompt].append(token)
                if step + 1 < budgets[prompt]:
                    going.append(row)
        if not going:
            break
        rows = None if len(going) == len(active) else tokens.new_tensor(going)
        decoder.advance(tokens if rows is None else tokens[rows], rows)
        active = [active[row] for row in going]
    return outputs


class _Beam(NamedTuple):
    score: float
    tokens: list[int]
    row: int
    """The decoder's row that this beam extends."""


class _Search:
    """One prompt's beams. Finished ones are ranked by mean log-probability, as transformers ranks them."""

    def __init__(self, width: int, budget: int, ends: set[int], row: int) -> None:
        self.width, self.budget, self.ends = width, budget, ends
        self.open = [_Beam(0.0, [], row)]
        self.finished: list[tuple[float, list[int]]] = []

    def extend(self, candidates: list[_Beam]) -> None:
        self.open = []
        for rank, beam in enumerate(sorted(candidates, key=lambda beam: -beam.score)):
            ended = beam.tokens[-1] in self.ends
            if not ended and len(beam.tokens) < self.budget:
                self.open.append(beam)
            elif rank < self.width:
                self.finished.append(
                    (beam.score / len(beam.tokens), beam.tokens[:-1] if ended else beam.tokens)
                )
        self.open = self.open[: self.width]
        self.finished = sorted(self.finished, key=lambda result: -result[0])[: self.width]
        if self.open and len(self.finished) == self.width:
            best = self.open[0]
            if best.score / len(best.tokens) <= self.finished[-1][0]:
                self.open = []


def _beam_search(decoder: Decoder, budgets: list[int], ends: set[int], width: int) -> list[list[int]]:
    searches = [_Search(width, budget, ends, row) for row, budget in enumerate(budgets)]
    while True:
        log_probs = _logits(decoder).log_softmax(-1)
        # More than the width, since some of a beam's best tokens may end it.
        best = log_probs.topk(min(width + len(ends), log_probs.shape[1]))
        options = enumerate(zip(best.values.tolist(), best.indices.tolist(), strict=True))
        for search in searches:
            search.extend(
                [
                    _Beam(beam.score + score, [*beam.tokens, token], row)
                    for beam, (row, (scores, tokens)) in zip(search.open, options, strict=False)
                    for score, token in zip(scores, tokens, strict=True)
                ]
            )
        going = [(beam.tokens[-1], beam.row) for search in searches for beam in search.open]
        if not going:
            return [search.finished[0][1] for search in searches]
        decoder.advance(*best.indices.new_tensor(going).unbind(1))
