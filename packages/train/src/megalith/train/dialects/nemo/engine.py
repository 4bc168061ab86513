"""The keys of `model` that every Megatron-based NeMo model has: layouts, number formats, memory and kernels."""

from functools import partial
from typing import Any

from megalith.train.dialects import rules
from megalith.train.dialects.nemo import trainer
from megalith.train.dialects.option import (
    Given,
    Option,
    chooses,
    no_effect,
    pick,
    sets,
    under,
    when,
    with_switch,
)

DEFAULTS = {**trainer.DEFAULTS, "precision.initial_scale": 2**32, "precision.half_weights": False}


def _split_rank(value: Any, given: Given) -> dict[str, Any]:
    """Translates the pipeline's split rank into the number of encoder stages, if there is a pipeline."""
    return (
        {"parallel.encoder_stages": value}
        if value and given.get("model.pipeline_model_parallel_size", 1) != 1
        else {}
    )


def _fsdp(_: Any, given: Given) -> dict[str, Any]:
    """Translates FSDP's switch and strategy into our sharding."""
    if not rules.truth(given.get("model.fsdp", False)):
        return {}
    strategy = given.get("model.fsdp_sharding_strategy", "full")
    sharding = pick(strategy, {"full": "full", "hybrid": "full", "grad": "gradients"})
    return {"parallel.sharding": sharding, "parallel.shard_within_node": strategy == "hybrid"}


def _trace(_: Any, given: Given) -> dict[str, Any]:
    first, last = (int(given.get(f"model.nsys_profile.{end}_step", 0)) + 1 for end in ("start", "end"))
    return {"log.profile_steps": [first, max(first, last)]}


def recomputation(section: str) -> list[Option]:
    """Returns the rows of the activation checkpointing keys in this section."""
    return [
        sets("activations_checkpoint_granularity", "memory.recompute"),
        sets(
            "activations_checkpoint_method",
            "memory.recompute_method",
            partial(_method, section),
            "With no granularity, as in NeMo 1.8, whole layers are recomputed.",
        ),
        *when(
            partial(_recomputes, section),
            "It is read only while layers are recomputed.",
            [sets("activations_checkpoint_num_layers", "memory.recompute_layers")],
        ),
        *when(
            lambda given: (
                _recomputes(section, given)
                and given.get(f"{section}.activations_checkpoint_method") == "block"
            ),
            "It is read only with the block method.",
            [
                sets("num_micro_batches_with_partial_activation_checkpoints", "memory.partial_micro_batches"),
                sets("activations_checkpoint_layers_per_pipeline", "memory.fewer_layers_per_stage"),
            ],
        ),
    ]


def _recomputes(section: str, given: Given) -> bool:
    """Returns whether NeMo recomputes activations.

    In NeMo 1.8 the method alone turned that on. A later file is known by its `sequence_parallel` key.
    """
    is_early = f"{section}.activations_checkpoint_method" in given and "model.sequence_parallel" not in given
    return f"{section}.activations_checkpoint_granularity" in given or (is_early and section == "model")


def _method(section: str, value: Any, given: Given) -> dict[str, Any]:
    """Translates the method of activation checkpointing with its granularity, if it is switched on."""
    if not _recomputes(section, given):
        return {}
    return {
        "memory.recompute": given.get(f"{section}.activations_checkpoint_granularity", "full"),
        "memory.recompute_method": value,
    }


OPTIONS = under(
    "model",
    [
        sets("seed", "seed"),
        sets("restore_from_path", "init_from"),
        *(sets(key, "checkpoint.resume_from") for key in ("resume_from_checkpoint", "restore_from_ckpt")),
        sets("megatron_amp_O2", "precision.half_weights"),
        sets("native_amp_init_scale", "precision.initial_scale"),
        sets("native_amp_growth_interval", "precision.growth_interval"),
        sets("hysteresis", "precision.hysteresis"),
        sets("do_layer_norm_weight_decay", "optimizer.decay_all"),
        sets("reset_lr", "schedule.restart"),
        sets("reset_lr_steps", "schedule.restart_to_fit"),
        sets("tensor_model_parallel_size", "parallel.tensor"),
        *no_effect("model_parallel_size", "Only the Launcher reads this product of the other two sizes."),
        sets("sequence_parallel", "parallel.sequence"),
        sets("pipeline_model_parallel_size", "parallel.pipeline"),
        *when(
            lambda given: given.get("model.pipeline_model_parallel_size", 1) != 1,
            "It is read only with a pipeline.",
            [sets("virtual_pipeline_model_parallel_size", "parallel.virtual_stages")],
        ),
        sets("context_parallel_size", "parallel.context"),
        sets("pipeline_model_parallel_split_rank", "parallel.encoder_stages", _split_rank),
        sets("expert_model_parallel_size", "parallel.expert"),
        sets("fsdp", "parallel.sharding parallel.shard_within_node", _fsdp),
        sets(
            "fsdp_sharding_strategy",
            "parallel.sharding parallel.shard_within_node",
            _fsdp,
            "full, grad or hybrid.",
        ),
        *with_switch(
            "model.fsdp", [chooses("fsdp_grad_reduce_dtype", "precision.reduce_dtype", rules.PRECISIONS)]
        ),
        *recomputation("model"),
        sets("cpu_offloading", "memory.offload"),
        *with_switch(
            "model.cpu_offloading",
            [
                sets("cpu_offloading_num_layers", "memory.offload_layers"),
                sets("cpu_offloading_activations", "memory.offload_activations"),
                sets("cpu_offloading_weights", "memory.offload_weights"),
            ],
        ),
        sets("fp32_residual_connection", "precision.fp32_residual"),
        sets("fp16_lm_cross_entropy", "precision.half_softmax"),
        sets("enable_megatron_timers", "log.timers"),
        *with_switch(
            "model.nsys_profile.enabled",
            under(
                "nsys_profile",
                [
                    *(
                        sets(key, "log.profile_steps", _trace, "Writes a PyTorch profiler trace.")
                        for key in ("enabled", "start_step", "end_step")
                    ),
                    sets("ranks", "log.profile_ranks"),
                ],
            ),
        ),
        sets("fp8", "precision.fp8"),
        *no_effect("fp8_* reduce_amax skip_fp8_attention_checkpoint_load", rules.FP8_RECIPE),
        *no_effect("precision", "NeMo copies trainer.precision over it."),
        *no_effect(
            """
        gradient_as_bucket_view grad_allreduce_chunk_size_mb grad_div_ar_fusion async_grad_allreduce
        distributed_adam_bucket_merge_size with_fp32_embedding_grads validation_param_sync_overlap fsdp_use_orig_params
    """,
            rules.BLOCKWISE_REDUCTION,
        ),
        *no_effect(
            """
        overlap_p2p_comm batch_p2p_comm sync_batch_comm ub_tp_comm_overlap ub_tp_comm_overlap_cfg.* tp_comm_*
        defer_embedding_wgrad_compute wgrad_deferral_limit
    """,
            rules.TOGETHER,
        ),
        *no_effect(
            "use_tp_pp_dp_mapping account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split",
            rules.OWN_STAGES,
        ),
        *no_effect(
            "sharp nccl_communicator_config_path", "NCCL is configured through its environment variables."
        ),
        *no_effect(
            """
        transformer_engine gradient_accumulation_fusion apply_rope_fusion use_emha cross_entropy_loss_fusion
        enable_cuda_graph deterministic_mode deteministic_mode attention_backend
    """,
            rules.FUSED_BY_TORCH,
        ),
        *no_effect("use_te_rng_tracker", "Randomness follows from the seed and the step."),
        *no_effect(
            "get_attention_mask_from_fusion", "No mask is built unless reset_attention_mask needs one."
        ),
        *no_effect("use_cpu_initialization", rules.SAME_INITIALISATION),
        *no_effect("gc_interval gc_in_validation", rules.OWN_MEMORY),
        *no_effect("fsdp_sharded_checkpoint dist_ckpt_* torch_distributed_checkpoint", rules.OWN_CHECKPOINTS),
        *no_effect(
            """
        apex_transformer_log_level megatron_timer_kwargs.* nsys_profile.* memory_profile.* log_parameter_norm
        log_gradient_norm target nemo_version
    """,
            rules.OWN_LOGS,
        ),
    ],
)

DROPOUT = [sets(key, f"model.{key}") for key in ("hidden_dropout", "attention_dropout", "ffn_dropout")]
