"""LAMBADA: whether a GPT's likeliest tokens spell each passage's last word."""

import math
import os
from collections.abc import Iterator, Sequence

import numpy as np
from torch.nn import functional as F

from megalith.indexed_data import Column, column_names, read_lines, table_format
from megalith.train.errors import TrainError
from megalith.train.inference.opening import OpenedModel
from megalith.train.inference.running import Running
from megalith.train.inference.trial import Outcome, Request, Trial
from megalith.train.tasks.pretraining.perplexity import next_token_batch, texts_of, window_of

_PARTS = ("context", "continuation")


class LastWordTrial(Trial):
    eval_options = "--metric exact_string_match"

    def __init__(self, model: OpenedModel, files: Sequence[str], request: Request) -> None:
        request.allow(
            "the metric last_word", ("metric", "header", "predictions", "window"), ("text", *_PARTS)
        )
        self._tokenizer = tokenizer = model.tokenizer
        self._passages = [passage for file in files for passage in _passages(file, request)]
        if not self._passages:
            raise TrainError(f"{', '.join(files)}: there is no passage. Give a file that has some.")
        contexts = tokenizer.encode_batch(context for context, _ in self._passages)
        wholes = tokenizer.encode_batch(context + ending for context, ending in self._passages)
        before, most, self._rows = model.prompts.before, window_of(model, request) + 1, []
        for context, whole in zip(contexts, wholes, strict=True):
            shared = len(os.path.commonprefix([context, whole]))  # noqa: RUF071 (these are no paths)
            ids = [*before, *whole][-most:]
            self._rows.append((ids, max(1, len(ids) - max(1, len(whole) - shared))))

    def run(self, running: Running) -> Outcome:
        def guess(rows: np.ndarray) -> dict[int, tuple[list[int], float]]:
            own = [self._rows[row] for row in rows]
            inputs, _ = running.prepared(next_token_batch(own))
            logits, sizes = running.model.predict(inputs).float(), [len(ids) - first for ids, first in own]
            losses = F.cross_entropy(logits, inputs["labels"], reduction="none").cpu().split(sizes)
            guesses = logits.argmax(1).cpu().split(sizes)
            return {
                row: (ids.tolist(), float(loss.sum()))
                for row, ids, loss in zip(rows, guesses, losses, strict=True)
            }

        batches = running.map(guess, running.batches([len(ids) for ids, _ in self._rows]))
        found, predictions = {row: one for batch in batches for row, one in batch.items()}, []
        for row, ((context, ending), (ids, first)) in enumerate(zip(self._passages, self._rows, strict=True)):
            guessed, word = found[row][0], ending.strip()
            text = word if guessed == ids[first:] else self._tokenizer.decode(guessed).strip()
            if text == word and guessed != ids[first:]:  # The same letters, but not as a word of their own.
                text = context.split()[-1] + text
            predictions.append({"input": context, "pred": text, "label": word})
        loss = sum(loss for _, loss in found.values()) / len(found)
        accuracy = sum(row["pred"] == row["label"] for row in predictions) / len(found)
        scores = {"accuracy": accuracy, "last_word_perplexity": math.exp(min(loss, 700)), "total": len(found)}
        return Outcome(scores, predictions)


def _passages(file: str, request: Request) -> Iterator[tuple[str, str]]:
    """Each one's context, and its last word with the space before it."""
    if not table_format(file):
        texts = read_lines(file)
    elif request.columns.keys() & set(_PARTS) or ("text" not in request.columns and _has_parts(file)):
        pairs = zip(*(texts_of(file, role, request) for role in _PARTS), strict=True)
        for number, (context, ending) in enumerate(pairs, 1):
            if not (context.strip() and ending.strip()):
                raise TrainError(
                    f"{file}, row {number}: the context or the continuation is empty. Fill it in."
                )
            yield context.rstrip(" "), f" {ending.strip()}"
        return
    else:
        texts = texts_of(file, "text", request)
    for number, text in enumerate(map(str.rstrip, texts), 1):
        if len(words := text.rsplit(None, 1)) == 1:
            raise TrainError(
                f"{file}, row {number}: there is only one word. Give it a context, or remove the row."
            )
        if words:
            yield words[0], text[len(words[0]) :]


def _has_parts(file: str) -> bool:
    columns = [Column([name], "") for name in _PARTS]
    return all(column.find(column_names(file, columns)) for column in columns)
