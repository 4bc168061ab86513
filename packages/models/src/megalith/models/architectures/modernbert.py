"""ModernBERT: a pre-norm encoder with rotary positions and a gated MLP, most of whose layers attend locally."""

from collections.abc import Sequence
from typing import Any, ClassVar

from ..config import BertConfig, HeadConfig
from ..config.limits import departures
from ..tensors.lazy import Tensors
from ..tensors.renaming import concatenate, rename
from .common.base import Architecture, Settings, common_keys, our_activation, their_activation
from .common.heads import TASKS
from .common.local_layers import local_departures, local_fields, local_rotary, local_settings
from .common.names import Names, regroup_qkv, within
from .common.rope import rope_departures


class ModernBert(Architecture[BertConfig]):
    """Converts ModernBERT's config and weight names to and from Hugging Face's."""

    name, model_type, task = "ModernBert", "modernbert", "ForMaskedLM"
    kind: ClassVar[Settings] = {"family": "bert", "norm_position": "pre", "positions": "rotary"}
    form: ClassVar[Settings] = {
        "norm": "layernorm",
        "gated": True,
        "first_norm": False,
        "token_types": 0,
        "scale_attention": True,
        "rotary_fraction": 1.0,
    }
    keys = (
        *(
            row
            for row in common_keys((22, 768, 12, 1152, 50368), positions=8192, activation="gelu", tied=True)
            if row[1] != "activation"
        ),
        ("hidden_activation", "activation", "gelu"),
        ("norm_eps", "norm_epsilon", 1e-5),
        ("norm_bias", "norm_bias", False),
        ("attention_bias", "bias", False),
        ("mlp_bias", "bias", False),
        ("classifier_bias", "head_bias", False),
        ("decoder_bias", "output_bias", True),
        ("classifier_pooling", "classifier_pooling", "cls"),
        ("attention_dropout", "attention_dropout", 0.0),
        ("mlp_dropout", "ffn_dropout", 0.0),
        ("embedding_dropout", "embedding_dropout", 0.0),
    )
    expresses = (
        "rotary_scaling",
        "window",
        "window_pattern",
        "local_rotary",
        "norms_embeddings",
        "head_activation",
    )
    prefix, tied_head = "model.", "token_head.vocabulary.weight"
    heads = tuple(TASKS)
    poolings = ("mean",)
    splits_qkv = False
    joined_layers = ("mlp.gate", "mlp.up")

    def names(self, config: BertConfig) -> Names:
        block = [
            ("attention_norm", "attn_norm"),
            ("attention.qkv", "attn.Wqkv"),
            ("attention.output", "attn.Wo"),
            ("mlp.gate_up", "mlp.Wi"),
            ("mlp.down", "mlp.Wo"),
        ]
        return [
            ("embedding", "model.embeddings.tok_embeddings"),
            ("encoder.embedding_norm", "model.embeddings.norm"),
            *within("encoder.blocks.*", "model.layers.*", *block),
            ("encoder.norm", "model.final_norm"),
            ("token_head.layers.0", "head.dense"),
            ("token_head.norm", "head.norm"),
            ("token_head.vocabulary", "decoder"),
        ]

    def head(self, config: BertConfig, kind: Any, labels: Sequence[str]) -> HeadConfig:
        pooler, pooling = config.token_head_activation, config.pooling_of(kind)
        return HeadConfig(kind=kind, labels=tuple(labels), pooler=pooler, norm=True, pooling=pooling)

    def head_names(self, head: HeadConfig) -> Names:
        return [("head.pooler", "head.dense"), ("head.norm", "head.norm"), ("head.output", "classifier")]

    def departures(self, config: BertConfig) -> list[str]:
        heads = config.num_heads
        found = departures(config, **self.form, norms_embeddings=True)
        found += departures(config, kv_heads=heads, head_width=config.hidden_size / heads)
        if not config.head:
            found += departures(config, token_head_layers=(0, 1), sentence_head_layers=0)
        return found + rope_departures(config) + local_departures(config)

    def to_config(self, settings: Settings, stored: Tensors) -> BertConfig:
        if settings.get("mlp_bias", False) != settings.get("attention_bias", False):
            raise ValueError("models whose attention_bias and mlp_bias differ are not supported")
        fields = self.fields(settings, **self.form, embedding_norm=True, hidden_dropout=0.0)
        base, scaling = settings.get("global_rope_theta", 160_000), settings.get("rope_scaling") or {}
        period = settings.get("global_attn_every_n_layers", 3)
        fields |= local_fields(
            settings,
            fields,
            window=settings.get("local_attention", 128) // 2 + 1,
            is_local=[number % period > 0 for number in range(fields["num_layers"])],
            global_rope={"rope_theta": base, **scaling},
            local_rope={"rope_theta": settings.get("local_rope_theta", 10_000) or base, **scaling},
        )
        activation = our_activation(settings.get("classifier_activation", "gelu"))
        return BertConfig(
            **fields,
            head_activation=None if activation == "gelu" else activation,
            sentence_head_layers=0,
            token_head_layers=int(not stored or "head.dense.weight" in stored),
        )

    def class_name(self, config: BertConfig) -> str:
        return super().class_name(config) if config.head or config.token_head_layers else f"{self.name}Model"

    def to_settings(self, config: BertConfig) -> dict[str, object]:
        pattern = config.window_pattern if config.window else "G"
        pooling = config.classifier_pooling
        if config.head and config.head.kind not in ("tagging", "spans"):
            pooling = "mean" if config.head.pooling == "mean" else "cls"
        return {
            **super().to_settings(config),
            **local_settings(config),
            **({"global_attn_every_n_layers": len(pattern)} if pattern.rstrip("L") == "G" else {}),
            "local_attention": 2 * (config.window - 1) if config.window else 128,
            "global_rope_theta": float(config.rotary_base),
            "local_rope_theta": float(local_rotary(config).base),
            "embedding_dropout": config.hidden_dropout
            if config.embedding_dropout is None
            else config.embedding_dropout,
            "classifier_activation": their_activation(config.token_head_activation),
            "classifier_pooling": pooling,
            "classifier_dropout": config.head.dropout if config.head else 0.0,
            # Their defaults are those of the published vocabulary, and lie outside a smaller one.
            **dict.fromkeys(("cls_token_id", "sep_token_id")),
        }

    def read(self, config: BertConfig, stored: Tensors) -> Tensors:
        """Returns our tensors. `Wqkv` has all of Q, then K, then V, and `Wi` has the gate and then the up matrix."""
        tensors = regroup_qkv(super().read(config, stored), 3, config.num_heads)
        for name in [name for name in tensors if ".mlp.gate_up." in name]:
            both = tensors.pop(name)
            half = both.shape[0] // 2
            tensors[name.replace("gate_up", "gate")] = both.rows(0, half)
            tensors[name.replace("gate_up", "up")] = both.rows(half, both.shape[0])
        return rename(tensors, [(r"^token_head\.", None)] * bool(config.head))

    def adapt(self, config: BertConfig, tensors: Tensors) -> None:
        """Reorders `qkv`, and joins each MLP's gate and up matrices."""
        tensors |= regroup_qkv(tensors, config.num_heads, 3)
        for name in [name for name in tensors if ".mlp.gate." in name]:
            halves = [tensors.pop(name), tensors.pop(name.replace(".gate.", ".up."))]
            tensors[name.replace(".gate.", ".gate_up.")] = concatenate(halves)
