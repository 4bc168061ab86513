"""Megatron's flags for layouts, memory and kernels. None changes the result."""

from typing import Any

from megalith.train.dialects import rules
from megalith.train.dialects.megatron.rows import (
    idle,
    integer,
    on,
    only_with,
    unbuilt,
)
from megalith.train.dialects.option import (
    Given,
    chooses,
    sets,
    when,
)


def _layers_per_virtual_stage(value: Any, given: Given) -> dict[str, Any]:
    per_round = integer(value) * integer(given.get("--pipeline-model-parallel-size", 1))
    return {"parallel.virtual_stages": -(-integer(given.get("--num-layers", 0)) // max(per_round, 1))}


def _encoder_pipeline(value: Any, given: Given) -> dict[str, Any]:
    stages = integer(value) + integer(given.get("--pipeline-model-parallel-size", 1))
    return {"parallel.pipeline": stages, "parallel.encoder_stages": value} if integer(value) else {}


_SHARDING = {
    "no_shard": "none",
    "optim": "optimizer",
    "optim_grads": "gradients",
    "optim_grads_params": "full",
}
_RECOMPUTING = "recompute-granularity checkpoint-activations activations-checkpoint-method"

OPTIONS = [
    *idle("local-rank local_rank lazy-mpu-init", "The launcher's environment gives the rank."),
    *idle("distributed-backend disable-gloo-process-groups", "GPUs use NCCL and CPUs use gloo."),
    sets("--distributed-timeout-minutes", "hardware.timeout_minutes"),
    *idle("distributed-timeout-seconds-after-init", "--distributed-timeout-minutes holds throughout."),
    sets("--tensor-model-parallel-size", "parallel.tensor"),
    *unbuilt("model-parallel-size", "Megatron refuses it too; use --tensor-model-parallel-size."),
    on("--sequence-parallel", {"parallel.sequence": True}),
    *(
        on(f"--distribute-{kind}-activations", {"parallel.sequence": True})
        for kind in ("saved", "checkpointed")
    ),
    sets("--context-parallel-size", "parallel.context"),
    *idle(
        "cp-comm-type hierarchical-context-parallel-sizes hybrid-context-parallel max-seqlen-per-dp-cp-rank",
        "Context parallelism always exchanges tokens for heads, by all-to-all.",
    ),
    sets("--pipeline-model-parallel-size", "parallel.pipeline"),
    *when(
        lambda given: integer(given.get("--pipeline-model-parallel-size", 1)) > 1,
        "It is read only with a pipeline.",
        [
            sets(
                "--num-layers-per-virtual-pipeline-stage",
                "parallel.virtual_stages",
                _layers_per_virtual_stage,
            ),
            sets("--num-virtual-stages-per-pipeline-rank", "parallel.virtual_stages"),
        ],
    ),
    *idle(
        """
        decoder-first-pipeline-num-layers decoder-last-pipeline-num-layers pipeline-model-parallel-layout
        account-for-embedding-in-pipeline-split account-for-loss-in-pipeline-split standalone-embedding-stage
        microbatch-group-size-per-virtual-pipeline-stage encoder-tensor-model-parallel-size use-tp-pp-dp-mapping
        tensor-parallel-num-weight-shards gtp-*
    """,
        rules.OWN_STAGES,
    ),
    sets("--expert-model-parallel-size", "parallel.expert"),
    on("--use-distributed-optimizer", {"parallel.sharding": "optimizer"}),
    *(
        on(f"--use-{kind}", {"parallel.sharding": "full"})
        for kind in ("torch-fsdp2", "custom-fsdp", "megatron-fsdp")
    ),
    *only_with(
        "use-custom-fsdp use-megatron-fsdp",
        [chooses("--data-parallel-sharding-strategy", "parallel.sharding", _SHARDING)],
    ),
    *only_with(
        "use-torch-fsdp2", [on("--torch-fsdp2-no-reshard-after-forward", {"parallel.sharding": "gradients"})]
    ),
    *idle(
        "num-distributed-optimizer-instances outer-dp-sharding-strategy enable-full-sharding-in-hsdp",
        "To keep a copy on each node, add megalith.parallel.shard_within_node=true.",
    ),
    on("--checkpoint-activations", {"memory.recompute": "full"}),
    sets(
        "--activations-checkpoint-method",
        "memory.recompute memory.recompute_method",
        lambda method, _: {"memory.recompute": "full", "memory.recompute_method": method},
    ),
    sets("--recompute-granularity", "memory.recompute"),
    on("--recompute-activations", {"memory.recompute": "selective"}),
    *only_with(
        _RECOMPUTING,
        [
            sets("--recompute-method", "memory.recompute_method"),
            *(
                sets(f"--{name}-num-layers", "memory.recompute_layers")
                for name in ("recompute", "checkpoint", "activations-checkpoint")
            ),
        ],
    ),
    *idle("recompute-modules", "Selective recomputation repeats attention's softmax and products."),
    sets(
        "--cpu-offloading-num-layers",
        "memory.offload memory.offload_layers",
        lambda layers, _: (
            {"memory.offload": True, "memory.offload_layers": layers} if integer(layers) else {}
        ),
    ),
    on("--fine-grained-activation-offloading", {"memory.offload": True}, "Whole layers are offloaded."),
    *idle(
        """
        cpu-offloading-retain-pinned-cpu-buffers offload-modules min-offloaded-tensor-size
        delay-offload-until-cuda-graph delta-offload-bytes-across-pp-ranks activation-offload-fraction
        fine-grained-offloading-max-inflight-offloads
        manual-gc manual-gc-interval no-manual-gc-eval disable-manual-gc-eval empty-unused-memory-level
        mlp-chunks-for-training no-clone-scatter-output-in-embedding disable-clone-scatter-output-in-embedding
    """,
        rules.OWN_MEMORY,
    ),
    *idle(
        """
        optimizer-cpu-offload optimizer-offload-fraction use-torch-optimizer-for-cpu-offload
        overlap-cpu-optimizer-d2h-h2d no-pin-cpu-grads no-pin-cpu-params
    """,
        "Optimizer state stays on the device; `megalith plan` finds a layout that fits.",
    ),
    *idle(
        """
        DDP-impl ddp-* overlap-grad-reduce overlap-param-gather overlap-param-gather-with-optimizer-step
        use-contiguous-buffers-in-ddp no-contiguous-buffers-in-local-ddp no-delay-grad-reduce delay-param-gather
        no-align-grad-reduce disable-align-grad-reduce no-align-param-gather no-gradient-reduce-div-fusion
        suggested-communication-unit-size fsdp-* megatron-fsdp-* no-use-layer-wise-param-layout create-all-gather-group
    """,
        rules.BLOCKWISE_REDUCTION,
    ),
    *idle(
        """
        tp-comm-* no-tp-comm-* disable-tp-comm-* no-async-tensor-model-parallel-allreduce use-ring-exchange-p2p
        no-scatter-gather-tensors-in-pipeline no-overlap-p2p-communication overlap-p2p-communication-warmup-flush
        defer-embedding-wgrad-compute wgrad-deferral-limit delay-wgrad-compute train-sync-interval
    """,
        rules.TOGETHER,
    ),
    *idle(
        """
        nccl-communicator-config-path pipeline-model-parallel-comm-backend high-priority-stream-groups use-nccl-ub
        use-sharp sharp-enabled-group disable-symmetric-registration symmetric-ar-type
    """,
        "NCCL is configured through its environment variables.",
    ),
    chooses(
        "--attention-backend",
        "hardware.attention",
        {"auto": "auto", "flash": "flash", "fused": "cudnn", "unfused": "math", "local": "math"},
    ),
    *idle(
        """
        use-flash-attn flash-attention-version transformer-impl use-mcore-models use-legacy-models no-rope-fusion
        no-masked-softmax-fusion no-scaled-masked-softmax-fusion scaled-upper-triang-masked-softmax-fusion
        no-bias-dropout-fusion no-bias-swiglu-fusion no-gradient-accumulation-fusion no-persist-layer-norm
        cross-entropy-loss-fusion cross-entropy-fusion-impl use-fused-weighted-squared-relu use-te-activation-func
        fused-residual-rmsnorm use-transformer-engine-op-fuser use-kitchen-attention kitchen-attention-backend
        disable-jit-fuser enable-experimental enable-cuda-graph external-cuda-graph cuda-graph-* optimizer-cuda-graph
    """,
        rules.FUSED_BY_TORCH,
    ),
    *idle(
        "deterministic-mode batch-invariant-*",
        "Every random number follows from the seed and the step; kernels are PyTorch's usual ones.",
    ),
    *unbuilt("fake-process-group", "Estimate a layout with `megalith plan`."),
]

T5 = [
    sets(
        "--pipeline-model-parallel-split-rank",
        "parallel.encoder_stages",
        lambda rank, _: {"parallel.encoder_stages": rank} if integer(rank) else {},
    ),
    sets(
        "--encoder-pipeline-model-parallel-size",
        "parallel.pipeline parallel.encoder_stages",
        _encoder_pipeline,
    ),
]
