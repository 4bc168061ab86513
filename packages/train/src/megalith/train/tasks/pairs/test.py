"""Tests a T5 on pairs: scores what it writes for each source against the target."""

from dataclasses import replace

from megalith.train.checkpoint.prompts import end_ids
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestJob, TestRequest, TestResult
from megalith.train.tasks.pairs.pair_format import PairFormat
from megalith.train.tasks.pairs.samples import PairEncoder
from megalith.train.tasks.pairs.texts import PairTexts
from megalith.train.tasks.shared.cutting import warn_of_cuts
from megalith.train.tasks.shared.generation_scoring import (
    METRIC_OPTIONS,
    TextMetric,
    predict_greedily,
    score_directions,
)

_DEFAULT_SOURCE_LENGTH = 512
_OPTIONS = ("references", "header", "metric", "predictions", "max_length", "max_new_tokens", *METRIC_OPTIONS)


class PairTest(TestJob):
    """Reads pairs as the model's training did, and gives the metric and the loss."""

    @classmethod
    def offer(cls, model: OpenedModel, request: TestRequest) -> Offer | None:
        """Offers to score any encoder-decoder model."""
        if not (model.writes_text and model.config.has_encoder):
            return None
        return Offer(Match.MODEL, "a T5", _OPTIONS, ("source", "target", "ignore"))

    def __init__(self, model: OpenedModel, request: TestRequest) -> None:
        self._metric = TextMetric(request)
        self.eval_options = self._metric.eval_options
        self.metrics = {**score_directions(self._metric.scorer), "loss": "min"}
        self._sources: list[str] = []
        self._targets: list[str] = []
        for file, references in request.sets():
            form = PairFormat.like_training(model.identity, file).with_options(
                request.columns, request.header
            )
            texts = PairTexts.read(file, references, form)
            self._metric.scorer.check_labels(texts.targets_by_line(), texts.target_file)
            self._sources += texts.sources
            self._targets += texts.targets

        self._tokenizer = model.tokenizer
        self._end_ids = end_ids(model.config, model.tokenizer)
        self._max_new_tokens = request.max_new_tokens or model.prompts.max_new_tokens
        length = request.max_length or model.prompts.max_length or _DEFAULT_SOURCE_LENGTH
        encoder = _encoder(model, length, self._max_new_tokens)
        self._samples = samples = encoder.encode(self._sources, self._targets, ", ".join(request.files))
        cut_sources = f"sources are cut to {length:,} tokens"
        long_targets = f"targets are longer than a prediction's {self._max_new_tokens:,} tokens"
        warn_of_cuts(samples.num_cut_sources, len(samples), cut_sources, "--max-length")
        warn_of_cuts(samples.num_cut_targets, len(samples), long_targets, "--max-new-tokens")

    def run(self, runner: BatchRunner) -> TestResult:
        """Returns the scores of the generated targets, the loss on the true ones, and the predictions."""
        samples = self._samples
        loss, tokens = runner.without_progress().token_loss(samples.batch, samples.source_lengths)
        predictions = predict_greedily(
            runner,
            [samples.ids(row)[0].tolist() for row in range(len(samples))],
            lambda ids: {"pred": self._tokenizer.decode(ids).strip()},
            end_ids=self._end_ids,
            max_new_tokens=self._max_new_tokens,
        )
        return self._metric.result(self._sources, predictions, self._targets, {"loss": loss / tokens})


def _encoder(model: OpenedModel, source_length: int, max_new_tokens: int) -> PairEncoder:
    """Returns the encoder of test pairs for these lengths. Raises if the start token or the EOS is missing."""
    start_id = getattr(model.config, "decoder_start_id", None)
    if model.tokenizer.eos_id is None or start_id is None:
        raise TrainError(
            "the model has no start token, or its tokenizer no EOS; name its own with --tokenizer."
        )
    # A target needs room for one token and its EOS, and must be within the decoder's positions.
    target_length = max(2, min(max_new_tokens, model.config.position_limit or max_new_tokens))
    prompts = replace(model.prompts, max_length=source_length, max_new_tokens=target_length)
    return PairEncoder(model.tokenizer, start_id, prompts)
