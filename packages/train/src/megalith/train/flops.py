"""The arithmetic that a step needs, and what a GPU could do: their ratio over time is the MFU."""

from collections import Counter
from collections.abc import Iterable, Mapping

import numpy as np
import torch

from megalith.models import GptConfig, ModelConfig, T5Config

# Dense half-precision TFLOP/s with fp32 accumulation, from the data sheets. The first name that fits counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "V100-SXM": 125,
}


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def peak_flops(device: torch.device, count: int = 1) -> float | None:
    """None for a card that is not known."""
    card = device_name(device)
    return next((count * peak * 1e12 for name, peak in _PEAKS.items() if name in card), None)


def token_counts(batches: Iterable[Mapping[str, np.ndarray]]) -> Counter[str]:
    """Padded and real tokens, predictions, and the query-key pairs of each kind of attention."""
    counts: Counter[str] = Counter()
    for batch in batches:
        lengths, predicted = batch["lengths"].astype(np.int64), (batch["labels"] >= 0).sum(1)
        is_pair = "decoder_tokens" in batch
        counts.update(
            padded=batch["tokens"].size,
            real=int(lengths.sum()),
            pairs=int(lengths @ lengths),
            predicted=int(predicted.sum()),
            padded_targets=batch["labels"].size * is_pair,
            real_targets=int(predicted.sum()) * is_pair,
            target_pairs=int(predicted @ (predicted + lengths)) * is_pair,
        )
    return counts


def step_flops(model: ModelConfig, counts: Mapping[str, float]) -> float:
    """6 for each weight that a real token meets, and 12 x width for each pair; recomputation is not counted."""
    hidden, width = model.hidden_size, model.num_heads * model.head_width
    queries, keys = 2 * hidden * width, 2 * hidden * model.kv_heads * model.head_width
    mlp = (2 + model.gated) * hidden * model.ffn_width
    weights = model.num_layers * (queries + keys + mlp) * counts["real"]
    weights += hidden * (model.vocab_size or 0) * counts["predicted"]
    pairs = model.num_layers * counts["pairs"]
    if isinstance(model, T5Config):
        weights += model.decoder_layers * (
            (2 * queries + keys + mlp) * counts["real_targets"] + keys * counts["real"]
        )
        pairs += model.decoder_layers * counts["target_pairs"]
    elif isinstance(model, GptConfig) and (moe := model.moe):
        visits = moe.top_k if moe.router == "topk" else moe.capacity_factor or 1
        weights += model.num_layers // moe.every * (visits - 1) * mlp * counts["real"]
    return 6 * weights + 12 * width * pairs
