"""What the decoders with experts share. Transformers stores each expert apart, and holds them stacked."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, ClassVar

from ...config import GptConfig, MoeConfig
from ...formats.stored import departures
from ...tensors.accounting import derived
from ...tensors.lazy import LazyTensor, Tensors
from ..llama import Decoder
from .base import Settings

if TYPE_CHECKING:
    from torch import Tensor

_ONE_EXPERT = re.compile(r"(.*\.mlp\.experts)\.(\d+)\.(\w+\.weight)")
_STACKED = re.compile(r"(.*\.mlp\.experts)\.(\w+\.weight)")
_PLAIN_ROUTER = {
    "router": "topk",
    "scores": "softmax",
    "gate_scale": 1,
    "capacity_factor": None,
    "bias_rate": None,
}
_PLAIN_EXPERTS = {"shared_size": None, "shared_gate": False, "residual_network": False}


class SparseDecoder(Decoder):
    moe_form: ClassVar[Settings] = _PLAIN_ROUTER | _PLAIN_EXPERTS
    expresses = (*Decoder.expresses, "moe")

    def block_names(self) -> list[tuple[str, str]]:
        experts = [(f"mlp.experts.*.{part}", f"mlp.experts.*.{part}_proj") for part in ("gate", "up", "down")]
        return [("mlp.router", "mlp.gate"), *experts, *super().block_names()]

    def moe_departures(self, config: GptConfig, moe: MoeConfig) -> list[str]:
        return []

    def departures(self, config: GptConfig) -> list[str]:
        if config.moe is None:
            return [*super().departures(config), "it has no experts"]
        fixed = [f"moe.{text}" for text in departures(config.moe, **self.moe_form)]
        return super().departures(config) + fixed + self.moe_departures(config, config.moe)

    def read(self, config: GptConfig, stored: Tensors) -> Tensors:
        tensors: Tensors = {}
        apart: dict[str, dict[int, LazyTensor]] = defaultdict(dict)
        for name, tensor in super().read(config, stored).items():
            if found := _ONE_EXPERT.fullmatch(name):
                apart[f"{found[1]}.{found[3]}"][int(found[2])] = tensor
            elif name.endswith(".experts.gate_up_proj"):
                experts, both, width = tensor.shape
                for half, part in enumerate(("gate", "up")):
                    tensors[name.replace("gate_up_proj", f"{part}.weight")] = tensor.then(
                        partial(_half, half), (experts, both // 2, width)
                    )
            else:
                tensors[name.replace(".experts.down_proj", ".experts.down.weight")] = tensor
        for name, parts in apart.items():
            if len({part.shape for part in parts.values()}) > 1:
                raise ValueError(f"the experts' {name} differ in shape")
            ordered = [parts[number] for number in sorted(parts)]
            stacked = LazyTensor((len(ordered), *ordered[0].shape), partial(_stack, ordered))
            tensors[name] = derived(stacked, *ordered)
        return tensors

    def adapt(self, config: GptConfig, tensors: Tensors) -> None:
        read_whole = lru_cache(maxsize=1)(lambda stacked: stacked.read())  # Its experts are written in a row.
        for found in [*filter(None, map(_STACKED.fullmatch, tensors))]:
            stacked = tensors.pop(found[0])
            for number in range(stacked.shape[0]):
                expert = LazyTensor(stacked.shape[1:], partial(_one, read_whole, stacked, number))
                tensors[f"{found[1]}.{number}.{found[2]}"] = derived(expert, stacked)


def balance_weight(settings: Settings, top_k: int, layers: int) -> float:
    """There, the loss counts only on request. It is a mean over the layers, and is top_k at an even load."""
    weight = settings.get("router_aux_loss_coef", 0.001) if settings.get("output_router_logits") else 0
    return weight * top_k / layers


def placement(layers: list[int], total: int) -> dict[str, Any]:
    """The fields of `moe` that give these blocks experts."""
    return {"every": 1} if len(layers) == total else {"layers": layers}


def _half(half: int, both: "Tensor") -> "Tensor":
    return both.chunk(2, dim=1)[half]


def _stack(parts: list[LazyTensor]) -> "Tensor":
    first = parts[0].read()
    stacked = first.new_empty(len(parts), *first.shape)
    for place, part in zip(stacked, parts, strict=True):
        place.copy_(part.read())
    return stacked


def _one(read_whole: Callable[[LazyTensor], "Tensor"], stacked: LazyTensor, number: int) -> "Tensor":
    return read_whole(stacked)[number]
