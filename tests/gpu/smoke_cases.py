"""Every GPU path, as the settings of a toy run. As a program, it writes which of them this machine can run.

Starting and compiling cost far more than training, so a case joins several paths.
"""

import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

ON_CPU = os.environ.get("MEGALITH_TEST_DEVICE") == "cpu"


@dataclass(frozen=True)
class Case:
    kind: str
    """One of the `configs` fixture's or of smoke.py's `TASKS`, unless the test chooses."""
    fast: str = ""
    """Settings that must not change the result. Without them, a case is in fp32, not compiled, and on one GPU.

    As in any run, CUDA graphs are on wherever they can be, and half precision takes half weights.
    """
    shared: str = ""
    """Settings that the reference has too."""
    test: str = "trains_like_the_cpu"
    """Its judge in smoke.py."""
    ranks: int = 1
    """They share one GPU if there are too few."""


BF16, FP16, HALF_WEIGHTS = "precision.dtype=bf16", "precision.dtype=fp16", "precision.half_weights=true"
FP8, AUTOCAST = "precision.fp8=true", "precision.half_weights=false"
COMPILED, GRAPHS = "hardware.compile=true", "hardware.cuda_graphs=true"
NO_GRAPHS = "hardware.cuda_graphs=false"
OVERFLOWING = f"{FP16} precision.initial_scale={2**24}"
RELATIVE = "model.positions=relative model.max_positions=512"
MODERN = "model.positions=rotary model.num_kv_heads=2 model.norm=rmsnorm model.gated=true"
LOCAL = "model.window=5 model.window_pattern=LG model.local_rotary.base=20"
GEMMA = f"{MODERN} {LOCAL} model.norm=rmsnorm1p model.qk_norm=true model.output_norms=true model.scale_embeddings=true"
MODERNBERT = (
    f"{LOCAL} model.positions=rotary model.gated=true model.first_norm=false model.embedding_norm=true"
)
DEEPSEEK = (
    "model.positions=rotary model.head_size=null model.latent.query_rank=32 model.latent.kv_rank=16 "
    "model.latent.key_size=32 model.latent.rotary_size=16 model.latent.value_size=32 model.moe.top_k=2 "
    "model.moe.groups=2 model.moe.top_groups=1 model.moe.scores=sigmoid model.moe.shared_size=64"
)
DOCUMENTS = "data.reset_attention_mask=true data.reset_position_ids=true"
DROPOUT = "model.hidden_dropout=0.1 model.attention_dropout=0.1"
# Takes the path of dropout and keeps every key, so that a run without it is still the reference.
FAINT_DROPOUT = "model.attention_dropout=1e-9"
# Evaluation has graphs of its own, which only some cases wait for.
UNSCORED = "validation.batches=0"
DECODES = "decodes_like_the_cpu"

CASES = {
    # The slowest to compile come first.
    "triton-dropout": Case("t5", f"{COMPILED} {BF16} {FAINT_DROPOUT}", f"{RELATIVE} {UNSCORED}"),
    "triton-bias": Case("pairs", f"{COMPILED} {FP16} memory.recompute=selective", RELATIVE),
    "triton-alibi": Case("gpt", BF16, f"{DOCUMENTS} model.positions=alibi"),
    "triton-kernel": Case("", BF16, test="attends_like_the_formula"),
    "triton-experts": Case("", BF16, test="sums_experts_gradients"),
    "compiled-fp8": Case("gpt", f"{COMPILED} {BF16} {FP8}", MODERN),
    "compiled-gemma": Case("gpt", f"{COMPILED} {BF16}", f"{GEMMA} {UNSCORED}"),
    "compiled-bert": Case("bert", f"{COMPILED} {BF16}", "model.positions=rotary"),
    "compiled-dropout": Case("bert", f"{COMPILED} {FP16}", f"{DROPOUT} {UNSCORED}", "resumes"),
    "compiled-recompute": Case(
        "gpt",
        f"{COMPILED} {BF16} {HALF_WEIGHTS} memory.recompute=selective",
        f"{DROPOUT} {UNSCORED}",
        "resumes",
    ),
    "doctor": Case("", COMPILED, test="passes_the_doctor"),
    "compiled-gpt-offload": Case("gpt", f"{COMPILED} {BF16} {HALF_WEIGHTS} memory.offload=true", MODERN),
    "compiled-experts": Case("moe", f"{COMPILED} {BF16} memory.recompute=full", f"{DOCUMENTS} {UNSCORED}"),
    "compiled-experts-top-2": Case("moe", f"{COMPILED} {BF16}", f"model.moe.top_k=2 {UNSCORED}"),
    "compiled-without-graphs": Case("bert", f"{COMPILED} {BF16} {NO_GRAPHS}", UNSCORED),
    "compiled-ranks": Case(
        "gpt", f"{COMPILED} {BF16} parallel.tensor=2 parallel.sequence=true", UNSCORED, ranks=2
    ),
    "compiled-ranks-sharded": Case(
        "gpt", f"{COMPILED} {BF16} {HALF_WEIGHTS} parallel.sharding=full", UNSCORED, ranks=2
    ),
    # In half precision, BERT, document masks and cross-attention take variable-length flash attention.
    "bert-fp32": Case("bert"),
    "bert-tf32": Case("bert", "precision.tf32=true"),
    "bert-bf16": Case("bert", BF16),
    "hdf5-workers": Case("hdf5", f"{BF16} data.workers=2", "model.norm_position=post"),
    "gpt-half-weights": Case(
        "gpt", f"{BF16} {HALF_WEIGHTS} precision.fp32_residual=true precision.half_softmax=true"
    ),
    "gpt-documents": Case("gpt", f"{FP16} {HALF_WEIGHTS}", f"{DOCUMENTS} {MODERN}"),
    "fp16-overflow": Case("bert", OVERFLOWING),
    "t5-bf16": Case("t5", BF16, RELATIVE),
    "decoding-fp32": Case("pairs", "", RELATIVE, DECODES),
    "decoding-bf16": Case("pairs", BF16, "", DECODES),
    "decoding-t5-half-weights": Case("pairs", f"{BF16} {HALF_WEIGHTS}", RELATIVE, DECODES),
    "decoding-chat-sharded": Case("chat", "parallel.sharding=full", MODERN, DECODES),
    "experts-fp32": Case("moe", "", "model.moe.router=expert_choice model.moe.residual_network=true"),
    "experts-bf16": Case("moe", BF16, "model.moe.top_k=2 model.moe.capacity_factor=1"),
    "experts-fp16": Case("moe", FP16),
    "deepseek": Case("moe", BF16, DEEPSEEK),
    "modernbert": Case("bert", BF16, MODERNBERT),
    "classification": Case("classification", BF16),
    "embedding": Case("embedding", BF16),
    "reranking": Case("reranking", BF16),
    "preference": Case("preference", BF16, "model.positions=rotary"),
    "reward": Case("reward", BF16),
    "distillation": Case("gpt", BF16, test="distils_like_the_cpu"),
    "lora": Case("chat", BF16, MODERN, "adapts_like_the_cpu"),
    "fp8": Case("bert", f"{BF16} {FP8}"),
    "autocast-t5": Case("t5", f"{BF16} {AUTOCAST}", RELATIVE),
    "autocast-experts": Case("moe", f"{FP16} {AUTOCAST}"),
    "muon": Case("gpt", BF16, "optimizer.kind=muon"),
    "flash-kernel": Case("", BF16, test="attends_like_the_formula"),
    "attention-flash": Case("gpt", f"{BF16} hardware.attention=flash", MODERN),
    "attention-cudnn": Case("gpt", f"{BF16} hardware.attention=cudnn"),
    "attention-math": Case("bert", f"{BF16} hardware.attention=math"),
    "graphs": Case("gpt", f"{OVERFLOWING} {GRAPHS}"),
    "graphs-t5": Case("pairs", f"{BF16} {GRAPHS}", RELATIVE, "replays_like_a_run_without_graphs"),
    "graphs-experts": Case("moe", f"{BF16} {GRAPHS}", DOCUMENTS, "replays_like_a_run_without_graphs"),
    "graphs-resume": Case("bert", f"{BF16} {GRAPHS}", DROPOUT, "resumes"),
    "resume": Case("t5", f"{FP16} checkpoint.every=1 checkpoint.background=true", DROPOUT, "resumes"),
    "recompute-and-offload": Case("bert", BF16, DROPOUT, "saves_memory_with_the_same_dropout"),
    "sharding-one-rank": Case("gpt", f"{BF16} {HALF_WEIGHTS} parallel.sharding=full", test="resumes"),
    "predict": Case("", test="predicts_like_the_cpu"),
    "test": Case("chat", test="scores_like_the_cpu"),
    "profiler": Case("gpt", BF16, test="profiles"),
    "apex-layernorm": Case("bert", f"{FP16} hardware.kernels=apex"),
    "apex-rmsnorm": Case("gpt", f"{BF16} hardware.kernels=apex", MODERN),
    "ranks-data": Case("bert", FP16, ranks=2),
    "ranks-lost": Case("gpt", test="ends_soon_after_a_rank_is_lost", ranks=2),
    "ranks-one-gpu-each": Case("gpt", test="trains_with_one_visible_gpu_for_each_rank", ranks=2),
    "ranks-tensor": Case("bert", f"{BF16} parallel.tensor=2 parallel.sequence=true", ranks=2),
    "ranks-pipeline": Case("t5", "parallel.pipeline=2 parallel.virtual_stages=2", RELATIVE, ranks=2),
    "ranks-experts": Case("moe", f"{BF16} parallel.expert=2 parallel.sharding=gradients", ranks=2),
    "ranks-context": Case("gpt", "parallel.context=2", MODERN, ranks=2),
    "ranks-muon": Case("gpt", "parallel.sharding=full", "optimizer.kind=muon", ranks=2),
    "ranks-decoding-t5": Case("pairs", "", RELATIVE, DECODES, ranks=2),
    "ranks-decoding-chat": Case("chat", "", "", DECODES, ranks=2),
    "ranks-decoding-experts": Case(
        "chat", "parallel.expert=2", "model.moe.num_experts=4 model.moe.top_k=3", DECODES, ranks=2
    ),
    "ranks-decoding-split": Case("pairs", "parallel.tensor=2 parallel.pipeline=2", "", DECODES, ranks=4),
    "ranks-test": Case("chat", test="scores_like_the_cpu", ranks=2),
    "ranks-pipeline-half-weights": Case(
        "bert", f"{BF16} {HALF_WEIGHTS} parallel.pipeline=2 parallel.sharding=optimizer", ranks=4
    ),
    "ranks-resume": Case("gpt", f"{BF16} {HALF_WEIGHTS} parallel.sharding=full", test="resumes", ranks=2),
    "ranks-combined": Case(
        "gpt", "parallel.tensor=2 parallel.pipeline=2 parallel.sharding=optimizer", ranks=8
    ),
}


def obstacle(name: str, gpus: list[tuple[int, int]], has_apex: bool) -> str | None:
    """Why a machine with GPUs of these compute capabilities cannot run the case."""
    case = CASES[name]
    if ON_CPU:
        needs_cuda = any(word in case.fast for word in (GRAPHS, "=cudnn", "=apex", "tf32"))
        return "needs CUDA" if needs_cuda else None
    if not gpus:
        return "needs a GPU"
    if (name.startswith("triton") or BF16 in case.fast or "tf32" in case.fast) and gpus[0] < (8, 0):
        return "needs an Ampere GPU or a later one"
    if FP8 in case.fast and gpus[0] < (8, 9):
        return "needs a GPU with FP8"
    return "Apex is not installed" if "=apex" in case.fast and not has_apex else None


def describe() -> dict[str, dict[str, object]]:
    import torch

    from megalith.train.model.transforms.apex import has_apex

    gpus = [torch.cuda.get_device_capability(index) for index in range(torch.cuda.device_count())]
    return {
        name: {
            "test": f"tests/gpu/smoke.py::test_{case.test}[{name}]",
            "compiles": COMPILED in case.fast,
            "ranks": case.ranks,
            "obstacle": obstacle(name, gpus, has_apex()),
        }
        for name, case in CASES.items()
    }


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(describe()))
