"""Each family and layout as one rank of a job on GPUs, and each command on one GPU. A new CUDA path needs a case."""

from dataclasses import dataclass, replace

from tests.train.every_task import TASKS
from tests.train.runs import VOCAB


@dataclass(frozen=True)
class Case:
    kind: str
    """One of the `configs` fixture's, or a shipped config that the dry run knows."""
    layout: str
    """As `tests.train.runs.layout` takes it."""
    rank: int = 0
    waits: int = 1
    """The most times that the host may wait for the device in a step of two micro-batches."""
    decodes: bool = False
    """Whether it also writes some tokens, as a validation with a metric does."""


@dataclass(frozen=True)
class Commands:
    """A run of `megalith train`, and then other commands on its folder."""

    settings: str
    then: tuple[str, ...] = ()
    """Each without its MODEL."""
    logs: str = "val_loss"
    """A value that the run must have logged."""


@dataclass(frozen=True)
class Replays:
    """One of `tests.train.every_task.TASKS`, whose steps must come to be nothing but replayed graphs."""

    task: str
    settings: str = ""
    calls: int = 110
    """The most operators, views aside, that the host may call in a step of two micro-batches."""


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
FP8 = "precision.fp8=true"

FP8_CASES = {
    "fp8": Case("gpt", f"1 {FP8}"),
    # Each rank has 40 of attention's channels, which is no multiple of 16.
    "fp8-uneven": Case("gpt", f"4 {SEQUENCE} sharding=optimizer {FP8} model.gated=true", rank=3),
    "fp8-sharded": Case("bert", f"2 sharding=full {FP8}"),
    "fp8-compiled": Case("gpt", f"1 {FP8} {COMPILED}"),
}
CASES = {
    "gpt": Case("gpt", f"1 {HALF}"),
    "gpt-fp8": FP8_CASES["fp8-uneven"],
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
    "gpt-tensor": Case("gpt", "2 tensor=2 model.gated=true precision.half_weights=false"),
    "gpt-combined": Case("gpt", f"8 {SEQUENCE} pipeline=2 sharding=full {HALF}", rank=7, decodes=True),
    "gpt-compiled": Case("gpt", f"1 {COMPILED} memory.recompute=selective optimizer.kind=muon"),
    "bert": Case("bert", f"2 {HALF} precision.fp32_residual=true memory.recompute=full", rank=1),
    "bert-sequence": Case("bert", f"4 {SEQUENCE} sharding=optimizer {HALF}", rank=3),
    "bert-interleaved": Case(
        "bert", "2 pipeline=2 virtual_stages=2 model.num_layers=4 precision.half_weights=false"
    ),
    "t5": Case("t5", "4 tensor=2 sharding=full model.positions=relative model.max_positions=512"),
    "t5-pipeline": Case("pairs", f"2 pipeline=2 {HALF} memory.recompute=selective", rank=1, decodes=True),
    "experts": Case("moe", "2 tensor=2 model.moe.router=expert_choice"),
    "experts-half": Case("moe", f"1 {HALF} memory.offload=true"),
    # The one layer of experts must learn, for each micro-batch, how many rows it sends and gets.
    "experts-dealt-out": Case("moe", f"4 expert=2 sharding=optimizer {HALF} {BY_BIAS}", waits=1 + 2),
}
MORE_CASES = {
    **FP8_CASES,
    **{
        f"{name}-decoding": replace(case, decodes=True)
        for name, case in CASES.items()
        # Experts that are dealt out need real counts of rows, so ranks on a CPU check their decoding.
        if case.kind != "bert" and not case.decodes and "expert=" not in case.layout
    },
    "muon-sharded": Case("moe", "4 tensor=2 sharding=full optimizer.kind=muon"),
    "lamb": Case("gpt", f"2 sharding=optimizer {HALF} optimizer.kind=lamb", rank=1),
    "adafactor": Case("t5", "2 tensor=2 optimizer.kind=adafactor"),
    "rmsnorm": Case("gpt", "2 model.norm=rmsnorm model.qk_norm=true model.positions=alibi", decodes=True),
    "residual-network": Case("moe", "2 model.moe.residual_network=true model.norm=rmsnorm", decodes=True),
}
LARGE = {
    "llama": Case("llama3-8b-32k", "batch.global_size=16"),
    "mixtral": Case("mixtral-8x7b", "batch.global_size=128", waits=1 + 8 * 4),  # 8 layers, 4 micro-batches.
}

REPLAYS = {
    "lora-replays": Replays("lora", "lora.dropout=0.1"),
    "embedding-replays": Replays("embedding", calls=200),  # Its loss is computed outside the graphs.
}
MORE_REPLAYS = {
    **{f"{task}-replays": Replays(task) for task in TASKS if f"{task}-replays" not in REPLAYS},
    "replica-replays": Replays("pairs", "hardware.devices=2 batch.micro_size=2"),
    "dropout-replays": Replays("bert", "model.hidden_dropout=0.1 model.attention_dropout=0.1"),
    "recompute-replays": Replays("gpt", "memory.recompute=full optimizer.kind=muon"),
    "gpt-embedding-replays": Replays("gpt-embedding", calls=200),
    # It casts each matrix. Where Triton is installed, FP8 would compile, which needs a real GPU.
    "fp8-replays": Replays("bert", f"{FP8} model.hidden_size=32 hardware.compile=false", calls=320),
    "compiled-replays": Replays("bert", f"{COMPILED} model.hidden_dropout=0.1"),
    "sharded-replays": Replays("pairs", "hardware.devices=2 parallel.sharding=optimizer batch.micro_size=2"),
    "deep-replays": Replays("gpt", "model.num_layers=12"),
}

ON_ONE_GPU = (
    "hardware.accelerator=gpu hardware.compile=false batch.micro_size=4 duration.steps=1 optimizer.lr=0.01 "
    "validation.sanity_batches=0 checkpoint.background=false log.tensorboard=false log.progress=false"
)
TINY = (
    "model.num_layers=1 model.hidden_size=16 model.num_heads=2 "
    f"tokenizer.type=BertWordPieceLowerCase tokenizer.vocab_file={VOCAB}"
)


def _tuning(family, kind, file, more=""):
    files = f"data.train.files={{folder}}/{file} data.validation.files={{folder}}/{file}"
    return f"{TINY} model.family={family} data.kind={kind} {files} {more}"


# A cache that is lost shows by the third token.
_PAIRS = "data.validation.metric.name=chrf data.train.max_source_length=16 data.train.max_target_length=3"
_CHAT = "data.validation.metric.name=chrf data.validation.max_new_tokens=3"
_PREDICT = "predict --max-new-tokens 2 --text the --text the,a"

COMMANDS = {
    "pairs": Commands(
        _tuning("t5", "pairs", "pairs.jsonl", f"{_PAIRS} {HALF} model.positions=relative"),
        ("test --input {folder}/pairs.jsonl --dtype bf16", f"{_PREDICT} --beams 2"),
        "validation_chrf",
    ),
    "chat": Commands(
        _tuning("gpt", "chat", "chats.jsonl", f"{_CHAT} parallel.sharding=full"),
        (
            "test --input {folder}/chats.jsonl --metric chrf --max-new-tokens 2",
            f"{_PREDICT} --chat --temperature 1 --top-p 0.9 --logprobs --dtype bf16",
            "test --input {folder}/choices.jsonl --dtype bf16",
        ),
        "validation_chrf",
    ),
    "classification": Commands(
        _tuning("bert", "classification", "dev.classes.csv", HALF),
        ("test --input {folder}/dev.classes.csv --dtype bf16", "predict --input {folder}/dev.classes.csv"),
        "validation_accuracy",
    ),
    "plug-in": Commands(
        "data.kind=tests.rehearsal.plugin:Regression parallel.sharding=full memory.recompute=full",
        logs="validation_error",
    ),
}
MORE_COMMANDS = {
    "base": Commands(_tuning("gpt", "chat", "chats.jsonl", "optimizer.kind=muon")),  # For the LoRA below.
    "masks": Commands(
        f"{TINY} model.family=bert data.prefixes={{corpus}}/sentences data.seq_length=24 "
        "data.split=8,2,0 validation.batches=1",
        ("predict --text [MASK] --text the,[MASK]",),
    ),
    "text": Commands(
        f"{TINY} model.family=gpt model.num_layers=2 model.moe.num_experts=2 data.prefixes={{corpus}}/documents "
        "data.seq_length=24 data.split=8,2,0 validation.batches=1 checkpoint.export_best=true "
        "checkpoint.background=true",
        (
            "test --input {folder}/texts.jsonl --dtype fp16",
            "test --input {folder}/texts.jsonl --metric last_word --dtype bf16",
            f"{_PREDICT} --beams 2",
        ),
    ),
    "tagging": Commands(
        _tuning("bert", "tagging", "dev.tags.conll", "precision.dtype=fp16"),
        ("test --input {folder}/dev.tags.conll --dtype fp16", "predict --text the,a"),
        "validation_f1",
    ),
    "spans": Commands(
        _tuning("bert", "spans", "dev.spans.json", "parallel.sharding=optimizer"),
        ("test --input {folder}/dev.spans.json --dtype bf16", "predict --text the --context the,a"),
        "validation_f1",
    ),
    "lora": Commands(
        "init_from={folder}/../base/run data.kind=chat data.train.files={folder}/chats.jsonl "
        f"data.validation.files={{folder}}/chats.jsonl {_CHAT} {HALF} lora.rank=2 lora.dropout=0.1",
        (f"{_PREDICT} --chat",),
        "validation_chrf",
    ),
}
