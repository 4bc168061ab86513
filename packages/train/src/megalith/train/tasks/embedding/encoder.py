"""Turns texts into an embedding model's inputs, and runs the model on any number of them in bounded memory."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from megalith.models import EmbeddingConfig, ModelConfig
from megalith.tokenize import Tokenizer
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.tasks.labelled.special_tokens import TokenTemplate
from megalith.train.tasks.shared.cutting import without_middle
from megalith.train.tasks.shared.streaming import chunks

logger = logging.getLogger("megalith.train")

# So many texts are sorted by length, and their vectors are in memory, at once.
_TEXTS_AT_ONCE = 4096


class TextEncoder:
    """Tokenizes and embeds texts as a model's head says. `max_length` and `width` replace the head's own."""

    def __init__(
        self,
        model: ModelConfig,
        tokenizer: Tokenizer,
        max_length: int | None = None,
        width: int | None = None,
    ) -> None:
        self.settings: EmbeddingConfig = model.head.embedding  # type: ignore[union-attr,assignment]
        self._tokenizer, self._template = tokenizer, TokenTemplate(tokenizer, model, 1)
        self.max_length = max_length or min(
            self.settings.max_length or model.max_positions, model.max_positions
        )
        if self.max_length > model.max_positions:
            raise TrainError(
                f"--max-length ({max_length}) is above the model's {model.max_positions} positions; lower it."
            )
        full = self.settings.dense[-1].width if self.settings.dense else model.hidden_size
        full = min(full, self.settings.width or full)
        if width and width > full:
            raise TrainError(f"--width is {width}, but the model's vectors have {full} numbers; lower it.")
        self.width, self._is_narrowed = width or full, bool(width) and width != full
        self.texts = self.cut_texts = 0
        """How many texts have been tokenized, and how many of them were cut."""

    @property
    def default_prompt(self) -> str:
        """Returns the prompt of a text that is neither a query nor a document, which is usually empty."""
        return dict(self.settings.prompts).get(self.settings.default_prompt or "", "")

    def token_ids(self, texts: Iterable[str], prompt: str) -> list[np.ndarray]:
        """Returns each text's input: the prompt and the text, cut to length, inside the special tokens."""
        texts, tokenizer, room = list(texts), self._tokenizer, self.max_length - self._template.size
        # A special token is recognised in a prompt, though never in a text.
        ends = (prompt.rfind(token) + len(token) for token in tokenizer.special_spellings if token in prompt)
        split = max(ends, default=0)
        start, prompt = tokenizer.encode(prompt[:split], allow_special=True), prompt[split:]
        if len(start) + len(tokenizer.encode(prompt)) >= room:
            raise TrainError(
                f"a length of {self.max_length} tokens leaves no room for text beside the special tokens and any "
                "prompt; raise it."
            )
        found: dict[str, tuple[np.ndarray, bool]] = {}
        for chunk in chunks(dict.fromkeys(texts), lambda text: [text]):
            whole = (prompt + without_middle(text, room) for text in chunk)
            encoded = tokenizer.encode_batch(map(str.lower, whole) if self.settings.lower_case else whole)
            for text, ids in zip(chunk, encoded, strict=True):
                # A model needs one token at least.
                tokens = self._template.wrap([(start + ids)[:room]])[0] or [tokenizer.eod_id or 0]
                found[text] = np.array(tokens, np.int32), len(start) + len(ids) > room
        self.texts += len(texts)
        self.cut_texts += sum(found[text][1] for text in texts)
        return [found[text][0] for text in texts]

    def vectors(self, runner: BatchRunner, texts: Iterable[str], prompt: str) -> Iterator[Tensor]:
        """Yields the texts' vectors in their order, as [some texts, width] on the host. All ranks must call it."""
        remaining, done, report = iter(texts), 0, runner.progress
        total = len(texts) if hasattr(texts, "__len__") else 0  # type: ignore[arg-type]
        while chunk := list(islice(remaining, _TEXTS_AT_ONCE)):
            if report:
                runner = replace(runner, progress=lambda rows, _, done=done: report(done + rows, total))  # type: ignore[misc]
            yield self._embed(runner, *distinct(self.token_ids(chunk, prompt)))
            done += len(chunk)

    def all_vectors(self, runner: BatchRunner, texts: Sequence[str], prompt: str) -> Tensor:
        """Returns the texts' vectors, [texts, width] on the host. All ranks must call it."""
        return torch.cat(list(self.vectors(runner, texts, prompt)))

    def for_comparing(self, vectors: Tensor) -> Tensor:
        """Returns [texts, width] whose dot products are the model's similarities."""
        return F.normalize(vectors) if self.settings.similarity == "cosine" else vectors

    def similarities(self, runner: BatchRunner, pairs: Sequence[Sequence[str]]) -> list[float]:
        """Returns the similarity of each pair of texts. All ranks must call it."""
        found = self.vectors(runner, [text for pair in pairs for text in pair], self.default_prompt)
        return [score for vectors in found for score in self.compare_neighbours(vectors)]

    def compare_neighbours(self, vectors: Tensor) -> list[float]:
        """Returns the similarity of the first two vectors, of the next two, and so on."""
        vectors = self.for_comparing(vectors)
        return (vectors[0::2] * vectors[1::2]).sum(1).tolist()

    def warn_of_cuts(self, runner: BatchRunner) -> None:
        """Warns if any of the texts so far were cut."""
        if self.cut_texts and runner.is_first_rank:
            logger.warning(
                f"{self.cut_texts:,} of the {self.texts:,} texts are cut to {self.max_length:,} tokens."
            )

    def _embed(self, runner: BatchRunner, inputs: list[np.ndarray], numbers: np.ndarray) -> Tensor:
        """Returns the vectors of `inputs[number]` for each of the numbers."""

        def run_batch(rows: np.ndarray) -> Tensor:
            return runner.model.predict(runner.prepare(padded_batch([inputs[row] for row in rows]))[0])

        batches = runner.batches([len(ids) for ids in inputs])
        outputs = runner.map(lambda rows: run_batch(rows).cpu() if runner.ranks else run_batch(rows), batches)
        vectors = torch.cat(outputs).cpu()[np.argsort(np.concatenate(batches))[numbers]]
        if not self._is_narrowed:
            return vectors
        vectors = vectors[:, : self.width]
        return F.normalize(vectors) if self.settings.normalize else vectors


def distinct(inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns each distinct input once, and the number among those of each of the given ones."""
    number_of: dict[bytes, int] = {}
    numbers = np.array([number_of.setdefault(ids.tobytes(), len(number_of)) for ids in inputs], np.int64)
    return [np.frombuffer(key, np.int32) for key in number_of], numbers


def padded_batch(inputs: Sequence[np.ndarray]) -> dict[str, Any]:
    """Returns the batch that `prepare_batch` takes, with a row for each input."""
    lengths = np.array([len(ids) for ids in inputs])
    tokens = np.zeros((len(inputs), lengths.max()), np.int64)
    tokens[np.arange(tokens.shape[1]) < lengths[:, None]] = np.concatenate(inputs)
    return {"tokens": tokens, "token_types": np.zeros_like(tokens), "lengths": lengths, "labels": 0 * lengths}
