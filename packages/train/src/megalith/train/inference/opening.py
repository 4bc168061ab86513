"""A trained model's files, as `predict` and `test` need them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from megalith import models
from megalith.tokenize import Tokenizer, TokenizerError
from megalith.train.checkpoint.pretrained import Pretrained
from megalith.train.checkpoint.prompts import PromptFormat
from megalith.train.errors import TrainError
from megalith.train.tasks.chat.settings import ChatFormat
from megalith.train.tasks.labelled.examples import Reading
from megalith.train.tasks.labelled.kinds import LABELLINGS
from megalith.train.tasks.labelled.labelling import Labelling

_LONGEST_TARGET = 512  # For a T5 that records none. Google's were trained on so many tokens.


@dataclass(frozen=True)
class OpenedModel:
    """Its weights are read last, and by each rank for itself. `hparams` and `tokenizer_source` are as for `convert`."""

    name: str | Path
    hparams: str | Path | None = None
    tokenizer_source: str | Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.hparams, self.tokenizer_source)

    @cached_property
    def source(self) -> Pretrained:
        return Pretrained(self.name, self.hparams, tokenizer=self.tokenizer_source)

    @cached_property
    def config(self) -> models.ModelConfig:
        """Without the z-loss, which is no measure of the model."""
        return self.source.config().model_copy(update={"z_loss": 0.0})

    @cached_property
    def tokenizer(self) -> Tokenizer:
        try:
            tokenizer = self.source.tokenizer()
        except TokenizerError as error:
            raise TrainError(f"{error} Name the model's tokenizer with --tokenizer.") from error
        self.source.check_tokenizer_fits()
        if self.tokenizer_source and (change := self.source.other_ids(tokenizer)):
            raise TrainError(
                f"--tokenizer gives other ids than the model has learnt: {change}. Name its own or, if the model was "
                "saved with the wrong one, replace that with `megalith convert --tokenizer`."
            )
        return tokenizer

    @cached_property
    def prompts(self) -> PromptFormat:
        """As in training, or else as the tokenizer has it."""
        if recorded := self.source.prompts():
            return recorded
        tokenizer, config = self.tokenizer, self.config
        if not config.has_decoder:
            if tokenizer.cls_id is None or tokenizer.sep_id is None or tokenizer.mask_id is None:
                raise TrainError("filling masks needs a tokenizer with [CLS], [SEP] and [MASK] tokens.")
            return PromptFormat([tokenizer.cls_id], [tokenizer.sep_id], config.position_limit)
        wrapped = tokenizer.template([-1])
        before, after = wrapped[: wrapped.index(-1)], wrapped[wrapped.index(-1) + 1 :]
        if config.has_encoder:
            return PromptFormat(before, after, config.position_limit, "right", _LONGEST_TARGET)
        return PromptFormat(before, after, config.position_limit, "left")

    @property
    def chat_length(self) -> int:
        """The most tokens of a chat: as in its tuning, or else the usual."""
        tuned = self.source.identity().get("max_length")
        return int(tuned or min(ChatFormat.usual_length, self.config.max_positions))

    @property
    def head(self) -> models.HeadConfig | None:
        return getattr(self.config, "head", None)

    def labelling(self, **options: Any) -> Labelling:
        """For a model with a head. `options` are fields of a `Reading`; each that is None stays as in training."""
        assert self.head is not None
        if math.isnan(options.get("no_answer_threshold") or 0):
            raise TrainError("--no-answer-threshold is nan; give a number.")
        given = {name: value for name, value in options.items() if value is not None}
        reading = replace(Reading.after(self.source.identity().get("reading")), **given)
        if "ignore" in (columns := dict(reading.columns)):
            reading = replace(
                reading, ignored=[*reading.ignored, *columns.pop("ignore").split(",")], columns=columns
            )
        return LABELLINGS[self.head.kind](reading, self.tokenizer, self.config)

    def load(self, device: torch.device) -> Any:
        """Ready for inference, in fp32."""
        model = models.build_model(self.config, device="meta").to_empty(device=device).eval()
        # A BERT may have been saved without its sentence head, which filling masks does not use.
        models.load_weights(model, self.source.weights(), fresh=("sentence_head.",))
        return model


def choose_device(kind: str | None) -> torch.device:
    if kind == "cuda" and not torch.cuda.is_available():
        raise TrainError("there is no GPU; give --device cpu.")
    return torch.device(kind or ("cuda" if torch.cuda.is_available() else "cpu"))
