"""A trained model's config, tokenizer and weights, as `test` and `predict` give them to a task."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from megalith import models
from megalith.tokenize import Tokenizer, TokenizerError
from megalith.train.checkpoint.pretrained import Pretrained
from megalith.train.checkpoint.prompts import PromptFormat
from megalith.train.errors import TrainError

# The limit on the output of a T5 that records none. Google's were trained on this many tokens.
_DEFAULT_TARGET_LENGTH = 512


@dataclass(frozen=True)
class OpenedModel:
    """A model that the user has named. Each part is read when it is first needed, and the weights only by `load`.

    `hparams` and `tokenizer_source` replace the model's own settings and tokenizer, as they do in `convert`.
    """

    name: str | Path
    hparams: str | Path | None = None
    tokenizer_source: str | Path | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the names, so that each rank opens the files for itself."""
        return type(self), (self.name, self.hparams, self.tokenizer_source)

    @cached_property
    def source(self) -> Pretrained:
        """Returns the model's files."""
        source = Pretrained(self.name, self.hparams, tokenizer=self.tokenizer_source)
        source.refuse_unread_modules()
        return source

    @cached_property
    def config(self) -> models.ModelConfig:
        """Returns the architecture, without the z-loss, which is a regulariser and must not count in a score."""
        return self.source.config().model_copy(update={"z_loss": 0.0})

    @cached_property
    def identity(self) -> dict[str, str | None]:
        """Returns the `Task.identity` that training stored with the model. A foreign model's is empty."""
        return self.source.identity()

    @property
    def head(self) -> models.HeadConfig | None:
        """Returns the head that fine-tuning put in place of the vocabulary head, if there is one."""
        return getattr(self.config, "head", None)

    @property
    def writes_text(self) -> bool:
        """Returns whether the model generates tokens, as a T5 does, and a GPT without a task's head."""
        return self.config.has_decoder and self.head is None

    @property
    def is_causal_lm(self) -> bool:
        """Returns whether the model is a GPT that predicts the next token."""
        return self.writes_text and not self.config.has_encoder

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """Returns the tokenizer. Raises if there is none, or if the one that the user named is not the model's."""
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
        """Returns how an input is cut and wrapped in special tokens: as in training, or else as the tokenizer says."""
        if recorded := self.recorded_prompts():
            return recorded
        tokenizer, config = self.tokenizer, self.config
        if not config.has_decoder:
            if tokenizer.cls_id is None or tokenizer.sep_id is None or tokenizer.mask_id is None:
                raise TrainError("filling masks needs a tokenizer with [CLS], [SEP] and [MASK] tokens.")
            return PromptFormat([tokenizer.cls_id], [tokenizer.sep_id], config.position_limit)
        wrapped = tokenizer.template([-1])  # The -1 marks where the text goes.
        before, after = wrapped[: wrapped.index(-1)], wrapped[wrapped.index(-1) + 1 :]
        if config.has_encoder:
            return PromptFormat(before, after, config.position_limit, "right", _DEFAULT_TARGET_LENGTH)
        return PromptFormat(before, after, config.position_limit, "left")

    def recorded_prompts(self) -> PromptFormat | None:
        """Returns the format that the model's training recorded, if it recorded any."""
        return self.source.prompts()

    def load(self, device: torch.device) -> Any:
        """Returns the module with its weights on the device, in fp32 and in evaluation mode."""
        model = models.build_model(self.config, device="meta").to_empty(device=device).eval()
        # A BERT may have been saved without its sentence head, which filling masks does not use.
        models.load_weights(model, self.source.weights(), fresh=("sentence_head.",))
        models.use_fast_cpu_linear(model)
        return model
