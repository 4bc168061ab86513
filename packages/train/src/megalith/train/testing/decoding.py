"""Has a model write texts, and scores them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from megalith.eval import Scorer
from megalith.models import generate
from megalith.tokenize import Tokenizer
from megalith.train.inference.running import Running
from megalith.train.testing.trial import PERPLEXITIES, Outcome, Request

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
        self, inputs: Sequence[str], texts: Sequence[str], labels: Sequence[str], more: Mapping[str, float]
    ) -> Outcome:
        rows = [
            {"input": one, "pred": text, "label": label}
            for one, text, label in zip(inputs, texts, labels, strict=True)
        ]
        return Outcome(self.scorer.score(texts, labels) | dict(more), rows)


def decode_all(
    running: Running,
    prompts: Sequence[Sequence[int]],
    tokenizer: Tokenizer,
    end_ids: Sequence[int],
    most: int,
) -> list[str]:
    """Greedily, and in the prompts' order."""

    def decode(rows: np.ndarray) -> dict[int, str]:
        outputs = generate(running.model, [prompts[row] for row in rows], eos_id=end_ids, max_new_tokens=most)
        return {row: tokenizer.decode(ids).strip() for row, ids in zip(rows, outputs, strict=True)}

    batches = replace(running, batch_size=running.batch_size or _DECODED_AT_ONCE).batches(
        [*map(len, prompts)]
    )
    decoded = {row: text for batch in running.map(decode, batches) for row, text in batch.items()}
    return [decoded[row] for row in range(len(prompts))]
