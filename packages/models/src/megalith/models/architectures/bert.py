"""Google's BERT, with a norm after each residual add."""

from collections.abc import Sequence
from typing import Any, ClassVar

from ..config import BertConfig, HeadConfig, ModelConfig
from ..config.limits import departures, require
from ..tensors.lazy import Tensors
from ..tensors.renaming import Rules, rename, zeros
from .common.base import Architecture, Keys, Settings, classic_departures, common_keys, our_activation
from .common.heads import TASKS, has_task_head
from .common.names import Names, within


def encoder_keys(sizes: Sequence[int], positions: int) -> Keys:
    """Returns the keys of an encoder like BERT, with these defaults. `sizes` are as for `common_keys`."""
    return (
        *common_keys(sizes, positions=positions, activation="gelu", tied=True),
        ("type_vocab_size", "token_types", 2),
        ("layer_norm_eps", "norm_epsilon", 1e-12),
        ("hidden_dropout_prob", "hidden_dropout", 0.1),
        ("attention_probs_dropout_prob", "attention_dropout", 0.1),
    )


class Bert(Architecture[BertConfig]):
    """Converts BERT with any of its heads. Most other encoders are subclasses."""

    name, model_type = "Bert", "bert"
    kind: ClassVar[Settings] = {"family": "bert", "norm_position": "post", "positions": "learned"}
    keys = encoder_keys((12, 768, 12, 3072, 30522), positions=512)
    prefix, tied_head = "bert.", "token_head.vocabulary.weight"
    second_bias = "cls.predictions.decoder.bias"
    heads = tuple(TASKS)
    pooler: Any = "tanh"
    pooled_names: ClassVar[Names] = [("head.pooler", "bert.pooler.dense"), ("head.output", "classifier")]
    lacks: tuple[str, ...] = ()  # Our modules that this architecture has no place for.
    cleanup: Rules = (
        (r"\.gamma$", ".weight"),
        (r"\.beta$", ".bias"),
    )

    def names(self, config: BertConfig) -> Names:
        block = [
            *((f"attention.{part[0]}", f"attention.self.{part}") for part in ("query", "key", "value")),
            ("attention.output", "attention.output.dense"),
            ("attention_norm", "attention.output.LayerNorm"),
            ("mlp.up", "intermediate.dense"),
            ("mlp.down", "output.dense"),
            ("mlp_norm", "output.LayerNorm"),
        ]
        return [
            ("embedding", "bert.embeddings.word_embeddings"),
            ("type_embedding", "bert.embeddings.token_type_embeddings"),
            ("encoder.position_embedding", "bert.embeddings.position_embeddings"),
            ("encoder.norm", "bert.embeddings.LayerNorm"),
            *within("encoder.blocks.*", "bert.encoder.layer.*", *block),
            ("token_head.layers.0", "cls.predictions.transform.dense"),
            ("token_head.norm", "cls.predictions.transform.LayerNorm"),
            ("token_head.vocabulary", "cls.predictions.decoder"),
            ("token_head.vocabulary.bias", "cls.predictions.bias"),
            ("pooler" if config.pooler_name == "pooler" else "sentence_head.layers.0", "bert.pooler.dense"),
            ("sentence_head.layers.1", "cls.seq_relationship"),
        ]

    def head(self, config: BertConfig, kind: Any, labels: Sequence[str]) -> HeadConfig:
        pooler = None if kind in ("tagging", "spans") else self.pooler
        dropout = 0 if kind == "spans" else config.hidden_dropout
        return HeadConfig(
            kind=kind, labels=tuple(labels), pooler=pooler, dropout=dropout, pooling=config.pooling_of(kind)
        )

    def head_names(self, head: HeadConfig) -> Names:
        return (
            self.pooled_names
            if head.pooler
            else [("head.output", "qa_outputs" if head.kind == "spans" else "classifier")]
        )

    def departures(self, config: BertConfig) -> list[str]:
        return encoder_departures(config) + self.head_departures(config, sentence_head_layers=(0, 2))

    def head_departures(self, config: BertConfig, **allowed: object) -> list[str]:
        """Returns what the architecture cannot express of the pretraining heads."""
        return [] if config.head else departures(config, token_head_layers=(0, 1), **allowed)

    def to_config(self, settings: Settings, stored: Tensors) -> BertConfig:
        require(settings, position_embedding_type="absolute", is_decoder=False)
        activation = our_activation(settings.get("hidden_act", "gelu"))
        if self.kind["norm_position"] == "pre" and not activation.startswith("gelu"):
            require(settings, hidden_act="gelu")  # The head of a pre-norm BERT has no other.
        fields = self.fields(settings, scaled_init=False)
        has_head = "cls.seq_relationship.weight" in stored
        predicts = not stored or any(
            name.startswith(("cls.predictions.", "lm_head.", "vocab_")) for name in stored
        )
        has_pooler = any(name.removeprefix(self.prefix) == "pooler.dense.weight" for name in stored)
        return BertConfig(
            **fields,
            sentence_head_layers=2 if has_head else 0,
            token_head_layers=int(predicts),
            pooler=has_pooler and not has_head and not has_task_head(stored),
        )

    def class_name(self, config: BertConfig) -> str:
        if config.head:
            return super().class_name(config)
        if not config.token_head_layers:
            return f"{self.name}Model"
        return self.name + ("ForPreTraining" if config.sentence_head_layers else "ForMaskedLM")

    def to_settings(self, config: BertConfig) -> dict[str, object]:
        dropout = {"classifier_dropout": config.head.dropout} if config.head else {}
        return super().to_settings(config) | {"type_vocab_size": config.token_types or 2} | dropout

    def read(self, config: BertConfig, stored: Tensors) -> Tensors:
        if self.second_bias in stored:  # The logits use this one, if the two differ.
            stored = rename(stored, [(r"^(cls\.predictions|lm_head)\.bias$", None)])
        unused = [] if config.sentence_head_layers and not config.head else [(r"^sentence_head\.", None)]
        return rename(super().read(config, stored), unused + [(r"^token_head\.", None)] * bool(config.head))

    def export(self, config: BertConfig, tensors: Tensors) -> Tensors:
        lacks = self.lacks if config.pooler_name == "pooler" else (*self.lacks, "pooler.")
        return super().export(config, {name: tensors[name] for name in tensors if not name.startswith(lacks)})

    def adapt(self, config: BertConfig, tensors: Tensors) -> None:
        """Adds the token type embedding, and the second copy of the output bias, where transformers needs them."""
        tensors.setdefault("type_embedding.weight", zeros(2, config.hidden_size))
        if (
            not config.tie_embeddings and "token_head.vocabulary.bias" in tensors
        ):  # Untied, the bias is two parameters there.
            tensors[self.second_bias] = tensors["token_head.vocabulary.bias"]


def encoder_departures(config: ModelConfig, positions: str = "learned") -> list[str]:
    """Returns how the model's blocks differ from BERT's."""
    return classic_departures(config, positions) + departures(config, scale_attention=True)
