"""The converters that decoders with experts share. Transformers saves each expert apart, and we stack them."""

import re
from collections import defaultdict
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import product
from typing import TYPE_CHECKING, Any, ClassVar

from ...config import GptConfig, MoeConfig
from ...config.limits import departures
from ...tensors.accounting import derived
from ...tensors.lazy import LazyTensor, Tensors
from ...tensors.renaming import zeros
from .base import Settings
from .decoder import Decoder

if TYPE_CHECKING:
    from torch import Tensor

_ONE_EXPERT = re.compile(r"(.*\.mlp\.experts)\.(\d+)\.(\w+\.weight)")
_STACKED = re.compile(r"(.*\.mlp\.experts)\.(\w+\.weight)")
_PLAIN_ROUTER = {
    "router": "topk",
    "scores": "softmax",
    "gate_scale": 1,
    "groups": 1,
    "capacity_factor": None,
    "bias_rate": None,
}
_PLAIN_EXPERTS = {"shared_size": None, "shared_gate": False, "residual_network": False}
_BIAS_RATE = 1e-3  # Megatron's, since transformers' configs have none.
_GROUP_SCORE_EXPERTS = 2


class SparseDecoder(Decoder):
    """Converts a decoder with experts. `moe_form` has the fields of `moe` that the architecture fixes."""

    moe_form: ClassVar[Settings] = _PLAIN_ROUTER | _PLAIN_EXPERTS
    expresses = (*Decoder.expresses, "moe")
    needs_experts = True

    def block_names(self) -> list[tuple[str, str]]:
        experts = [(f"mlp.experts.*.{part}", f"mlp.experts.*.{part}_proj") for part in ("gate", "up", "down")]
        return [("mlp.router", "mlp.gate"), *experts, *super().block_names()]

    def moe_departures(self, config: GptConfig, moe: MoeConfig) -> list[str]:
        """Returns a phrase for each further setting of the experts that the architecture cannot express."""
        return []

    def departures(self, config: GptConfig) -> list[str]:
        if config.moe is None:
            return super().departures(config) + ["it has no experts"] * self.needs_experts
        fixed = [f"moe.{text}" for text in departures(config.moe, **self.moe_form)]
        return super().departures(config) + fixed + self.moe_departures(config, config.moe)

    def read(self, config: GptConfig, stored: Tensors) -> Tensors:
        """Returns our tensors, from experts that are saved one by one or stacked with a joined gate and up matrix."""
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
        """Splits each stacked matrix into one for each expert."""
        read_whole = lru_cache(maxsize=1)(lambda stacked: stacked.read())  # Its experts are written in a row.
        for found in [*filter(None, map(_STACKED.fullmatch, tensors))]:
            stacked = tensors.pop(found[0])
            for number in range(stacked.shape[0]):
                expert = LazyTensor(stacked.shape[1:], partial(_one, read_whole, stacked, number))
                tensors[f"{found[1]}.{number}.{found[2]}"] = derived(expert, stacked)


class SigmoidSparseDecoder(SparseDecoder):
    """Has DeepSeek-V3's experts: sigmoid gates in groups, a balancing bias and a shared expert, after dense blocks."""

    moe_form: ClassVar[Settings] = {
        "router": "topk",
        "scores": "sigmoid",
        "capacity_factor": None,
        "shared_gate": False,
        "residual_network": False,
    }
    moe_defaults: ClassVar[Settings]  # Transformers' defaults for the keys in which the architectures differ.

    def block_names(self) -> list[tuple[str, str]]:
        shared = [
            (f"mlp.shared.{part}", f"mlp.shared_experts.{part}_proj") for part in ("gate", "up", "down")
        ]
        return [
            *shared,
            ("mlp.router.choice_bias", "mlp.gate.e_score_correction_bias"),
            *super().block_names(),
        ]

    def moe_departures(self, config: GptConfig, moe: MoeConfig) -> list[str]:
        rules = {
            "a block with no experts follows one with": config.expert_layers[0] + len(config.expert_layers)
            < config.num_layers,
            "moe.shared_size is no multiple of an expert's width": (moe.shared_size or 0)
            % config.expert_width,
            f"a group's score is not that of its best {_GROUP_SCORE_EXPERTS} experts": moe.top_groups
            < moe.groups
            and moe.scoring_experts != _GROUP_SCORE_EXPERTS,
        }
        return [text for text, is_broken in rules.items() if is_broken]

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        given = {**self.moe_defaults, **settings}
        total, width = self.fields(settings)["num_layers"], given["moe_intermediate_size"]
        if not (layers := [*range(given["first_k_dense_replace"] or 0, total)]):
            return {}
        groups = {
            "groups": given["n_group"],
            "top_groups": given["topk_group"],
            "group_score_experts": _GROUP_SCORE_EXPERTS,
        }
        moe = MoeConfig(
            num_experts=given["n_routed_experts"],
            top_k=given.get("num_experts_per_tok", 8),
            ffn_size=width,
            scores="sigmoid",
            renormalise=bool(given.get("norm_topk_prob", True)),
            gate_scale=given["routed_scaling_factor"],
            balance_weight=0,
            bias_rate=_BIAS_RATE,
            shared_size=width * (given.get("n_shared_experts", 1) or 0) or None,
            **(groups if (given["n_group"] or 1) > 1 else {}),
            **placement(layers, total),
        )
        return {"moe": moe}

    def read(self, config: GptConfig, stored: Tensors) -> Tensors:
        """Leaves out the block that predicts the token after next, as transformers does, and any empty matrices."""
        further = f"model.layers.{config.num_layers}."
        kept = [name for name in stored if not name.startswith(further) and all(stored[name].shape)]
        return super().read(config, {name: stored[name] for name in kept})

    def adapt(self, config: GptConfig, tensors: Tensors) -> None:
        """Adds the balancing bias and the shared expert, as zeros, where the model has none."""
        if moe := config.moe:
            blank = {"router.choice_bias": zeros(moe.num_experts)}
            if not moe.shared_size:  # Transformers builds the shared expert even with a width of 0.
                blank |= {f"shared.{part}.weight": zeros(0, config.hidden_size) for part in ("gate", "up")}
                blank["shared.down.weight"] = zeros(config.hidden_size, 0)
            for number, name in product(config.expert_layers, blank):
                tensors.setdefault(f"decoder.blocks.{number}.mlp.{name}", blank[name])
        super().adapt(config, tensors)

    def to_settings(self, config: GptConfig) -> dict[str, object]:
        if config.moe is None:
            return super().to_settings(config) | {"first_k_dense_replace": config.num_layers}
        return super().to_settings(config) | {
            "n_routed_experts": config.moe.num_experts,
            "num_experts_per_tok": config.moe.top_k,
            "moe_intermediate_size": config.expert_width,
            "n_shared_experts": (config.moe.shared_size or 0) // config.expert_width,
            "n_group": config.moe.groups,
            "topk_group": config.moe.top_groups,
            "norm_topk_prob": config.moe.renormalises,
            "routed_scaling_factor": float(config.moe.gate_scale),
            "first_k_dense_replace": config.expert_layers[0],
        }


def balance_weight(settings: Settings, top_k: int, layers: int) -> float:
    """Returns our weight for transformers' balancing loss, which it computes only with `output_router_logits`.

    Its loss is a mean over the layers and equals top_k at an even load; ours is a sum, and 1 for each layer.
    """
    weight = settings.get("router_aux_loss_coef", 0.001) if settings.get("output_router_logits") else 0
    return weight * top_k / layers


def placement(layers: list[int], total: int) -> dict[str, Any]:
    """Returns the fields of `moe` that give these blocks experts."""
    return {"every": 1} if len(layers) == total else {"layers": layers}


def _half(half: int, both: "Tensor") -> "Tensor":
    return both.chunk(2, dim=1)[half]


def _stack(parts: list[LazyTensor]) -> "Tensor":
    """Reads the experts' tensors one at a time into one tensor, [experts, ...]."""
    first = parts[0].read()
    stacked = first.new_empty(len(parts), *first.shape)
    for place, part in zip(stacked, parts, strict=True):
        place.copy_(part.read())
    return stacked


def _one(read_whole: Callable[[LazyTensor], "Tensor"], stacked: LazyTensor, number: int) -> "Tensor":
    return read_whole(stacked)[number]
