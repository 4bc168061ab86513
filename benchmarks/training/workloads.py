"""What is timed: each workload's shapes, and the ratio to its fastest peer that is aimed for."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Workload:
    name: str
    model: dict[str, Any]
    data: str
    """sentences, hdf5, documents or pairs."""
    seq_length: int
    micro_size: int
    global_size: int
    steps: int
    """Those that are timed, after the warm-up."""
    target: float
    warmup: int = 4
    peers: tuple[str, ...] = ("transformers", "transformers-compiled")
    variants: tuple[str, ...] = ()
    """Other settings of ours that are timed too."""


# Our own contenders, and the settings that make them.
OURS = {
    "megalith": [],
    "megalith-dense": ["model.moe=null"],
    "megalith-half-weights": ["precision.half_weights=true"],
    "megalith-cuda-graphs": ["hardware.cuda_graphs=true"],
    "megalith-without-flex": ["hardware.attention=flash"],
    "megalith-apex": ["hardware.kernels=apex"],
}


def _shape(family: str, layers: int, hidden: int, heads: int, **more: Any) -> dict[str, Any]:
    vocabulary = {"bert": 30522, "gpt": 50257, "t5": 32128}[family]
    sizes = {"num_layers": layers, "hidden_size": hidden, "num_heads": heads, "vocab_size": vocabulary}
    return {"family": family, **sizes, **more}


_GOOGLE_T5 = {
    "positions": "relative",
    "norm": "rmsnorm",
    "norm_epsilon": 1e-6,
    "activation": "relu",
    "bias": False,
    "scale_attention": False,
    "output_bias": False,
    "scale_output": True,
    "final_dropout": True,
    "ffn_dropout": 0.1,
}
_BERT_BASE = _shape("bert", 12, 768, 12)
_POST_NORM_BERT = _BERT_BASE | {"norm_position": "post", "activation": "gelu"}
_GPT_125M = _shape("gpt", 12, 768, 12, max_positions=2048)
_GPT_1300M = _shape("gpt", 24, 2048, 32, max_positions=2048)
_NO_DROPOUT = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
_GPT_PEERS = ("transformers", "transformers-compiled", "megatron-core")

_HALF = ("megalith-half-weights",)

WORKLOADS = {
    "cpu": [
        Workload("bert", _shape("bert", 4, 256, 4), "sentences", 128, 16, 16, steps=16, target=4),
        Workload("gpt", _shape("gpt", 4, 256, 4), "documents", 256, 8, 8, steps=8, target=2),
        Workload("t5-small", _shape("t5", 6, 512, 8, **_GOOGLE_T5), "pairs", 512, 8, 8, steps=8, target=1.3),
    ],
    "gpu": [
        Workload(
            "bert-base-4",
            _BERT_BASE,
            "sentences",
            512,
            4,
            8,
            100,
            1.5,
            30,
            variants=("megalith-cuda-graphs", "megalith-apex"),
        ),
        Workload("bert-hdf5-16", _POST_NORM_BERT, "hdf5", 512, 16, 16, 100, 1.3, 30, variants=_HALF),
        Workload("bert-hdf5-64", _POST_NORM_BERT, "hdf5", 512, 64, 64, 50, 1.3, 20, variants=_HALF),
        Workload(
            "gpt-0.125b", _GPT_125M, "documents", 2048, 8, 64, 10, 1.25, peers=_GPT_PEERS, variants=_HALF
        ),
        *(
            Workload(name, model, "documents", 2048, 4, 512, steps=1, target=1.15, warmup=1, peers=_GPT_PEERS)
            for name, model in (("gpt-1.3b", _GPT_1300M), ("gpt-1.3b-no-dropout", _GPT_1300M | _NO_DROPOUT))
        ),
        Workload(
            "gpt-0.125b-moe",
            _GPT_125M | {"moe": {"num_experts": 8}},
            "documents",
            2048,
            8,
            64,
            10,
            0.8,
            peers=("megalith-dense",),
        ),
        Workload(
            "t5-base",
            _shape("t5", 12, 768, 12, **_GOOGLE_T5),
            "pairs",
            512,
            64,
            64,
            30,
            1.5,
            10,
            variants=("megalith-without-flex",),
        ),
    ],
}
