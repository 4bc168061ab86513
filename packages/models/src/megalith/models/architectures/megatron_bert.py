"""Megatron's BERT, which is Google's with a norm before each branch."""

import logging
from typing import ClassVar

from ..config import BertConfig
from ..config.limits import departures
from .bert import Bert, encoder_keys
from .common.base import Settings
from .common.names import Names, within


class MegatronBert(Bert):
    """Converts a pre-norm BERT's config and weight names to and from Hugging Face's MegatronBert."""

    name, model_type = "MegatronBert", "megatron-bert"
    kind: ClassVar[Settings] = {"family": "bert", "norm_position": "pre"}
    keys = encoder_keys((24, 1024, 16, 4096, 29056), positions=512)

    def names(self, config: BertConfig) -> Names:
        block = [("attention_norm", "attention.ln"), ("mlp_norm", "ln")]
        norms = [
            ("encoder.norm", "bert.encoder.ln"),
            *within("encoder.blocks.*", "bert.encoder.layer.*", *block),
        ]
        return [*norms, *super().names(config)]

    def departures(self, config: BertConfig) -> list[str]:
        return super().departures(config) + departures(config, activation=("gelu", "gelu_tanh"))

    def to_settings(self, config: BertConfig) -> dict[str, object]:
        if config.activation == "gelu_tanh" and not config.head:
            logging.getLogger(__name__).warning(
                "transformers' MegatronBert has one GELU for its blocks and its masked-token head, where this "
                "model has two forms. Hidden states are the same there, and masked-token logits differ slightly."
            )
        return super().to_settings(config)
