"""Google's T5, in versions 1.0 and 1.1."""

from typing import ClassVar

from ..config import T5Config
from ..config.limits import departures
from ..tensors.accounting import are_equal
from ..tensors.lazy import Tensors
from .common.base import Architecture, Settings, our_activation, their_activation
from .common.names import Names, within


class T5(Architecture[T5Config]):
    """Converts T5's config and weight names to and from Hugging Face's."""

    name, task, model_type = "T5", "ForConditionalGeneration", "t5"
    kind: ClassVar[Settings] = {"family": "t5"}
    heads = ()
    keys = (
        ("is_encoder_decoder", None, None),
        ("num_layers", "num_layers", 6),
        ("num_decoder_layers", "num_decoder_layers", None),
        ("d_model", "hidden_size", 512),
        ("num_heads", "num_heads", 8),
        ("d_kv", "head_size", 64),
        ("d_ff", "ffn_size", 2048),
        ("vocab_size", "vocab_size", 32128),
        ("relative_attention_num_buckets", "relative_buckets", 32),
        ("relative_attention_max_distance", "relative_max_distance", 128),
        ("layer_norm_epsilon", "norm_epsilon", 1e-6),
        ("feed_forward_proj", None, None),
        ("dropout_rate", "hidden_dropout", 0.1),
    )
    aliases: ClassVar[Settings] = {
        "hidden_size": "d_model",
        "num_attention_heads": "num_heads",
        "num_hidden_layers": "num_layers",
        "head_dim": "d_kv",
    }
    embedding_copies = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
    # Early checkpoints hold this table, which nothing ever read.
    cleanup = ((r"cross_attention\.relative_attention_bias", None),)

    def names(self, config: T5Config) -> Names:
        ups = ("wi_1", "wi") if config.gated else ("wi", "wi_1")
        mlp = [("gate", "wi_0"), *(("up", theirs) for theirs in ups), ("down", "wo")]
        cross_attention = [
            ("cross_attention_norm", "layer.1.layer_norm"),
            *within("cross_attention", "layer.1.EncDecAttention", ("query", "q"), ("output", "o")),
        ]
        names = [("embedding", "shared"), ("token_head", "lm_head")]
        for stack, mlp_layer in ("encoder", "layer.1"), ("decoder", "layer.2"):
            block = [
                ("attention_norm", "layer.0.layer_norm"),
                *within("attention", "layer.0.SelfAttention", ("output", "o")),
                *(cross_attention if stack == "decoder" else ()),
                ("mlp_norm", f"{mlp_layer}.layer_norm"),
                *((f"mlp.{ours}", f"{mlp_layer}.DenseReluDense.{theirs}") for ours, theirs in mlp),
            ]
            names += [
                (f"{stack}.relative_bias", f"{stack}.block.0.layer.0.SelfAttention.relative_attention_bias"),
                *within(f"{stack}.blocks.*", f"{stack}.block.*", *block),
                (f"{stack}.norm", f"{stack}.final_layer_norm"),
            ]
        return names

    def departures(self, config: T5Config) -> list[str]:
        found = departures(config, positions="relative", norm="rmsnorm", norm_position="pre", bias=False)
        found += departures(config, output_bias=False, kv_heads=config.num_heads)
        return found + (departures(config, tie_embeddings=True) if config.scale_output else [])

    def to_config(self, settings: Settings, stored: Tensors) -> T5Config:
        projection = settings.get("feed_forward_proj", "relu")
        says_tied = settings.get("tie_word_embeddings") is not False
        scaled = settings.get("scale_decoder_outputs", says_tied)
        tied = says_tied or "lm_head.weight" not in stored
        fields = self.fields(settings, positions="relative", norm="rmsnorm", bias=False, output_bias=False)
        activation = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
        gated = settings.get("is_gated_act", projection.startswith("gated-"))
        fields.update(activation=our_activation(settings.get("dense_act_fn", activation)), gated=gated)
        fields.update(dict.fromkeys(("attention_dropout", "ffn_dropout"), fields["hidden_dropout"]))
        fields.update(scale_attention=False, final_dropout=True, tie_embeddings=tied, scale_output=scaled)
        starts = (settings.get(key) for key in ("decoder_start_token_id", "bos_token_id", "pad_token_id"))
        return T5Config(**fields, decoder_start_id=next((start for start in starts if start is not None), 0))

    def read(self, config: T5Config, stored: Tensors) -> Tensors:
        """Returns our tensors. Each stack and the head may have its own stored embedding, or use the shared one."""
        stored, names = dict(stored), self.embedding_copies
        if shared := next((stored[name] for name in ("shared.weight", *names) if name in stored), None):
            encoder, decoder = (stored.pop(name, shared) for name in names)
            if not are_equal(encoder, decoder):
                raise ValueError(
                    f"its {names[0]} and {names[1]} differ; only shared token embeddings are supported"
                )
            stored.setdefault("lm_head.weight", shared)
            stored["shared.weight"] = encoder
        return super().read(config, stored)

    def to_settings(self, config: T5Config) -> dict[str, object]:
        activation = their_activation(config.activation)
        # There, gated-gelu means the approximation, so the exact form goes by another of its names.
        gated = {"gelu_new": "gelu", "gelu": "gelu_python"}.get(activation, activation)
        return super().to_settings(config) | {
            "is_encoder_decoder": True,
            "num_decoder_layers": config.decoder_layers,
            "feed_forward_proj": f"gated-{gated}" if config.gated else activation,
            "tie_word_embeddings": config.scale_output,  # There, this one switch does both.
            "decoder_start_token_id": config.decoder_start_id,
        }

    def adapt(self, config: T5Config, tensors: Tensors) -> None:
        """Folds the attention scale into the queries, and gives an untied export its output matrix."""
        if config.scale_attention:  # There, scores are never scaled, so the queries are.
            for name in [name for name in tensors if name.endswith((".q.weight", ".query.weight"))]:
                tensors[name] = tensors[name].then(lambda weight: weight.float() * config.head_width**-0.5)
        if not config.scale_output:
            tensors.setdefault("token_head.weight", tensors["embedding.weight"])
