"""One token at a time: each decoder holds a batch of growing sequences and the logits of their next token."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..batches import check_length, check_token_ids
from ..errors import ModelError
from ..families.gpt import Gpt
from ..families.t5 import T5
from ..layers.attention import Cache, Context
from ..packing import Packing


class Decoder(Protocol):
    logits: Tensor
    """[rows, vocabulary]"""

    def advance(self, tokens: Tensor, rows: Tensor | None) -> None:
        """Keeps those rows (all, if None; some may repeat), and appends one token to each."""


def start_decoder(model: Gpt | T5, prompts: Sequence[Sequence[int]]) -> Decoder:
    rows = [torch.as_tensor(prompt, dtype=torch.int64) for prompt in prompts]
    tokens = pad_sequence(rows, batch_first=True)
    check_length(model.config, tokens.shape[1])
    check_token_ids(model.config, tokens)
    device = model.embedding.weight.device
    tokens, lengths = tokens.to(device), torch.tensor([len(row) for row in rows], device=device)
    if isinstance(model, T5):
        return _T5Decoder(model, tokens, lengths)
    is_causal = model.config.moe is None or model.config.moe.is_causal
    return (_GptDecoder if is_causal else _UncachedGptDecoder)(model, tokens, lengths)


def _keep_rows(cache: Cache, rows: Tensor) -> None:
    for module, (key, value) in cache.items():
        cache[module] = key.index_select(0, rows), value.index_select(0, rows)


def _read_prompts(model: Gpt, tokens: Tensor, lengths: Tensor, cache: Cache | None) -> Tensor:
    """The logits that follow each right-padded row."""
    packing = Packing.of(tokens, lengths)
    hidden, _ = model.decoder(
        model.embedding(packing.pack(tokens)), Context(packing, causal=True, cache=cache)
    )
    return model.token_head(hidden[lengths.cumsum(0) - 1], model.embedding.weight)


class _GptDecoder:
    """The prompts' padding stays in the cache as hidden gaps, and each row counts its own positions."""

    def __init__(self, model: Gpt, tokens: Tensor, lengths: Tensor) -> None:
        self.model = model
        self.cache: Cache = {}
        self.visible = Packing.of(tokens, lengths).real
        self.logits = _read_prompts(model, tokens, lengths, self.cache)

    def advance(self, tokens: Tensor, rows: Tensor | None) -> None:
        if rows is not None:
            _keep_rows(self.cache, rows)
            self.visible = self.visible[rows]
        packing, positions = Packing.of(tokens[:, None]), self.visible.sum(1)
        self.visible = torch.cat([self.visible, packing.real], dim=1)
        places, window = self.visible.cumsum(1), self.model.config.window
        seen = self.visible & (places[:, -1:] - places < window) if window else self.visible
        context = Context(packing, seen[:, None, None], cache=self.cache, key_positions=places)
        hidden, _ = self.model.decoder(self.model.embedding(tokens), context, positions=positions)
        self.logits = self.model.token_head(hidden, self.model.embedding.weight)


class _UncachedGptDecoder:
    """Where tokens compete for experts, a new token can reroute earlier ones, so all is computed again."""

    def __init__(self, model: Gpt, tokens: Tensor, lengths: Tensor) -> None:
        self.model, self.tokens, self.lengths = model, tokens, lengths
        self.logits = _read_prompts(model, tokens, lengths, None)

    def advance(self, tokens: Tensor, rows: Tensor | None) -> None:
        if rows is not None:
            self.tokens, self.lengths = self.tokens[rows], self.lengths[rows]
        wider = torch.cat([self.tokens, tokens[:, None]], dim=1)
        self.tokens = wider.scatter(1, self.lengths[:, None], tokens[:, None])
        self.lengths = self.lengths + 1
        self.logits = _read_prompts(self.model, self.tokens, self.lengths, None)


class _T5Decoder:
    def __init__(self, model: T5, tokens: Tensor, lengths: Tensor) -> None:
        if model.config.decoder_start_id is None:
            raise ModelError("decoder_start_id is not set; give the model's config the token to start from")
        self.model = model
        self.cache: Cache = {}
        self.past = 0
        starts = torch.full_like(lengths, model.config.decoder_start_id)
        source = Packing.of(tokens, lengths)
        context = model.encode(source.pack(tokens), source, Packing.of(starts[:, None]))
        self.memory_mask = context.memory_mask
        self._step(starts, context._replace(cache=self.cache))

    def advance(self, tokens: Tensor, rows: Tensor | None) -> None:
        if rows is not None:
            _keep_rows(self.cache, rows)
            self.memory_mask = None if self.memory_mask is None else self.memory_mask[rows]
        self._step(
            tokens, Context(Packing.of(tokens[:, None]), memory_mask=self.memory_mask, cache=self.cache)
        )

    def _step(self, tokens: Tensor, context: Context) -> None:
        hidden = self.model.decode(tokens, context, self.past)
        self.logits = self.model.token_head(hidden, self.model.embedding.weight)
        self.past += 1
