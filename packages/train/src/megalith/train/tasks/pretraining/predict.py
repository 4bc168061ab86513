"""What `predict` does with a pretrained model as it is: a GPT continues a text, and a BERT fills its masks."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.predict_job import Decoding, Prediction, PredictJob
from megalith.train.tasks.shared.generation_job import GenerationJob
from megalith.train.tasks.shared.text_inputs import (
    INPUT_COLUMNS,
    build_prompts,
    check_plain_texts,
    over_long,
    read_text_inputs,
)

_DEFAULT_BATCH_SIZE = 32


class TextContinuation(GenerationJob):
    """Continues each text with a GPT."""

    expects_end = False

    @classmethod
    def offer(cls, model: OpenedModel, options: Mapping[str, Any]) -> Offer | None:
        """Offers to serve any GPT that has no task's head."""
        return (
            Offer(Match.MODEL, "a GPT that continues text", (), INPUT_COLUMNS) if model.is_causal_lm else None
        )


class MaskFilling(PredictJob):
    """Replaces each mask token in a text with the token that a BERT finds likeliest."""

    @classmethod
    def offer(cls, model: OpenedModel, options: Mapping[str, Any]) -> Offer | None:
        """Offers to serve any encoder that has no task's head."""
        if model.head or model.config.has_decoder:
            return None
        return Offer(Match.MODEL, "a BERT that fills masks", (), INPUT_COLUMNS)

    def read(self, file: str, columns: Mapping[str, str], header: bool | None) -> Sequence[str]:
        """Returns the file's lines, or a table's column of inputs."""
        return read_text_inputs(file, columns, header)

    def predict(self, inputs: Sequence[Any], runner: BatchRunner, decoding: Decoding) -> list[Prediction]:
        """Returns each text with its masks filled. The rest keeps its spelling."""
        prompts = self._encode(inputs)
        vocab_size = self.model.tokenizer.vocab_size

        def likeliest_tokens(rows: np.ndarray) -> list[list[int]]:
            tokens = pad_sequence([torch.tensor(prompts[row]) for row in rows], batch_first=True)
            lengths = torch.tensor([len(prompts[row]) for row in rows])
            logits = runner.model.logits(tokens.to(runner.device), lengths.to(runner.device))
            return logits[..., :vocab_size].argmax(-1).tolist()

        runner = runner.with_default_batch_size(_DEFAULT_BATCH_SIZE)
        guesses = runner.map_rows(likeliest_tokens, [len(prompt) for prompt in prompts])
        return [
            {"input": text, "pred": self._fill(text, prompt, guess)}
            for text, prompt, guess in zip(inputs, prompts, guesses, strict=True)
        ]

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Returns each text's prompt. Raises if one is too long, or if no text has a mask."""
        check_plain_texts(texts)
        tokenizer, form = self.model.tokenizer, self.model.prompts
        encoded = tokenizer.encode_batch(texts, allow_special=True)
        if long := over_long(encoded, form):
            raise TrainError(
                f"input {long[0]} is longer than the model's {form.max_length} tokens; split it."
            )
        if not any(tokenizer.mask_id in ids for ids in encoded):
            raise TrainError(
                f"BERT fills masks, and the input has none; put {self._mask_token()} where a word should go."
            )
        return build_prompts(encoded, form, tokenizer)

    def _fill(self, text: str, prompt: list[int], guesses: list[int]) -> str:
        """Returns the text with each mask replaced by the token that the model guessed there."""
        tokenizer = self.model.tokenizer
        words = [
            tokenizer.decode([guesses[position]], skip_special=False).strip().removeprefix("##")
            for position, token in enumerate(prompt)
            if token == tokenizer.mask_id
        ]
        start, *after_each_mask = text.split(self._mask_token())
        return start + "".join(word + after for word, after in zip(words, after_each_mask, strict=True))

    def _mask_token(self) -> str:
        tokenizer = self.model.tokenizer
        assert tokenizer.mask_id is not None
        return str(tokenizer.id_to_token(tokenizer.mask_id))
