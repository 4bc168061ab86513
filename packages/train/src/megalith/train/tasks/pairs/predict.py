"""Writes a target for each source with a T5."""

from collections.abc import Mapping, Sequence
from typing import Any

from megalith.train.interfaces.offer import Match, Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.pairs.pair_format import PairFormat
from megalith.train.tasks.shared.generation_job import GenerationJob
from megalith.train.tasks.shared.text_inputs import INPUT_COLUMNS, build_prompts, check_plain_texts


class PairPrediction(GenerationJob):
    """Reads, cuts and wraps each source as the model's training did, and generates its target."""

    @classmethod
    def offer(cls, model: OpenedModel, options: Mapping[str, Any]) -> Offer | None:
        """Offers to serve any encoder-decoder model."""
        if not (model.writes_text and model.config.has_encoder):
            return None
        return Offer(Match.MODEL, "a T5", (), (*INPUT_COLUMNS, "ignore"))

    def read(self, file: str, columns: Mapping[str, str], header: bool | None) -> Sequence[Any]:
        """Returns the sources by training's column or template, unless the options say how to read the file."""
        named = {role: name for role, name in columns.items() if role != "ignore"}
        if not named and header is None:
            form = PairFormat.like_training(self.model.identity, file).with_options(columns)
            if form.source_template or (form.source and form.has_sources(file)):
                return [source for (source,) in form.read_table(file, ["source"])]
        return super().read(file, named, header)

    def encode(self, inputs: Sequence[Any]) -> list[list[int]]:
        """Returns the encoder's input for each source."""
        check_plain_texts(inputs)
        tokenizer, form = self.model.tokenizer, self.model.prompts
        encoded = tokenizer.encode_batch([text.strip() for text in inputs], allow_special=form.allow_special)
        return build_prompts(encoded, form, tokenizer)

    def row(self, given: Any, prompt: list[int], ids: list[int]) -> Prediction:
        """Returns the source with its target."""
        return {"input": given, "pred": self.model.tokenizer.decode(ids).strip()}
