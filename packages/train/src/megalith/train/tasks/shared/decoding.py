"""Has a model write texts, and scores them."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from megalith.eval import Scorer
from megalith.models import generate, token_budget
from megalith.train.inference.running import Running
from megalith.train.inference.trial import PERPLEXITIES, Outcome, Request

logger = logging.getLogger("megalith.train")

SCORING = ("average", "positive_class", "language")

_DECODED_AT_ONCE = 32


class TextScoring:
    def __init__(self, request: Request) -> None:
        name = "exact_string_match" if request.metric in (None, *PERPLEXITIES) else str(request.metric)
        settings = {key: value for key in SCORING if (value := getattr(request, key)) is not None}
        self.scorer = Scorer(name, labels_are_strings=True, **settings)
        options = {"metric": name} | settings
        self.eval_options = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in options.items())

    def outcome(
        self,
        inputs: Sequence[str],
        predictions: Sequence[Mapping[str, Any]],
        labels: Sequence[str],
        more: Mapping[str, float],
    ) -> Outcome:
        """Each prediction has its `pred`, and whatever else belongs in its row."""
        rows = [
            {"input": one, **prediction, "label": label}
            for one, prediction, label in zip(inputs, predictions, labels, strict=True)
        ]
        return Outcome(self.scorer.score([row["pred"] for row in rows], labels) | dict(more), rows)


def decode_all(
    running: Running,
    prompts: Sequence[Sequence[int]],
    end_ids: Sequence[int],
    most: int,
    read: Callable[[list[int]], dict[str, Any]],
) -> list[dict[str, Any]]:
    """Decodes greedily, and returns what `read` makes of each prompt's new ids, in the prompts' order."""

    def decode(rows: np.ndarray) -> dict[int, dict[str, Any]]:
        outputs = generate(running.model, [prompts[row] for row in rows], eos_id=end_ids, max_new_tokens=most)
        budgets = (token_budget(running.model.config, len(prompts[row]), most) for row in rows)
        return {
            row: read(ids) | ({"truncated": True} if len(ids) == budget else {})
            for row, ids, budget in zip(rows, outputs, budgets, strict=True)
        }

    batches = replace(running, batch_size=running.batch_size or _DECODED_AT_ONCE).batches(
        [*map(len, prompts)]
    )
    decoded = {row: found for batch in running.map(decode, batches) for row, found in batch.items()}
    is_first = running.ranks is None or running.ranks.rank == 0
    if is_first and (cut := sum("truncated" in found for found in decoded.values())):
        logger.warning(
            f"{cut:,} of the {len(prompts):,} predictions had not ended after {most:,} tokens (--max-new-tokens), or "
            "at the model's last position."
        )
    return [decoded[row] for row in range(len(prompts))]
