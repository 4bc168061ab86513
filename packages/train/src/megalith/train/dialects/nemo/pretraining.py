"""NeMo's pretraining files for Megatron's GPT, BERT and T5."""

from dataclasses import replace
from typing import Any

from megalith.train.dialects import rules
from megalith.train.dialects.nemo import architecture, data, engine, trainer
from megalith.train.dialects.option import (
    Dialect,
    Given,
    Option,
    chooses,
    converts,
    no_effect,
    pick,
    refused,
    replacing,
    sets,
    switch,
    under,
    when,
    with_switch,
)


def _has_steps(given: Given) -> bool:
    return given.get("trainer.max_steps", -1) > 0


def _interval(value: Any, given: Given) -> dict[str, Any]:
    """Translates val_check_interval: a number of steps or, up to 1.0, a share of the run or of an epoch."""
    if not (isinstance(value, float) and value <= 1):
        return {"validation.every": value}
    return (
        {"validation.every": max(1, int(value * given["trainer.max_steps"]))}
        if _has_steps(given)
        else {"validation.every_epochs": value}
    )


BY_STEPS = [
    *when(
        lambda given: not _has_steps(given),
        "NeMo sizes its one epoch to last for trainer.max_steps.",
        [
            converts("trainer.max_epochs", "duration.epochs", rules.limit),
            sets("trainer.check_val_every_n_epoch", "validation.every_epochs"),
        ],
    ),
    sets(
        "trainer.val_check_interval",
        "validation.every validation.every_epochs",
        _interval,
        "An integer is a count, and a float up to 1.0 a share of the run.",
    ),
]
_COMMON = [
    *replacing(trainer.OPTIONS, *BY_STEPS),
    sets("restore_from_path", "init_from"),
    sets("model.micro_batch_size", "batch.micro_size"),
    sets("model.global_batch_size", "batch.global_size"),
    sets("model.rampup_batch_size", "batch.ramp"),
    *(
        sets(f"model.{key}", "data.seq_length", note="model.data.seq_length wins over it.")
        for key in ("seq_length", "encoder_seq_length")
    ),
    sets("model.override_vocab_size", "model.vocab_size"),
    *engine.OPTIONS,
    *data.OPTIONS,
    *no_effect(
        "model.pre_process model.post_process",
        "NeMo goes by a rank's place in the pipeline, and does not read it.",
    ),
    *no_effect("model.make_vocab_size_divisible_by", rules.TRUE_VOCABULARY),
    *no_effect(
        "model.mcore_gpt model.mcore_bert model.mcore_t5",
        "There is one implementation; this only tells which other keys NeMo reads.",
    ),
]
_DEFAULTS = {**engine.DEFAULTS, "data.kind": "indexed"}
_TIED = sets("model.share_embeddings_and_output_weights", "model.tie_embeddings")


def _gpt_unread(key: str, given: Given) -> str | None:
    """Returns the reason why NeMo's GPT ignores an architecture key, or None."""
    if key == "transformer_block_type" and architecture.is_core(given):
        return "Megatron Core's model does not read it."
    return None


def _experts(value: Any, _: Given) -> dict[str, Any]:
    return {**rules.MEGATRON_EXPERTS, "model.moe.num_experts": value} if value > 1 else {}


def _falcon(_: Any, given: Given) -> dict[str, Any]:
    """Translates Falcon's two switches into how the attention and the MLP are arranged in a block."""
    has_two_norms, is_parallel = (given.get(f"model.mcore_customization_config.{key}") for key in _FALCON)
    if has_two_norms:
        return {"model.branches": "parallel"}
    return {"model.branches": "parallel_one_norm" if is_parallel else "sequential"}


_FALCON = ("new_decoder_architecture", "parallel_attention")
_EXPERTS = [
    sets("moe_router_topk", "model.moe.top_k"),
    sets("moe_aux_loss_coeff", "model.moe.balance_weight"),
    sets(
        "moe_router_load_balancing_type",
        "model.moe.balance_weight",
        lambda kind, _: pick(kind, rules.BALANCING),
        "aux_loss, which is taken within a sequence, or none.",
    ),
    sets("moe_z_loss_coeff", "model.moe.z_weight"),
    sets("moe_expert_capacity_factor", "model.moe.capacity_factor"),
    sets("moe_ffn_hidden_size", "model.moe.ffn_size"),
    sets("moe_shared_expert_intermediate_size", "model.moe.shared_size"),
    sets("moe_router_score_function", "model.moe.scores"),
    sets("moe_router_topk_scaling_factor", "model.moe.gate_scale"),
    switch(
        sets(
            "moe_router_pre_softmax",
            "model.moe.renormalise",
            lambda value, _: {"model.moe.renormalise": False} if rules.truth(value) else {},
        )
    ),
    switch(
        converts(
            "moe_router_enable_expert_bias",
            "model.moe.bias_rate",
            lambda value: 1e-3 if rules.truth(value) else None,
        )
    ),
    *with_switch(
        "model.moe_router_enable_expert_bias", [sets("moe_router_bias_update_rate", "model.moe.bias_rate")]
    ),
    *refused(
        "moe_input_jitter_eps moe_token_dropping",
        "Routing draws no random numbers, and drops only by a capacity factor; remove it.",
    ),
    *refused("moe_layer_freq", "Name the layers with megalith.model.moe.layers.", (1,)),
    *no_effect("moe_frequency moe_dropout", "Only T5's stacks read it; a GPT has experts in every layer."),
    *no_effect(
        "moe_grouped_gemm moe_token_dispatcher_type moe_pad_expert_input_to_capacity moe_permute_fusion "
        "moe_extended_tp moe_per_layer_logging moe_token_drop_policy",
        "Experts always run as grouped matrix products, and a full expert drops its lowest-scoring tokens.",
    ),
]

GPT = Dialect(
    "NeMo's Megatron GPT",
    [
        *_COMMON,
        *architecture.stack("model", _gpt_unread),
        architecture.limit_row("model"),
        _TIED,
        *data.tokenizer("gpt"),
        *data.GPT,
        *under(
            "model",
            [
                converts("window_size", "model.window", rules.window, "[LEFT, 0]."),
                sets(
                    "num_moe_experts",
                    "model.moe.num_experts",
                    _experts,
                    "Every layer, top-2 and no balancing loss, unless they are set.",
                ),
                *when(
                    lambda given: given.get("model.num_moe_experts", 1) > 1,
                    "It is read only with experts.",
                    _EXPERTS,
                ),
                *when(
                    lambda given: given.get("model.name") == "megatron_falcon_gpt",
                    "Only Falcon's layer reads it.",
                    [
                        switch(sets(f"mcore_customization_config.{key}", "model.branches", _falcon))
                        for key in _FALCON
                    ],
                ),
                *refused(
                    "name",
                    "The block has no such form; docs/models.md lists what it has.",
                    (False, "megatron_falcon_gpt", "megatron_gpt_full_te_layer_autocast", "te_gpt"),
                ),
                *refused(
                    "apply_embedding_scaling mcore_customization_config.* hyena.* use_soft_prompts",
                    "The block has no such part; docs/models.md lists what it has.",
                ),
                *no_effect(
                    "use_loss_mask sample_weight", "Each loss is a mean over the global batch's tokens."
                ),
            ],
        ),
    ],
    {**_DEFAULTS, "model.family": "gpt", "validation.drop_last": True},
)


def _bert_version(given: Given) -> str:
    """Returns the NeMo version that a BERT file is for, which shows in the keys that it has."""
    later = ("add_pooler", "add_lm_head", "transformer_block_type")
    return (
        "2.0"
        if any(f"model.{key}" in given for key in later)
        else "1.23"
        if "model.mcore_bert" in given
        else "1.16"
    )


def _bert_unread(key: str, given: Given) -> str | None:
    """Returns the reason why NeMo's BERT ignores an architecture key, or None."""
    is_read = architecture.is_core(given) or (key == "normalization" and _bert_version(given) == "2.0")
    if key in ("activation", "normalization") and not is_read:
        field = "norm" if key == "normalization" else key
        return f"NeMo {_bert_version(given)}'s BERT does not read it; use megalith.model.{field}."
    return None


def _binary_head(value: Any, _: Given) -> dict[str, Any]:
    size = 2 if rules.truth(value) else 0
    return {"model.sentence_head_layers": size, "model.token_types": size}


BERT = Dialect(
    "NeMo's Megatron BERT",
    [
        *_COMMON,
        *replacing(
            architecture.stack("model", _bert_unread),
            chooses(
                "model.transformer_block_type", "model.norm_position", {"pre_ln": "pre", "post_ln": "post"}
            ),
        ),
        architecture.limit_row("model"),
        _TIED,
        *data.tokenizer("bert"),
        *data.BERT,
        sets("model.bert_binary_head", "model.sentence_head_layers model.token_types", _binary_head),
        *refused("model.add_lm_head", "Pretraining needs the masked-token head; set it to true.", (True,)),
        *no_effect("model.add_pooler", "The pooler exists only with the sentence head, which alone uses it."),
    ],
    {**_DEFAULTS, "model.family": "bert", "precision.hysteresis": 1},
    _bert_version,
)


def _like_encoder(row: Option) -> Option:
    """Returns a decoder's row that must agree with the encoder's, since both stacks are built from one block."""
    key = row.key.replace(".decoder.", ".encoder.")

    def rule(value: Any, given: Given) -> dict[str, Any]:
        """Translates a decoder's key, and refuses a value that differs from the encoder's."""
        if key in given and given[key] != value:
            raise ValueError(f"the stacks may differ only in their layers, and {key} is {given[key]!r}")
        return {} if key in given else dict(row.values(value, given))

    return replace(row, rule=rule, note="It must be the encoder's.") if row.fate == "honoured" else row


def _t5_stack(section: str) -> list[Option]:
    """Returns the rows of T5's encoder or decoder section."""
    return [
        *architecture.stack(section),
        *under(
            section,
            [
                *engine.recomputation(section),
                sets("fp32_residual_connection", "precision.fp32_residual"),
                *refused("arch", "Both stacks are transformers; use transformer.", ("transformer",)),
                *refused("num_moe_experts", "Only a GPT has experts; use 1.", (1,)),
                *no_effect(
                    "moe_frequency moe_dropout hidden_steps num_self_attention_per_cross_attention",
                    "It is read only with experts, or by a perceiver.",
                ),
                *no_effect("grad_div_ar_fusion", rules.BLOCKWISE_REDUCTION),
                *no_effect("enable_megatron_timers", rules.OWN_LOGS),
            ],
        ),
    ]


def _t5_limit(value: Any, given: Given) -> dict[str, Any]:
    is_learned = architecture.position_kind("model.encoder", given) == "learned_absolute"
    return {"model.max_positions": value, "model.share_positions": is_learned}


T5 = Dialect(
    "NeMo's Megatron T5",
    [
        *_COMMON,
        *architecture.stack("model"),  # NeMo 1.8 has no sections for the stacks.
        *_t5_stack("model.encoder"),
        *replacing(
            map(_like_encoder, _t5_stack("model.decoder")),
            sets("model.decoder.num_layers", "model.num_decoder_layers"),
        ),
        replace(
            architecture.limit_row("model.encoder"),
            rule=_t5_limit,
            note="The stacks share their learned position embedding.",
        ),
        *data.tokenizer("t5"),
        *data.T5,
        *under(
            "model",
            [
                sets("embedding_init_method_std", "model.embedding_init_std"),
                sets("embedding_dropout", "model.embedding_dropout"),
                sets("share_decoder_tokens_head_embeddings", "model.tie_embeddings"),
                sets("tokens_head_bias", "model.output_bias"),
                *refused(
                    "share_token_embeddings",
                    "The stacks share their token embeddings; set it to true.",
                    (True,),
                ),
                *refused(
                    "encoder_arch decoder_arch",
                    "Both stacks are transformers; use transformer.",
                    ("transformer",),
                ),
                *refused("label_smoothing hiddens.*", "The loss is plain cross-entropy; remove it."),
            ],
        ),
    ],
    {**_DEFAULTS, "model.family": "t5"},
)
