"""DistilBERT: Google's BERT with no token types and no sentence head."""

from collections.abc import Sequence
from typing import Any, ClassVar

from ..config import BertConfig, HeadConfig
from ..config.limits import departures
from ..tensors.lazy import Tensors
from .bert import Bert, encoder_departures
from .common.base import Settings
from .common.names import Names, within

_EPSILON = 1e-12


class DistilBert(Bert):
    """Converts DistilBERT's config and weight names to and from Hugging Face's."""

    name, model_type = "DistilBert", "distilbert"
    keys = (
        ("n_layers", "num_layers", 6),
        ("dim", "hidden_size", 768),
        ("n_heads", "num_heads", 12),
        ("hidden_dim", "ffn_size", 3072),
        ("vocab_size", "vocab_size", 30522),
        ("max_position_embeddings", "max_positions", 512),
        ("activation", "activation", "gelu"),
        ("tie_word_embeddings", "tie_embeddings", True),
        ("initializer_range", "init_std", 0.02),
        ("dropout", "hidden_dropout", 0.1),
        ("attention_dropout", "attention_dropout", 0.1),
    )
    aliases: ClassVar[Settings] = {
        "hidden_size": "dim",
        "num_attention_heads": "n_heads",
        "num_hidden_layers": "n_layers",
    }
    prefix, pooler = "distilbert.", "relu"
    second_bias, lacks = "vocab_projector.bias", ("pooler.",)
    pooled_names: ClassVar[Names] = [("head.pooler", "pre_classifier"), ("head.output", "classifier")]

    def names(self, config: BertConfig) -> Names:
        block = [
            *((f"attention.{part}", f"attention.{part}_lin") for part in "qkv"),
            ("attention.output", "attention.out_lin"),
            ("attention_norm", "sa_layer_norm"),
            ("mlp.up", "ffn.lin1"),
            ("mlp.down", "ffn.lin2"),
            ("mlp_norm", "output_layer_norm"),
        ]
        return [
            ("embedding", "distilbert.embeddings.word_embeddings"),
            ("encoder.position_embedding", "distilbert.embeddings.position_embeddings"),
            ("encoder.norm", "distilbert.embeddings.LayerNorm"),
            *within("encoder.blocks.*", "distilbert.transformer.layer.*", *block),
            ("token_head.layers.0", "vocab_transform"),
            ("token_head.norm", "vocab_layer_norm"),
            ("token_head.vocabulary", "vocab_projector"),
        ]

    def head(self, config: BertConfig, kind: Any, labels: Sequence[str]) -> HeadConfig:
        head = super().head(config, kind, labels)
        return head.model_copy(update={"dropout": 0.2 if head.pooler else 0.1})

    def departures(self, config: BertConfig) -> list[str]:
        found = encoder_departures(config) + departures(config, token_types=0, norm_epsilon=_EPSILON)
        return found + self.head_departures(config, sentence_head_layers=0)

    def to_config(self, settings: Settings, stored: Tensors) -> BertConfig:
        return (
            super()
            .to_config(settings, stored)
            .model_copy(update={"token_types": 0, "norm_epsilon": _EPSILON})
        )

    def to_settings(self, config: BertConfig) -> dict[str, object]:
        settings = super().to_settings(config)
        return {
            key: settings[key] for key in settings if key not in ("type_vocab_size", "classifier_dropout")
        }

    def adapt(self, config: BertConfig, tensors: Tensors) -> None:
        """Changes nothing, since DistilBERT has no token types."""
