"""Counts the floating-point operations of a training step of our models."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache

import numpy as np

from megalith.models import Cost, LayerDescription, ModelConfig, block_cost

WORK = ("padded", "real", "pairs", "predicted", "padded_targets", "real_targets", "target_pairs")


def token_counts(batch: Mapping[str, np.ndarray]) -> dict[str, int]:
    """Returns a batch's numbers of padded and real tokens, of predictions, and of query-key pairs."""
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


@lru_cache(maxsize=8)
def layer_costs(model: ModelConfig) -> list[tuple[LayerDescription, Cost, int]]:
    """Returns each distinct layer of the model, what a token costs in it, and how many such layers there are."""
    return [(layer, block_cost(model, layer), count) for layer, count in Counter(model.layers()).items()]


def step_flops(model: ModelConfig, counts: Mapping[str, float]) -> float:
    """Returns the FLOPs of forward and backward for these `token_counts`, without any recomputation.

    A real token costs 6 for each weight that it meets, and a query-key pair 12 x the width of attention.
    """
    vocabulary = 0 if getattr(model, "head", None) else model.vocab_size or 0
    total = 6 * model.hidden_size * vocabulary * counts["predicted"]
    for layer, cost, count in layer_costs(model):
        tokens = counts["real_targets" if layer.cross_attention else "real"]
        pairs = counts["target_pairs" if layer.cross_attention else "pairs"]
        if layer.window and tokens:
            pairs = tokens * layer.visible_keys(pairs / tokens)
        weights = cost.weights * tokens + cost.encoder_weights * counts["real"]
        total += count * (6 * weights + 12 * cost.attention_width * pairs)
    return total
