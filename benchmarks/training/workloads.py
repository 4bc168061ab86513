"""The training workloads that are timed: small ones for `make bench`, and those of `make gpu-check`."""

from dataclasses import dataclass, replace
from typing import Any

COMPILED_PEER = "transformers-compiled"


@dataclass(frozen=True)
class Workload:
    name: str
    model: dict[str, Any]
    """The `model` section of native settings."""
    data: str
    """sentences, documents, pairs, or a kind in inputs.py's `COLUMNS`, which fine-tunes a saved model."""
    seq_length: int
    micro_size: int
    global_size: int
    steps: int
    """How many are timed, after the warm-up."""
    target: float | None = None
    """The ratio to the fastest peer that is aimed for."""
    target_ms: float | None = None
    """The step's time on an H100 that is aimed for."""
    warmup: int = 4
    peers: tuple[str, ...] = (COMPILED_PEER,)
    settings: tuple[str, ...] = ()
    """Further settings of ours."""
    is_large: bool = False
    """Whether two such models would not fit on one 80 GB card."""

    def with_layers(self, layers: int) -> "Workload":
        return replace(self, model=self.model | {"num_layers": layers})

    def as_toy(self) -> "Workload":
        """Returns the same kind of work, in a size that a CPU does in a second."""
        sizes = {"num_layers": 3, "hidden_size": 32, "num_heads": 2, "ffn_size": 64, "vocab_size": 500}
        sizes |= {"num_kv_heads": 1} if "num_kv_heads" in self.model else {}
        settings = tuple(setting for setting in self.settings if not setting.startswith("hardware.compile"))
        batch = {"seq_length": 128, "micro_size": 2, "global_size": 4, "steps": 2}
        return replace(self, model=self.model | sizes, settings=settings, **batch)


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
_NO_DROPOUT = {"hidden_dropout": 0.0, "attention_dropout": 0.0}
_MODERN = {"positions": "rotary", "gated": True, "bias": False, **_NO_DROPOUT}
_LLAMA = {**_MODERN, "norm": "rmsnorm", "activation": "silu", "max_positions": 4096, "vocab_size": 32000}
_UNTIED = {**_LLAMA, "tie_embeddings": False}

_BERT_BASE = _shape("bert", 12, 768, 12)
_GOOGLE_BERT = _BERT_BASE | {"norm_position": "post", "activation": "gelu"}
_MODERNBERT = _shape("bert", 22, 768, 12, **_MODERN, ffn_size=1152, vocab_size=50368, max_positions=8192) | {
    "activation": "gelu",
    "embedding_norm": True,
    "norm_bias": False,
    "first_norm": False,
    "head_bias": False,
    "window": 65,
    "window_pattern": "GLL",
    "token_types": 0,
    "sentence_head_layers": 0,
}
_GPT_125M = _shape("gpt", 12, 768, 12, max_positions=2048)
_MOE_125M = _GPT_125M | {"moe": {"num_experts": 8}}
_GPT_1300M = _shape("gpt", 24, 2048, 32, max_positions=2048, **_NO_DROPOUT)
_LLAMA_1B = _shape("gpt", 16, 2048, 32, **_LLAMA, num_kv_heads=8, ffn_size=8192) | {"vocab_size": 49152}
_LLAMA_2B = _shape(
    "gpt", 8, 4096, 32, **_UNTIED, num_kv_heads=8, ffn_size=14336
)  # A quarter of Llama 3 8B's blocks.
_QWEN_MOE = _shape("gpt", 8, 2048, 16, **_UNTIED, num_kv_heads=4, ffn_size=768) | {
    "moe": {"num_experts": 32, "top_k": 4, "every": 1}
}
_T5_BASE = _shape("t5", 12, 768, 12, **_GOOGLE_T5)

_BOTH_PEERS = ("transformers", COMPILED_PEER)
CPU_WORKLOADS = [
    Workload("bert", _shape("bert", 4, 256, 4), "sentences", 128, 16, 16, 16, 4, peers=_BOTH_PEERS),
    Workload("gpt", _shape("gpt", 4, 256, 4), "documents", 256, 8, 8, 8, 2, peers=_BOTH_PEERS),
    Workload(
        "t5-small", _shape("t5", 6, 512, 8, **_GOOGLE_T5), "pairs", 512, 8, 8, 8, 1.3, peers=_BOTH_PEERS
    ),
]

# A long run compiles by itself. These few steps stand for one.
_LONG = ("hardware.compile=true",)
_FP8, _MUON, _LORA = (*_LONG, "precision.fp8=true"), (*_LONG, "optimizer.kind=muon"), (*_LONG, "lora.rank=16")
_LARGE = {"steps": 2, "is_large": True}
_GPT1300 = Workload(
    "gpt1300d0", _GPT_1300M, "documents", 2048, 4, 32, target=1.1, target_ms=1080, settings=_LONG, **_LARGE
)

GPU_WORKLOADS = [
    Workload("bert4", _BERT_BASE, "sentences", 512, 4, 8, 24, 5.5, 15, settings=_LONG),
    Workload("bert64", _BERT_BASE, "sentences", 512, 64, 64, 12, 1.5, 50, settings=_LONG),
    Workload("cls", _GOOGLE_BERT, "classification", 128, 32, 32, 24, 8, 6, peers=("transformers",)),
    Workload("lora", _LLAMA_1B, "chat", 512, 8, 8, 12, 3.4, 24, settings=_LORA),
    Workload("t5", _T5_BASE, "pairs", 512, 64, 64, 10, 4.3, 38, settings=_LONG),
    Workload("gpt125", _GPT_125M, "documents", 2048, 8, 64, 3, 1.1, 320, settings=_LONG),
    Workload("moe125", _MOE_125M, "documents", 2048, 8, 64, 3, None, 360, peers=(), settings=_LONG),
    Workload("qwenmoe", _QWEN_MOE, "documents", 4096, 2, 8, target_ms=225, settings=_LONG, **_LARGE),
    _GPT1300,
    replace(_GPT1300, name="gpt1300d0-fp8", target=1.25, target_ms=960, settings=_FP8),
    replace(_GPT1300, name="gpt1300d0-muon", target=None, target_ms=1220, peers=(), settings=_MUON),
    Workload("llama2b-fp8", _LLAMA_2B, "documents", 4096, 2, 16, target_ms=1100, settings=_FP8, **_LARGE),
]
# These run only when they are named, so that the others stay within their time.
MORE_GPU_WORKLOADS = [
    Workload("llama2b", _LLAMA_2B, "documents", 4096, 2, 16, settings=_LONG, **_LARGE),
    Workload("modernbert", _MODERNBERT, "sentences", 2048, 8, 8, 10, settings=_LONG),
    Workload("embedding", _GOOGLE_BERT, "embedding", 512, 64, 256, 10, peers=()),
    Workload("dpo", _LLAMA_1B, "preference", 512, 8, 8, 12, peers=(), settings=_LORA),
]
