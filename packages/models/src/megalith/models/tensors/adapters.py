"""Low-rank updates among a model's weights: `X.lora_a` [rank, in] and `X.lora_b` [out, rank], beside `X.weight`."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING

from .accounting import derived
from .lazy import LazyTensor, LazyWeights, as_lazy

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_FACTORS = (".lora_a", ".lora_b")
"""How their names end."""


def merge_adapters(weights: Mapping[str, "Tensor"], scale: float) -> LazyWeights:
    """Returns the weights of the model without adapters. Each adapted matrix gains scale x BA when it is read."""
    tensors = dict(as_lazy(weights))
    for layer in adapted_layers(tensors):
        a, b = (tensors.pop(layer + factor) for factor in ADAPTER_FACTORS)
        tensors[f"{layer}.weight"] = updated(tensors[f"{layer}.weight"], a, b, scale)
    return LazyWeights(tensors)


def adapted_layers(tensors: Mapping[str, object]) -> list[str]:
    """Returns the names of the layers that have LoRA factors."""
    return [name.removesuffix(".lora_a") for name in tensors if name.endswith(".lora_a")]


def updated(weight: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float) -> LazyTensor:
    """Returns weight + scale x BA in fp32, since half precision would round much of an update away."""
    return derived(weight.then(partial(_add_product, a, b, scale)), a, b)


def _add_product(a: LazyTensor, b: LazyTensor, scale: float, weight: "Tensor") -> "Tensor":
    return weight.float().addmm(b.read().float(), a.read().float(), alpha=scale)
