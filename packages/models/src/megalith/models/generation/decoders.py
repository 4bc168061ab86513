"""Runs a model one token at a time over sequences that each live in a slot, and may start and end at any time."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import ModelError
from ..families.gpt import Gpt
from ..families.t5 import T5
from ..layers.attention import Context
from ..ops.decoding import StepGraphs, decoding_sizes
from ..packing import Packing
from .cache import Run, SlotCache, SlotReader, Step, plan_runs
from .prefixes import PromptReader, Request

Tokens = Sequence[int]

# Fewer would save little work, and take further graphs.
_FEWEST_GRAPH_KEYS = 256


class Decoder(Protocol):
    """Runs a model over sequences in slots. `start` and `step` return the next tokens' [slots, vocabulary] logits."""

    def start(self, slots: list[int], prompts: Sequence[Tokens]) -> Tensor:
        """Begins a new sequence in each of these slots."""

    def step(self, slots: list[int], tokens: list[int]) -> Tensor:
        """Appends one token to the sequence in each of these slots, which are in rising order."""

    def fork(self, sources: list[int], targets: list[int]) -> None:
        """Copies the sequences of some slots to others."""


def make_decoder(
    model: Gpt | T5, slots: int, longest_prompt: int, capacity: int, cuda_graphs: bool
) -> Decoder:
    """Returns a decoder whose slots each hold `capacity` tokens. A T5's prompts are not counted in that."""
    if isinstance(model, T5):
        return _T5Decoder(model, slots, capacity, cuda_graphs, longest_prompt)
    return _GptDecoder(model, slots, capacity, cuda_graphs) if can_cache(model) else _UncachedDecoder(model)


def can_cache(model: Gpt) -> bool:
    """Returns whether later tokens leave earlier ones unchanged, which fails where tokens compete for experts."""
    return model.config.moe is None or model.config.moe.is_causal


def padded(sequences: Sequence[Tokens], device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns right-padded [sequences, longest] tokens, and their lengths."""
    tokens = pad_sequence([torch.as_tensor(one, dtype=torch.int64) for one in sequences], batch_first=True)
    return tokens.to(device), torch.tensor([len(one) for one in sequences], device=device)


def decoder_start(model: T5) -> int:
    """Returns the token that a T5's output starts from."""
    if model.config.decoder_start_id is None:
        raise ModelError("decoder_start_id is not set; give the model's config the token to start from")
    return model.config.decoder_start_id


class _CachedDecoder(ABC):
    """Takes steps over a `SlotCache`. On a GPU they are padded to a few shapes, and replayed as CUDA graphs."""

    def __init__(self, model: Gpt | T5, slots: int, capacity: int, cuda_graphs: bool) -> None:
        self._device = model.embedding.weight.device
        self._cache = SlotCache(slots, capacity + 1)  # A graph's idle rows write to the last position.
        self._position_bias = model.decoder.position_bias if model.config.has_position_bias else None
        self._call_keys = decoding_sizes(self._device).call_keys
        self._graphs = StepGraphs(self._device, cuda_graphs)
        self._lengths, self._source_lengths = [0] * slots, [1] * slots
        self._source_capacity = 1

    def step(self, slots: list[int], tokens: list[int]) -> Tensor:
        """Appends a token in each slot, and returns the next logits. It replays a CUDA graph if those are on."""
        inputs = self._append(slots, tokens)
        if not self._graphs.is_on:
            return self._logits(*self._runs(slots), inputs.to(self._device))
        # A graph runs a power of two of slots, idle ones included, and a power of two of keys.
        count = min(self._cache.slots, 1 << max(slots).bit_length())
        longest = max(_FEWEST_GRAPH_KEYS, *(self._lengths[slot] for slot in slots))
        keys = min(self._cache.capacity, 1 << (longest - 1).bit_length())
        every = torch.zeros(len(inputs), count, dtype=torch.int64)
        every[0], every[1] = torch.arange(count), self._cache.capacity - 1
        every[:, slots] = inputs
        own, sources = (Run(slice(count), slice(count), length) for length in (keys, self._source_capacity))
        logits = self._graphs.run(partial(self._logits, [own], [sources]), every, (count, keys))
        return logits if len(slots) == count else logits[slots]

    def fork(self, sources: list[int], targets: list[int]) -> None:
        """Copies the cached keys, values and lengths of some slots to others."""
        pairs = torch.tensor([sources, targets], device=self._device)
        self._cache.copy(pairs, max(self._lengths[slot] for slot in sources))
        for source, target in zip(sources, targets, strict=True):
            self._lengths[target] = self._lengths[source]

    def _append(self, slots: list[int], tokens: list[int]) -> Tensor:
        """Counts the new tokens in, and returns the step's inputs on the host.

        They are [5, rows]: each token's slot, where it is stored there, its id, its position, and the last position
        of its source.
        """
        positions = [self._lengths[slot] for slot in slots]
        for slot in slots:
            self._lengths[slot] += 1
        return torch.tensor(
            [slots, positions, tokens, positions, [self._source_lengths[slot] - 1 for slot in slots]]
        )

    def _runs(self, slots: list[int]) -> tuple[list[Run], list[Run]]:
        """Returns the runs in which these slots' own tokens are read, and those for their sources."""
        own, sources = (
            plan_runs(slots, [lengths[slot] for slot in slots], self._call_keys)
            for lengths in (self._lengths, self._source_lengths)
        )
        return own, sources

    @abstractmethod
    def _logits(self, runs: list[Run], source_runs: list[Run], inputs: Tensor) -> Tensor:
        """Runs one step on the inputs that `_append` made. It neither waits for the device nor copies to it."""


class _GptDecoder(_CachedDecoder):
    """Decodes with a GPT and a key-value cache."""

    def __init__(self, model: Gpt, slots: int, capacity: int, cuda_graphs: bool) -> None:
        super().__init__(model, slots, capacity, cuda_graphs)
        self._model, self._reader = model, PromptReader(model, self._cache)

    def start(self, slots: list[int], prompts: Sequence[Tokens]) -> Tensor:
        """Reads the prompts into their slots of the cache, and returns the logits after each prompt."""
        requests = [
            Request(prompt, slot, len(prompt) - 1) for slot, prompt in zip(slots, prompts, strict=True)
        ]
        for request in requests:
            self._lengths[request.slot] = len(request.tokens)
        passes = list(self._reader.read(requests))
        order = torch.tensor([number for one in passes for number, _ in one.owners]).argsort()
        hidden = torch.cat([one.hidden for one in passes])[order.to(self._device)]
        return self._model.token_head(hidden, self._model.embedding.weight)

    def fork(self, sources: list[int], targets: list[int]) -> None:
        super().fork(sources, targets)
        self._reader.held[targets] = self._reader.held[sources]

    def _logits(self, runs: list[Run], source_runs: list[Run], inputs: Tensor) -> Tensor:
        model, tokens, positions = self._model, inputs[2], inputs[3]
        step = Step(SlotReader(self._cache, runs, positions, self._position_bias), inputs[:2])
        context = Context(Packing.of(tokens[:, None]), cache=step)
        hidden, _ = model.decoder(model.embedding(tokens), context, positions=positions)
        return model.token_head(hidden, model.embedding.weight)


class _T5Decoder(_CachedDecoder):
    """Keeps the keys and values of each slot's encoded prompt in a second cache."""

    def __init__(self, model: T5, slots: int, capacity: int, cuda_graphs: bool, longest_prompt: int) -> None:
        super().__init__(model, slots, capacity, cuda_graphs)
        self._model, self._start_id = model, decoder_start(model)
        self._sources = SlotCache(slots, longest_prompt)
        self._source_capacity = longest_prompt
        self._prompts: list[Tokens | None] = [None] * slots

    def start(self, slots: list[int], prompts: Sequence[Tokens]) -> Tensor:
        """Encodes the prompts, as many at a time as suit the device, and returns the first tokens' logits."""
        size = max(1, decoding_sizes(self._device).pass_tokens // max(map(len, prompts)))
        firsts = range(0, len(slots), size)
        return torch.cat([self._encode(slots[at : at + size], prompts[at : at + size]) for at in firsts])

    def fork(self, sources: list[int], targets: list[int]) -> None:
        """Copies sequences to other slots, with their cross-attention keys and values where those differ."""
        super().fork(sources, targets)
        for source, target in zip(sources, targets, strict=True):
            if (
                self._prompts[target] is not self._prompts[source]
            ):  # Else it held another beam of that prompt.
                self._prompts[target] = self._prompts[source]
                self._source_lengths[target] = length = self._source_lengths[source]
                self._sources.copy(torch.tensor([[source], [target]], device=self._device), length)

    def _encode(self, slots: list[int], prompts: Sequence[Tokens]) -> Tensor:
        """Runs the encoder, and then the first step, in which each layer stores its keys of the encoder's output."""
        for slot, prompt in zip(slots, prompts, strict=True):
            self._prompts[slot], self._source_lengths[slot], self._lengths[slot] = prompt, len(prompt), 0
        inputs = self._append(slots, [self._start_id] * len(slots)).to(self._device)
        tokens, lengths = padded(prompts, torch.device("cpu"))
        on_host = Packing.of(tokens, lengths)
        source = Packing(on_host.real.to(self._device), on_host.slots.to(self._device))
        places = torch.stack([torch.tensor(slots).repeat_interleave(lengths), on_host.positions()])
        context = self._model.encode(
            on_host.pack(tokens).to(self._device), source, Packing.of(inputs[2, :, None])
        )
        return self._logits(*self._runs(slots), inputs, context, places.to(self._device))

    def _logits(
        self,
        runs: list[Run],
        source_runs: list[Run],
        inputs: Tensor,
        encoded: Context | None = None,
        memory_places: Tensor | None = None,
    ) -> Tensor:
        tokens, positions = inputs[2], inputs[3]
        own = SlotReader(self._cache, runs, positions, self._position_bias)
        step = Step(own, inputs[:2], SlotReader(self._sources, source_runs, inputs[4]), memory_places)
        context = (encoded or Context(Packing.of(tokens[:, None])))._replace(cache=step)
        return self._model.token_head(
            self._model.decode(tokens, context, positions), self._model.embedding.weight
        )


class _UncachedDecoder:
    """Computes each whole sequence again for every token."""

    def __init__(self, model: Gpt) -> None:
        self._model = model
        self._sequences: dict[int, list[int]] = {}

    def start(self, slots: list[int], prompts: Sequence[Tokens]) -> Tensor:
        """Stores the prompts in their slots, and returns the logits after each from a whole forward pass."""
        self._sequences.update(zip(slots, map(list, prompts), strict=True))
        weight = self._model.embedding.weight
        tokens, lengths = padded(prompts, weight.device)
        hidden = self._model.hidden_states(tokens, lengths)
        return self._model.token_head(
            hidden[torch.arange(len(slots), device=weight.device), lengths - 1], weight
        )

    def step(self, slots: list[int], tokens: list[int]) -> Tensor:
        """Appends a token in each slot, and runs the whole sequences again."""
        return self.start(
            slots, [[*self._sequences[slot], token] for slot, token in zip(slots, tokens, strict=True)]
        )

    def fork(self, sources: list[int], targets: list[int]) -> None:
        self._sequences.update(zip(targets, [self._sequences[slot] for slot in sources], strict=True))
