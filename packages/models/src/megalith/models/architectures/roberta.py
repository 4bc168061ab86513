"""RoBERTa and XLM-R: Google's BERT with no sentence head, whose positions start after the padding's id."""

import re
from typing import ClassVar

from ..config import BertConfig
from ..config.limits import require
from ..tensors.accounting import without_first_rows
from ..tensors.lazy import Tensors
from ..tensors.renaming import concatenate, zeros
from .bert import Bert, encoder_departures, encoder_keys
from .common.base import Settings
from .common.names import Names

_POSITIONS, _SKIPPED = "encoder.position_embedding.weight", 2


class Roberta(Bert):
    """Converts RoBERTa's config and weight names to and from Hugging Face's."""

    name, model_type = "Roberta", "roberta"
    keys = encoder_keys((12, 768, 12, 3072, 50265), positions=512)
    prefix, second_bias = "roberta.", "lm_head.decoder.bias"
    fixed_settings: ClassVar[Settings] = {"pad_token_id": _SKIPPED - 1}
    pooled_names: ClassVar[Names] = [
        ("head.pooler", "classifier.dense"),
        ("head.output", "classifier.out_proj"),
    ]

    def names(self, config: BertConfig) -> Names:
        head = [
            ("token_head.layers.0", "lm_head.dense"),
            ("token_head.norm", "lm_head.layer_norm"),
            ("token_head.vocabulary", "lm_head.decoder"),
            ("token_head.vocabulary.bias", "lm_head.bias"),
        ]
        return [
            *head,
            *((ours, re.sub(r"^bert\.", self.prefix, theirs)) for ours, theirs in super().names(config)),
        ]

    def departures(self, config: BertConfig) -> list[str]:
        return encoder_departures(config) + self.head_departures(
            config, sentence_head_layers=0, activation="gelu"
        )

    def to_config(self, settings: Settings, stored: Tensors) -> BertConfig:
        require(settings, **self.fixed_settings, hidden_act="gelu")
        config = super().to_config(settings, stored)
        return config.model_copy(update={"max_positions": config.max_positions - _SKIPPED})

    def to_settings(self, config: BertConfig) -> dict[str, object]:
        return super().to_settings(config) | {"max_position_embeddings": config.max_positions + _SKIPPED}

    def read(self, config: BertConfig, stored: Tensors) -> Tensors:
        tensors = super().read(config.model_copy(update={"sentence_head_layers": 0}), stored)
        if table := tensors.get(_POSITIONS):
            tensors[_POSITIONS] = without_first_rows(table, _SKIPPED)
        return tensors

    def adapt(self, config: BertConfig, tensors: Tensors) -> None:
        """Adapts the tensors as for BERT, and puts rows of zeros before RoBERTa's first position."""
        super().adapt(config, tensors)
        tensors[_POSITIONS] = concatenate([zeros(_SKIPPED, config.hidden_size), tensors[_POSITIONS]])


class XlmRoberta(Roberta):
    """Converts XLM-R, which is RoBERTa under another name and with another default vocabulary size."""

    name, model_type = "XLMRoberta", "xlm-roberta"
    keys = encoder_keys((12, 768, 12, 3072, 30522), positions=512)
