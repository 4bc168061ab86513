"""Mixtral, which is Mistral with experts in every block."""

from typing import Any

from ..config import GptConfig, MoeConfig
from ..config.limits import departures
from .common.base import Settings
from .common.decoder import decoder_keys
from .common.experts import SparseDecoder, balance_weight


class Mixtral(SparseDecoder):
    """Converts Mixtral's config and weight names to and from Hugging Face's."""

    name, model_type = "Mixtral", "mixtral"
    keys = (
        *decoder_keys((32, 4096, 32, 14336, 32000), positions=131072, kv_heads=8, base=1000000, epsilon=1e-5),
        ("sliding_window", "window", None),
    )
    expresses = (*SparseDecoder.expresses, "window")

    def block_names(self) -> list[tuple[str, str]]:
        parts = {"gate": "w1", "up": "w3", "down": "w2"}
        experts = [
            (f"mlp.experts.*.{ours}", f"block_sparse_moe.experts.*.{theirs}")
            for ours, theirs in parts.items()
        ]
        return [("mlp.router", "block_sparse_moe.gate"), *experts, *super().block_names()]

    def moe_departures(self, config: GptConfig, moe: MoeConfig) -> list[str]:
        dense = ["some blocks have no experts"] * (len(config.expert_layers) < config.num_layers)
        return dense + departures(moe, renormalises=True)

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        top_k, experts = settings.get("num_experts_per_tok", 2), settings.get("num_local_experts", 8)
        weight = balance_weight(settings, top_k, settings.get("num_hidden_layers", 32))
        return {
            "moe": MoeConfig(
                num_experts=experts, every=1, top_k=top_k, renormalise=True, balance_weight=weight
            )
        }

    def to_settings(self, config: GptConfig) -> dict[str, object]:
        assert config.moe is not None
        experts = {"num_local_experts": config.moe.num_experts, "num_experts_per_tok": config.moe.top_k}
        return super().to_settings(config) | experts | {"intermediate_size": config.expert_width}
