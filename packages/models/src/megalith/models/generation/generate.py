"""Generates text with a GPT or a T5: greedily, by sampling, or by beam search."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..batches import check_length, check_token_ids
from ..config import ModelConfig, T5Config
from ..errors import ModelError
from ..families.gpt import Gpt
from ..families.t5 import T5
from .decoders import Tokens
from .scheduler import Scheduler
from .search import Completion, Sampler, Search


def generate(model: nn.Module, prompts: Sequence[Tokens], **options: Any) -> list[list[int]]:
    """Returns the new tokens for each prompt, without EOS. The options are those of `complete`."""
    return [completion.tokens for completion in complete(model, prompts, **options)]


def complete(
    model: nn.Module,
    prompts: Sequence[Tokens],
    *,
    eos_id: int | Collection[int] | None,
    max_new_tokens: int,
    beams: int = 1,
    temperature: float = 0.0,
    top_k: int = 0,
    top_p: float = 1.0,
    generator: torch.Generator | None = None,
    stop: Callable[[int, list[int]], bool] | None = None,
    batch_size: int | None = None,
    progress: Callable[[int], object] | None = None,
    cuda_graphs: bool = True,
) -> list[Completion]:
    """Returns what a GPT or a T5 writes after each prompt, with the tokens' log-probabilities.

    A sequence ends at `eos_id`, which is one token or several; when `stop(prompt's number, new tokens)` is true; or
    when it fills the model's positions. Temperature 0 is greedy. Each prompt takes a fixed number of draws from the
    generator in turn, so samples do not depend on how prompts are batched. `batch_size` prompts run at a time; by
    default, as many as suit the device and the cache's limit. `progress` is called with 1 as each is done.

    All ranks that share a model must make the same call, with `cuda_graphs` off.
    """
    model = language_model(model)
    _check_options(max_new_tokens, beams, temperature, top_k, top_p, batch_size)
    check_sequences(model.config, prompts)
    ends = set(eos_id) if isinstance(eos_id, Collection) else set() if eos_id is None else {eos_id}
    searches = [
        Search(number, beams, _token_budget(model.config, len(prompt), max_new_tokens), ends, stop)
        for number, prompt in enumerate(prompts)
    ]
    if temperature:
        # With room for any budget, so that a prompt's draws do not depend on the other prompts' lengths.
        shape = len(prompts), min(max_new_tokens, model.config.position_limit or max_new_tokens)
        draws = torch.rand(shape, generator=generator, device=generator.device if generator else None).cpu()

    def propose(logits: Tensor, owners: list[Search]) -> Tensor:
        """Returns each row's candidates for its next token: one if sampled or greedy, several for beam search."""
        if temperature:
            own = draws[[search.number for search in owners], [search.written for search in owners]]
            return Sampler(temperature, top_k, top_p).pick(logits, own[:, None].to(logits.device))
        if beams == 1:
            return logits.max(-1, keepdim=True).indices
        # More than the width, since some of a beam's best tokens may end it.
        return logits.topk(min(beams + len(ends), logits.shape[1])).indices

    with inference(model):
        scheduler = Scheduler(model, prompts, propose, beams, batch_size, cuda_graphs)
        for _ in scheduler.run(searches):
            if progress:
                progress(1)
    return [search.best for search in searches]


def _token_budget(config: ModelConfig, prompt_length: int, max_new_tokens: int) -> int:
    """Returns how many tokens `generate` can add to a prompt, within the model's positions."""
    limit = config.position_limit
    if limit is None:
        return max_new_tokens
    # The last new token is never read, so it needs no position.
    return min(max_new_tokens, limit if isinstance(config, T5Config) else limit - prompt_length + 1)


def language_model(model: nn.Module) -> Gpt | T5:
    """Returns the model. Raises unless it predicts the next token."""
    if not isinstance(model, Gpt | T5):
        raise ModelError(f"only GPT and T5 generate text, and this model is a {type(model).__name__}")
    if head := getattr(model.config, "head", None):
        raise ModelError(f"this model has a {head.kind} head, and generates no text")
    return model


def check_sequences(config: ModelConfig, sequences: Sequence[Tokens]) -> None:
    """Raises if a sequence is empty, is too long for the model, or has an id outside its vocabulary."""
    if any(len(sequence) == 0 for sequence in sequences):
        raise ModelError("a prompt has no tokens; give it at least one, such as the tokenizer's BOS")
    if len(sequences):
        check_length(config, max(map(len, sequences)))
        check_token_ids(config, torch.tensor([min(map(min, sequences)), max(map(max, sequences))]))


@contextmanager
def inference(model: nn.Module) -> Iterator[None]:
    """Turns dropout and gradients off for a while. Not by inference mode, in which FSDP2 cannot gather weights."""
    was_training = model.training
    model.eval()
    # Not cuDNN, which would build a new plan for every length.
    kernels = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    try:
        with torch.no_grad(), sdpa_kernel(kernels):
            yield
    finally:
        model.train(was_training)


def _check_options(
    max_new_tokens: int, beams: int, temperature: float, top_k: int, top_p: float, batch_size: int | None
) -> None:
    """Raises if a decoding option is out of range, or conflicts with another."""
    rules = {
        f"max_new_tokens is {max_new_tokens}; it must be at least 1": max_new_tokens >= 1,
        f"beams is {beams}; it must be at least 1": beams >= 1,
        f"temperature is {temperature}; it must be 0 (greedy) or more": temperature >= 0,
        f"top_k is {top_k}; it must be 0 (no limit) or more": top_k >= 0,
        f"top_p is {top_p}; it must be above 0 and at most 1": 0 < top_p <= 1,
        f"batch_size is {batch_size}; it must be at least 1": batch_size is None or batch_size >= 1,
        "beam search does not sample; use one beam, or temperature 0": beams == 1 or temperature == 0,
        "top_k and top_p apply to sampling only; set a temperature": temperature > 0
        or (top_k, top_p) == (0, 1),
    }
    for message, holds in rules.items():
        if not holds:
            raise ModelError(message)
