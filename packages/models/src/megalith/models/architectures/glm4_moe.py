"""GLM-4.5's experts: sigmoid gates, a balancing bias and a shared expert, after a few dense blocks."""

from typing import Any, ClassVar

from .common.base import Settings
from .common.decoder import decoder_keys
from .common.experts import SigmoidSparseDecoder


class Glm4Moe(SigmoidSparseDecoder):
    """Converts GLM-4.5's config and weight names to and from Hugging Face's."""

    name, model_type, heads = "Glm4Moe", "glm4_moe", ()
    keys = (
        *decoder_keys((46, 4096, 96, 10944, 151552), positions=131072, kv_heads=8, epsilon=1e-5),
        ("partial_rotary_factor", "rotary_fraction", 0.5),
        ("attention_bias", "qkv_bias", False),
        ("use_qk_norm", "qk_norm", False),
    )
    form: ClassVar[Settings] = {"norm": "rmsnorm", "gated": True, "bias": False}
    moe_defaults: ClassVar[Settings] = {
        "n_routed_experts": 128,
        "moe_intermediate_size": 1408,
        "routed_scaling_factor": 1.0,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
    }
    expresses = (*SigmoidSparseDecoder.expresses, "has_qkv_bias")

    def own_fields(self, settings: Settings) -> dict[str, Any]:
        width = settings.get("hidden_size", 4096) // settings.get("num_attention_heads", 96)
        return super().own_fields(settings) | {"head_size": settings.get("head_dim") or width}
