"""Generates text for many prompts, batch by batch, for `test` and `predict`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from megalith.models import generate, token_budget
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.predict_job import Decoding

_DEFAULT_BATCH_SIZE = 32


class Generated(NamedTuple):
    """What a model wrote after one prompt."""

    ids: list[int]
    """The new tokens, without the one that ended them."""
    is_at_limit: bool
    """Whether the model was stopped by `max_new_tokens` or by its last position, and not by an end token."""


def generate_all(
    runner: BatchRunner,
    prompts: Sequence[Sequence[int]],
    *,
    end_ids: Sequence[int],
    max_new_tokens: int,
    decoding: Decoding = Decoding(),
) -> list[Generated]:
    """Returns what the model writes after each prompt, in the prompts' order."""
    generator = torch.Generator().manual_seed(decoding.seed)

    def generate_batch(rows: np.ndarray) -> list[Generated]:
        batch = [prompts[row] for row in rows]
        outputs = generate(
            runner.model,
            batch,
            eos_id=end_ids,
            max_new_tokens=max_new_tokens,
            beams=decoding.beams,
            temperature=decoding.temperature,
            top_k=decoding.top_k,
            top_p=decoding.top_p,
            generator=generator,
        )
        limits = [token_budget(runner.model.config, len(prompt), max_new_tokens) for prompt in batch]
        return [Generated(ids, len(ids) == limit) for ids, limit in zip(outputs, limits, strict=True)]

    lengths = [len(prompt) for prompt in prompts]
    return runner.with_default_batch_size(_DEFAULT_BATCH_SIZE).map_rows(generate_batch, lengths)
