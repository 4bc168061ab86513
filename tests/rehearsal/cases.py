"""Each family and layout, as one rank of a job on GPUs. A new CUDA path needs a case here."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    kind: str
    """One of the `configs` fixture's, or a shipped config that the dry run knows."""
    layout: str
    """As `tests.train.runs.layout` takes it."""
    rank: int = 0
    waits: int = 1
    """The most times that the host may wait for the device in a step of two micro-batches."""


# Heads as wide as flash attention needs, and a vocabulary that is no multiple of a GPU's tiles.
MICRO_SIZE, HIDDEN, VOCABULARY = 2, 80, 131
COMMON = (
    f"model.hidden_size={HIDDEN} model.num_heads=2 model.vocab_size={VOCABULARY} model.hidden_dropout=0.1 "
    f"model.attention_dropout=0.1 batch.micro_size={MICRO_SIZE} batch.global_size=null batch.accumulation=2 "
    "precision.dtype=bf16 hardware.accelerator=gpu hardware.compile=false validation.batches=0 "
    "validation.test_batches=0"
)
HALF, SEQUENCE = "precision.half_weights=true", "tensor=2 sequence=true"
COMPILED = "hardware.compile=true hardware.compile_backend=aot_eager model.num_layers=1"
BY_BIAS = "model.moe.scores=sigmoid model.moe.bias_rate=0.01 model.moe.shared_size=48"

CASES = {
    "gpt": Case("gpt", f"1 {HALF}"),
    "gpt-tf32": Case("gpt", "1 precision.dtype=fp32 precision.tf32=true memory.offload=true"),
    "gpt-documents": Case(
        "gpt",
        "2 sharding=gradients precision.dtype=fp16 data.reset_attention_mask=true model.positions=rotary "
        "model.num_kv_heads=1",
    ),
    "gpt-context": Case(
        "gpt",
        f"4 {SEQUENCE} context=2 sharding=optimizer {HALF} data.reset_attention_mask=true model.positions=rotary "
        "model.num_heads=4 model.head_size=40 model.qk_norm=true model.window=8",
        rank=3,
    ),
    "gpt-tensor": Case("gpt", "2 tensor=2 model.gated=true"),
    "gpt-combined": Case("gpt", f"8 {SEQUENCE} pipeline=2 sharding=full {HALF}", rank=7),
    # Muon asks whether the step is skipped, which fused AdamW decides on the device.
    "gpt-compiled": Case("gpt", f"1 {COMPILED} memory.recompute=selective optimizer.kind=muon", waits=1 + 1),
    "bert": Case("bert", f"2 {HALF} precision.fp32_residual=true memory.recompute=full", rank=1),
    "bert-sequence": Case("bert", f"4 {SEQUENCE} sharding=optimizer {HALF}", rank=3),
    "bert-interleaved": Case("bert", "2 pipeline=2 virtual_stages=2 model.num_layers=4"),
    "t5": Case("t5", "4 tensor=2 sharding=full model.positions=relative model.max_positions=512"),
    "t5-pipeline": Case("pairs", f"2 pipeline=2 {HALF} memory.recompute=selective", rank=1),
    "experts": Case("moe", "2 tensor=2 model.moe.router=expert_choice"),
    "experts-half": Case("moe", f"1 {HALF} memory.offload=true"),
    # The one layer of experts must learn, for each micro-batch, how many rows it sends and gets.
    "experts-dealt-out": Case("moe", f"4 expert=2 sharding=optimizer {HALF} {BY_BIAS}", waits=1 + 2),
}
LARGE = {
    "llama": Case("llama3-8b-32k", "batch.global_size=16"),
    "mixtral": Case("mixtral-8x7b", "batch.global_size=128", waits=1 + 8 * 4),  # 8 layers, 4 micro-batches.
}
