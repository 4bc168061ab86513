"""Tests how well an encoder restores the masked tokens of documents. The masks depend only on each document's ids."""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalith.models import FinalStates, linear_scores
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestJob, TestRequest, TestResult
from megalith.train.tasks.pretraining.perplexity import read_documents, window_length

_MASKED_SHARE = 0.15
_LARGEST_DEFAULT_WINDOW = 512


class MaskedTokenTest(TestJob):
    """Replaces 15% of each document's tokens by the mask token, and reads it in windows that do not overlap."""

    @classmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Offers to score any encoder that has a masked-token head."""
        if model.head or not getattr(model.config, "token_head_layers", 0):
            return None
        return Offer(Match.MODEL, "an encoder's masked-token loss", ["header", "window"], ["text"])

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        self.metrics = {"loss": "min", "accuracy": "max"}
        tokenizer = model.tokenizer
        if tokenizer.cls_id is None or tokenizer.sep_id is None or tokenizer.mask_id is None:
            raise TrainError("scoring masked tokens needs a tokenizer with [CLS], [SEP] and [MASK] tokens.")
        self._cls, self._sep, self._mask = tokenizer.cls_id, tokenizer.sep_id, tokenizer.mask_id
        room = window_length(model, request, _LARGEST_DEFAULT_WINDOW) - 2
        if room < 1:
            raise TrainError("--window leaves no room for text between [CLS] and [SEP]; raise it.")
        # A dataset may store these around its documents, and a text file of the same documents does not.
        markers = [one for one in (self._cls, self._sep, tokenizer.eod_id) if one is not None]
        self._windows: list[tuple[np.ndarray, np.ndarray]] = []
        self._documents = 0
        for file in request.files:
            for stored, _ in read_documents(file, tokenizer, request):
                ids = stored[~np.isin(stored, markers)]
                is_masked, windows = (
                    fixed_mask(ids),
                    [slice(at, at + room) for at in range(0, len(ids), room)],
                )
                self._windows += [(ids[part], is_masked[part]) for part in windows if is_masked[part].any()]
                self._documents += bool(windows)
        if not self._windows:
            raise TrainError(
                f"{', '.join(request.files)}: there is no text to score. Give a file that has some."
            )

    def run(self, runner: BatchRunner) -> TestResult:
        """Returns the mean loss of the masked tokens, and the share of them that is the model's first guess."""

        def sums_of(rows: np.ndarray) -> list[float]:
            inputs, counts = runner.prepare(self._batch(rows))
            return [*runner.model(**inputs, readout=_loss_and_hits)["sums"].tolist(), counts["token_loss"]]

        batches = runner.batches([len(ids) + 2 for ids, _ in self._windows])
        loss, hits, total = np.sum(runner.map(sums_of, batches), axis=0).tolist()
        scores = {"loss": loss / total, "accuracy": hits / total}
        return TestResult(scores | {"total": int(total), "documents": self._documents})

    def _batch(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Returns these windows as a padded batch, between CLS and SEP, with labels only at the masked tokens."""
        windows = [self._windows[row] for row in rows]
        lengths = np.array([len(ids) + 2 for ids, _ in windows])
        tokens = np.zeros((len(rows), lengths.max()), np.int64)
        labels = np.full_like(tokens, -1)
        for row, (ids, is_masked) in enumerate(windows):
            tokens[row, : lengths[row]] = [self._cls, *np.where(is_masked, self._mask, ids), self._sep]
            labels[row, 1 : len(ids) + 1] = np.where(is_masked, ids, -1)
        return {"tokens": tokens, "token_types": np.zeros_like(tokens), "lengths": lengths, "labels": labels}


def fixed_mask(ids: np.ndarray) -> np.ndarray:
    """Returns which of a document's tokens are masked, one at least. Scores are comparable only while this stays."""
    # NumPy promises the same raw bits in all its versions, but not the same permutation.
    draws = np.random.PCG64(zlib.crc32(ids.astype("<i4").tobytes())).random_raw(len(ids))
    is_masked = np.zeros(len(ids), bool)
    is_masked[np.argsort(draws, kind="stable")[: max(1, round(_MASKED_SHARE * len(ids)))]] = True
    return is_masked


def _loss_and_hits(states: FinalStates, _: Mapping[str, Any]) -> dict[str, Tensor]:
    """Returns the summed loss of the masked tokens, and how many of them the model gets right."""

    def sums(hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, softmax: Any) -> Tensor:
        log_probs, is_argmax = linear_scores(hidden, weight, bias, labels, softmax)
        return torch.stack([-log_probs.sum(), (is_argmax & (labels >= 0)).sum()])

    return {"sums": states.over_vocabulary(sums, summed=True)}
