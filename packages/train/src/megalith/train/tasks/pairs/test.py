"""Scores what a T5 writes for each source against its target."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from megalith.indexed_data import PairSamples
from megalith.train.checkpoint.prompts import end_ids
from megalith.train.errors import TrainError
from megalith.train.inference.opening import OpenedModel
from megalith.train.inference.running import Running
from megalith.train.inference.trial import Outcome, Request, Trial
from megalith.train.tasks.pairs.reading import PairReading
from megalith.train.tasks.pairs.texts import PairTexts
from megalith.train.tasks.shared.decoding import SCORING, TextScoring, decode_all

logger = logging.getLogger("megalith.train")

_USUAL_LENGTH = 512


class PairTrial(Trial):
    def __init__(self, model: OpenedModel, files: Sequence[str], request: Request) -> None:
        allowed = ("references", "header", "metric", "predictions", "max_length", "max_new_tokens", *SCORING)
        request.allow("a T5", allowed, ("source", "target", "ignore"))
        self._scoring = TextScoring(request)
        self.eval_options = self._scoring.eval_options
        self._sources: list[str] = []
        self._targets: list[str] = []
        for source, target in request.sets(files):
            texts = PairTexts.read(source, target, _reading(model, source, request))
            self._scoring.scorer.check_labels(texts.targets_by_line(), texts.target_file)
            self._sources += texts.sources
            self._targets += texts.targets

        config, tokenizer, prompts = model.config, model.tokenizer, model.prompts
        start_id = getattr(config, "decoder_start_id", None)
        if tokenizer.eos_id is None or start_id is None:
            raise TrainError(
                "the model has no start token, or its tokenizer no EOS; name its own with --tokenizer."
            )
        self._tokenizer, self._end_ids = tokenizer, end_ids(config, tokenizer)
        self._most = request.max_new_tokens or prompts.max_new_tokens
        length = request.max_length or prompts.max_length or _USUAL_LENGTH
        self._samples = samples = PairSamples(
            self._sources,
            self._targets,
            encode=partial(tokenizer.encode_batch, allow_special=prompts.allow_special),
            vocab_size=tokenizer.vocab_size,
            pad_id=tokenizer.pad_id or 0,
            eos_id=tokenizer.eos_id,
            start_id=start_id,
            source_bos_id=next(iter(prompts.before), None),
            source_eos=bool(prompts.after),
            max_source_length=length,
            max_target_length=max(2, min(self._most, config.position_limit or self._most)),
            cut=prompts.cut,
            name=", ".join(files),
        )
        for count, what, option in (
            (samples.num_cut_sources, f"sources are cut to {length}", "--max-length"),
            (
                samples.num_cut_targets,
                f"targets are longer than the predictions' {self._most}",
                "--max-new-tokens",
            ),
        ):
            if count:
                logger.warning(f"{count:,} of the {len(samples):,} {what} tokens; {option} raises that.")

    def run(self, running: Running) -> Outcome:
        lengths = self._samples.source_lengths
        loss, count = replace(running, progress=None).token_loss(self._samples.batch, lengths)
        prompts = [self._samples.ids(row)[0].tolist() for row in range(len(lengths))]
        predictions = decode_all(
            running,
            prompts,
            self._end_ids,
            self._most,
            lambda ids: {"pred": self._tokenizer.decode(ids).strip()},
        )
        return self._scoring.outcome(self._sources, predictions, self._targets, {"loss": loss / count})


def _reading(model: OpenedModel, file: str, request: Request) -> PairReading:
    reading = PairReading.for_file(model.source.identity().get("pair_reading"), file)
    if source := request.columns.get("source"):
        reading = replace(reading, source=source, source_template=None)
    if target := request.columns.get("target"):
        reading = replace(reading, target=target, target_template=None)
    if ignored := request.columns.get("ignore"):
        reading = replace(reading, ignore=[*(reading.ignore or ()), *ignored.split(",")])
    return reading if request.header is None else replace(reading, header=request.header)
