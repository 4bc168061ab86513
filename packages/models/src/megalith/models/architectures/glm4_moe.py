"""GLM-4.5's experts: sigmoid gates, a balancing bias and a shared expert, after a few dense blocks."""

from typing import Any, ClassVar

from ..config import GptConfig, MoeConfig
from ..formats.stored import require
from ..tensors.lazy import Tensors
from ..tensors.renaming import zeros
from .common.base import Settings
from .common.experts import SparseDecoder, placement
from .llama import decoder_keys

_BIAS_RATE = 1e-3  # Megatron's, since the config has none.


class Glm4Moe(SparseDecoder):
    name, model_type, heads = "Glm4Moe", "glm4_moe", ()
    keys = (
        *decoder_keys((46, 4096, 96, 10944, 151552), positions=131072, kv_heads=8, epsilon=1e-5),
        ("partial_rotary_factor", "rotary_fraction", 0.5),
        ("attention_bias", "qkv_bias", False),
        ("use_qk_norm", "qk_norm", False),
    )
    form: ClassVar[Settings] = {"norm": "rmsnorm", "gated": True, "bias": False}
    moe_form: ClassVar[Settings] = {
        "router": "topk",
        "scores": "sigmoid",
        "capacity_factor": None,
        "shared_gate": False,
        "residual_network": False,
    }
    expresses = (*SparseDecoder.expresses, "has_qkv_bias", "qk_norm")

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
            "moe.shared_size is no multiple of an expert's width": (moe.shared_size or 1)
            % config.expert_width,
        }
        return [text for text, is_broken in rules.items() if is_broken]

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        require(settings, n_group=1)
        total, width = settings.get("num_hidden_layers", 46), settings.get("moe_intermediate_size", 1408)
        moe = MoeConfig(
            num_experts=settings.get("n_routed_experts", 128),
            top_k=settings.get("num_experts_per_tok", 8),
            ffn_size=width,
            scores="sigmoid",
            renormalise=settings.get("norm_topk_prob", True),
            gate_scale=settings.get("routed_scaling_factor", 1.0),
            balance_weight=0,
            bias_rate=_BIAS_RATE,
            shared_size=width * settings.get("n_shared_experts", 1),
            **placement([*range(settings.get("first_k_dense_replace", 1), total)], total),
        )
        width = settings.get("hidden_size", 4096) // settings.get("num_attention_heads", 96)
        return {"moe": moe, "head_size": settings.get("head_dim") or width}

    def read(self, config: GptConfig, stored: Tensors) -> Tensors:
        """Transformers too leaves out the further block, which predicts the token after next."""
        further = f"model.layers.{config.num_layers}."
        return super().read(config, {name: stored[name] for name in stored if not name.startswith(further)})

    def adapt(self, config: GptConfig, tensors: Tensors) -> None:
        assert config.moe is not None
        for number in config.expert_layers:
            tensors.setdefault(
                f"decoder.blocks.{number}.mlp.router.choice_bias", zeros(config.moe.num_experts)
            )
        super().adapt(config, tensors)

    def to_settings(self, config: GptConfig) -> dict[str, object]:
        assert config.moe is not None and config.moe.shared_size
        return super().to_settings(config) | {
            "n_routed_experts": config.moe.num_experts,
            "num_experts_per_tok": config.moe.top_k,
            "moe_intermediate_size": config.expert_width,
            "n_shared_experts": config.moe.shared_size // config.expert_width,
            "norm_topk_prob": config.moe.renormalises,
            "routed_scaling_factor": float(config.moe.gate_scale),
            "first_k_dense_replace": config.expert_layers[0],
        }
