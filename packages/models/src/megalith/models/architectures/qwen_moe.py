"""Qwen3 with narrow experts, and Qwen2 with those and a gated shared expert."""

from typing import Any, ClassVar

from ..config import GptConfig, MoeConfig
from ..config.limits import require
from .common.base import Settings
from .common.decoder import decoder_keys
from .common.experts import SparseDecoder, balance_weight, placement
from .qwen import Qwen2, Qwen3


class Qwen3Moe(SparseDecoder):
    """Converts Qwen3-MoE's config and weight names to and from Hugging Face's."""

    name, model_type = "Qwen3Moe", "qwen3_moe"
    keys = decoder_keys((24, 2048, 32, 6144, 151936), positions=32768, kv_heads=4)
    form = Qwen3.form
    expresses = (*SparseDecoder.expresses, "qk_norm")
    aliases: ClassVar[Settings] = {"num_local_experts": "num_experts"}
    usual: ClassVar[Settings] = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        require(settings, attention_bias=False, use_sliding_window=False, qkv_bias=True)
        given, total = {**self.usual, **settings}, settings.get("num_hidden_layers", 24)
        step, dense = given.get("decoder_sparse_step", 1), given.get("mlp_only_layers") or ()
        layers, top_k = (
            [n for n in range(step - 1, total, step) if n not in dense],
            given["num_experts_per_tok"],
        )
        shared = given["shared_expert_intermediate_size"] if self.moe_form["shared_gate"] else None
        moe = MoeConfig(
            num_experts=given["num_experts"],
            top_k=top_k,
            ffn_size=given["moe_intermediate_size"],
            renormalise=given.get("norm_topk_prob", False),
            balance_weight=balance_weight(settings, top_k, len(layers) or 1),
            shared_size=shared,
            shared_gate=bool(shared),
            **placement(layers, total),
        )
        return {"moe": moe}

    def to_settings(self, config: GptConfig) -> dict[str, object]:
        assert config.moe is not None
        return super().to_settings(config) | {
            "num_experts": config.moe.num_experts,
            "num_experts_per_tok": config.moe.top_k,
            "moe_intermediate_size": config.expert_width,
            "norm_topk_prob": config.moe.renormalises,
            "mlp_only_layers": sorted({*range(config.num_layers)} - {*config.expert_layers}),
            **({"shared_expert_intermediate_size": config.moe.shared_size} if config.moe.shared_size else {}),
        }


class Qwen2Moe(Qwen3Moe):
    """Converts Qwen2-MoE as Qwen3-MoE, with Qwen2's attention and a gated shared expert."""

    name, model_type = "Qwen2Moe", "qwen2_moe"
    keys = decoder_keys((24, 2048, 16, 5632, 151936), positions=32768, kv_heads=16)
    form = Qwen2.form
    moe_form: ClassVar[Settings] = {
        field: value for field, value in SparseDecoder.moe_form.items() if field != "shared_size"
    } | {"shared_gate": True}
    expresses = (*SparseDecoder.expresses, "has_qkv_bias")
    usual: ClassVar[Settings] = {
        "num_experts": 60,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408,
        "shared_expert_intermediate_size": 5632,
    }

    def block_names(self) -> list[tuple[str, str]]:
        shared = [(f"mlp.shared.{part}", f"mlp.shared_expert.{part}_proj") for part in ("gate", "up", "down")]
        return [*shared, ("mlp.shared_gate", "mlp.shared_expert_gate"), *super().block_names()]
