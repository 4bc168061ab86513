"""Generates text for many prompts, on one device or several, for `test` and `predict`."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.distributed as dist

from megalith.models import Completion, complete
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.predict_job import Decoding

# Sampling makes all the draws of one call at its start, so a call's prompts are limited.
_PROMPTS_PER_CALL = 2048


def generate_all(
    runner: BatchRunner,
    prompts: Sequence[Sequence[int]],
    *,
    end_ids: Sequence[int],
    max_new_tokens: int,
    decoding: Decoding = Decoding(),
    stop: Callable[[int, list[int]], bool] | None = None,
) -> list[Completion]:
    """Returns what the model writes after each prompt, in the prompts' order. Every rank must call it.

    `stop` takes a prompt's number and its new tokens, and returns whether that text is complete.
    """
    generator = torch.Generator().manual_seed(decoding.seed)
    ranks = runner.world_size
    order = np.argsort([-len(prompt) for prompt in prompts], kind="stable")
    size = _PROMPTS_PER_CALL * ranks
    shares = [
        order[start + rank : start + size : ranks]
        for start in range(0, len(order), size)
        for rank in range(ranks)
    ]
    count = runner.counter(len(prompts))

    def generate_share(rows: np.ndarray) -> list[Completion]:
        """Generates the completions of these prompts, which are this rank's share."""
        return complete(
            runner.model,
            [prompts[row] for row in rows],
            eos_id=end_ids,
            max_new_tokens=max_new_tokens,
            beams=decoding.beams,
            temperature=decoding.temperature,
            top_k=decoding.top_k,
            top_p=decoding.top_p,
            generator=generator,
            stop=(lambda number, tokens: stop(int(rows[number]), tokens)) if stop else None,
            batch_size=runner.batch_size,
            progress=count,
            # Among several ranks the model may be split, and collectives are not recorded.
            cuda_graphs=not dist.is_initialized() or dist.get_world_size() == 1,
        )

    return runner.without_progress().map_shares(generate_share, shares)
