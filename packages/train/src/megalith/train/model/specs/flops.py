"""The arithmetic that a step of our models needs."""

from collections.abc import Mapping

import numpy as np

from megalith.models import GptConfig, ModelConfig, T5Config

WORK = ("padded", "real", "pairs", "predicted", "padded_targets", "real_targets", "target_pairs")


def token_counts(batch: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Padded and real tokens, predictions, and the query-key pairs of each kind of attention."""
    lengths, labels = np.asarray(batch["lengths"]).astype(np.int64), np.asarray(batch["labels"])
    predicted, is_pair = (labels >= 0).reshape(len(labels), -1).sum(1), "decoder_tokens" in batch
    return {
        "padded": np.asarray(batch["tokens"]).size,
        "real": int(lengths.sum()),
        "pairs": int(lengths @ lengths),
        "predicted": int(predicted.sum()),
        "padded_targets": labels.size * is_pair,
        "real_targets": int(predicted.sum()) * is_pair,
        "target_pairs": int(predicted @ (predicted + lengths)) * is_pair,
    }


def step_flops(model: ModelConfig, counts: Mapping[str, float]) -> float:
    """6 for each weight that a real token meets, and 12 x width for each pair; recomputation is not counted."""
    hidden, width = model.hidden_size, model.num_heads * model.head_width
    queries, keys = 2 * hidden * width, 2 * hidden * model.kv_heads * model.head_width
    mlp = (2 + model.gated) * hidden * model.ffn_width
    weights = model.num_layers * (queries + keys + mlp) * counts["real"]
    weights += 0 if getattr(model, "head", None) else hidden * (model.vocab_size or 0) * counts["predicted"]
    pairs = model.num_layers * counts["pairs"]
    if isinstance(model, T5Config):
        weights += model.decoder_layers * (
            (2 * queries + keys + mlp) * counts["real_targets"] + keys * counts["real"]
        )
        pairs += model.decoder_layers * counts["target_pairs"]
    elif isinstance(model, GptConfig) and (moe := model.moe):
        visits = moe.top_k if moe.router == "topk" else moe.capacity_factor or 1
        widths = visits * model.expert_width + (moe.shared_size or 0)
        weights += len(model.expert_layers) * (widths / model.ffn_width - 1) * mlp * counts["real"]
    return 6 * weights + 12 * width * pairs
