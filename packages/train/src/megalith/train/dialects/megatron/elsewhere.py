"""Megatron's flags for other models and other jobs, and those that several of its forks share."""

from megalith.train.dialects.megatron.rows import (
    idle,
    on,
    only_with,
    unbuilt,
)
from megalith.train.dialects.option import (
    sets,
)

_OTHER_ARCHITECTURES = [
    *unbuilt(
        """
        experimental-attention-variant linear-attention-freq attention-output-gate qk-l2-norm
        qk-clip no-rope-freq mrope-section quick-geglu activation-func-clamp-value
        glu-linear-offset use-mup enable-mhc-connections mtp-num-layers is-hybrid-model hybrid-override-pattern
        hybrid-layer-pattern hybrid-attention-ratio hybrid-mlp-ratio heterogeneous-layers-config-* retro-add-retriever
        retro-project-dir retro-workdir
    """,
        "The block has no such part; docs/models.md lists what it has.",
    ),
    *unbuilt("softmax-type", "Attention has the usual softmax; use vanilla.", "vanilla"),
    *unbuilt("spec", "A layer spec is code for Megatron Core; describe the block with flags.", "local"),
    *idle(
        """
        dsa-* no-dsa-* disable-dsa-* linear-* gdp-* mamba-* disable-mamba-mem-eff-path
        mup-* mhc-* mtp-* qk-clip-* retro-*
    """,
        "It only configures an architecture that is refused when it is switched on.",
    ),
]

_OTHER_JOBS = [
    *unbuilt("yaml-cfg", "Give the settings as flags, or in a native or NeMo file."),
    *unbuilt("sft", "Fine-tune with `megalith train init_from=MODEL data.kind=chat data.train.files=FILE`."),
    *unbuilt(
        "perform-rl-step vision-pretraining logits-save-dir logits-load-dir",
        "Only pretraining on text has a program here.",
    ),
    *unbuilt(
        "error-injection-rate fault-injector-ranks fault-injector-num-ranks",
        "No faults are injected; remove it.",
    ),
    *idle(
        """
        inference-* no-inference-* max-tokens-to-oom flash-decode nccl-all-reduce-for-prefill mlp-chunks-for-prefill
        decode-only-cuda-graphs enable-chunked-prefill disable-chunked-prefill use-legacy-static-engine
        num-speculative-tokens use-same-sampling-seed-across-dp-ranks output-bert-embeddings bert-embedder-type
        rl-* no-rl-* grpo-* langrl-* no-langrl-* refit-method sft-tokenizer-prompt-format logits-* error-injection-type
        fault-injector-* ict-* bert-load titles-data-path query-in-block-prob use-one-sent-docs block-data-path
        indexer-* biencoder-* evidence-data-path retriever-* embedding-path report-topk-accuracies faiss-use-gpu
        sample-rate num-classes num-channels patch-dim img-* classes-fraction data-per-class-fraction head-lr-mult
        vision-* swin-backbone-type mask-type mask-factor iter-per-epoch dino-*
    """,
        "Megatron reads it for inference, retrieval, vision or reinforcement learning, and not to pretrain on text.",
    ),
]

_FORKS = [
    *unbuilt(
        "deepspeed deepspeed_config deepspeed-config",
        "DeepSpeed is not used, and its JSON file is not read. Remove its flags; "
        "for ZeRO's stages 1 to 3, add megalith.parallel.sharding=optimizer, gradients or full.",
    ),
    *idle(
        "deepspeed-activation-checkpointing zero-stage no-pipeline-parallel partition-activations",
        "It only configures DeepSpeed.",
    ),
    on("--embed-layernorm", {"model.embedding_norm": True}, "BigScience's fork."),
    sets("--num-key-value-heads", "model.num_kv_heads", note="Megatron-DeepSpeed."),
    on("--parallel-attn", {"model.branches": "parallel_one_norm"}, "EPFL's fork."),
    *only_with("parallel-attn", [on("--parallel-layernorm", {"model.branches": "parallel"})]),
]

OPTIONS = [*_OTHER_ARCHITECTURES, *_OTHER_JOBS, *_FORKS]
