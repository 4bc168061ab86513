"""Computes the log-likelihood of given continuations, as benchmarks need it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import ModelError
from ..families.gpt import Gpt
from ..families.t5 import T5
from ..layers.heads import VocabularyCall
from ..ops.decoding import decoding_sizes
from ..ops.vocabulary_loss import linear_scores
from ..packing import Packing
from .cache import SlotCache
from .decoders import Tokens, can_cache, decoder_start, padded
from .generate import check_sequences, inference, language_model
from .prefixes import Outputs, PromptReader, Request


class Likelihood(NamedTuple):
    """Says how likely a continuation is after its context."""

    log_prob: float
    """The sum over its tokens."""
    is_greedy: bool
    """Whether each of its tokens is the likeliest one."""


def log_likelihoods(
    model: nn.Module,
    pairs: Sequence[tuple[Tokens, Tokens]],
    *,
    batch_size: int | None = None,
    progress: Callable[[int], object] | None = None,
) -> list[Likelihood]:
    """Returns the likelihood of each pair of a context and a continuation, neither of which may be empty.

    A GPT computes a start that several pairs share only once, and never reads a continuation's last token. A T5 encodes
    the context and decodes the continuation. A pass takes at most `batch_size` pairs, and `progress` is called with the
    number that it has finished. All ranks that share a model must make the same call.
    """
    model = language_model(model)
    check_sequences(model.config, [tokens[-1:] for pair in pairs for tokens in pair])
    totals, size = np.zeros((len(pairs), 2)), batch_size or len(pairs)
    with inference(model):
        passes = (
            _t5_outputs(model, pairs, size) if isinstance(model, T5) else _gpt_outputs(model, pairs, size)
        )
        for hidden, owners in passes if len(pairs) else ():
            if not owners:
                continue
            numbers = [number for number, places in owners for _ in places]
            labels = [pairs[number][1][place] for number, places in owners for place in places]
            call = VocabularyCall(_token_scores, torch.tensor(labels, device=hidden.device), (), summed=False)
            np.add.at(totals, numbers, model.token_head(hidden, model.embedding.weight, None, call).tolist())
            if progress:
                progress(sum(places.stop == len(pairs[number][1]) for number, places in owners))
    sums, misses = totals.T
    if np.isnan(sums).any():
        raise ModelError("the model's logits are not finite; if it runs in fp16, use bf16 or fp32")
    return [Likelihood(*result) for result in zip(sums.tolist(), (misses == 0).tolist(), strict=True)]


def _token_scores(*operands: Any) -> Tensor:
    """Returns [tokens, 2]: each label's log-probability, and 1 where another token is likelier."""
    log_probs, is_argmax = linear_scores(*operands)
    return torch.stack([log_probs, (~is_argmax).float()], dim=1)


def _gpt_outputs(model: Gpt, pairs: Sequence[tuple[Tokens, Tokens]], batch_size: int) -> Iterator[Outputs]:
    """Yields the states that predict the continuations, with positions that count from each one's start."""
    requests = [
        Request((*context, *continuation[:-1]), 0, len(context) - 1) for context, continuation in pairs
    ]
    check_sequences(model.config, [request.tokens for request in requests])
    lengths = [len(request.tokens) for request in requests]
    if can_cache(model):
        reader = PromptReader(model, SlotCache(1, max(lengths)))
        order = sorted(range(len(requests)), key=lambda number: tuple(requests[number].tokens))
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            for hidden, owners in reader.read([requests[number] for number in batch]):
                yield Outputs(
                    hidden, [(batch[row], _from_first_wanted(at, requests[batch[row]])) for row, at in owners]
                )
        return
    for batch in _batches(model, lengths, batch_size):
        hidden = model.hidden_states(
            *padded([requests[n].tokens for n in batch], model.embedding.weight.device)
        )
        wanted = [hidden[row, requests[n].first_wanted : lengths[n]] for row, n in enumerate(batch)]
        yield Outputs(torch.cat(wanted), [(n, range(len(pairs[n][1]))) for n in batch])


def _from_first_wanted(positions: range, request: Request) -> range:
    return range(positions.start - request.first_wanted, positions.stop - request.first_wanted)


def _t5_outputs(model: T5, pairs: Sequence[tuple[Tokens, Tokens]], batch_size: int) -> Iterator[Outputs]:
    """Yields the decoder's states, as `_gpt_outputs` does."""
    device = model.embedding.weight.device
    contexts = [context for context, _ in pairs]
    targets = [[decoder_start(model), *continuation[:-1]] for _, continuation in pairs]
    check_sequences(model.config, [*contexts, *targets])
    for batch in _batches(
        model, [len(context) + len(continuation) for context, continuation in pairs], batch_size
    ):
        given, written = (padded([side[n] for n in batch], device) for side in (contexts, targets))
        source, target = Packing.of(*given), Packing.of(*written)
        hidden = model.decode(target.pack(written[0]), model.encode(source.pack(given[0]), source, target))
        yield Outputs(hidden, [(n, range(len(targets[n]))) for n in batch])


def _batches(model: Gpt | T5, lengths: list[int], batch_size: int) -> Iterator[list[int]]:
    """Yields the numbers of sequences of similar length, as many as suit one forward pass."""
    tokens = decoding_sizes(model.embedding.weight.device).pass_tokens
    order, start = sorted(range(len(lengths)), key=lambda number: -lengths[number]), 0
    while start < len(order):
        size = max(1, min(batch_size, tokens // lengths[order[start]]))
        yield order[start : start + size]
        start += size
