"""The `model.optim` keys, which all NeMo 1.x files share."""

from typing import Any

from megalith.train.dialects import rules
from megalith.train.dialects.option import (
    Given,
    Option,
    chooses,
    converts,
    no_effect,
    pick,
    refused,
    sets,
    switch,
    under,
    when,
)
from megalith.train.errors import TrainError

_SCHEDULES = {
    "CosineAnnealing": "cosine",
    "SquareRootAnnealing": "square_root",
    "InverseSquareRootAnnealing": "inverse_square_root",
    "WarmupAnnealing": "linear",
    "WarmupPolicy": "constant",
    "SquareAnnealing": "square",
    "PolynomialDecayAnnealing": "linear",
}


_SHARDED = {"parallel.sharding": "optimizer"}
_OPTIMIZERS: dict[str, dict[str, Any]] = {
    "fused_adam": {},
    "megatron_fused_adam": {},
    "adamw": {"optimizer.weight_decay": 0.01},
    "adam": {},
    "distributed_fused_adam": _SHARDED,
    "mcore_distributed_optim": _SHARDED,
    "lamb": {"optimizer.kind": "lamb", "optimizer.trust": "decayed", "optimizer.weight_decay": 0.01},
    "adafactor": {"optimizer.kind": "adafactor"},
}


def _schedule(value: Any, given: Given) -> dict[str, Any]:
    """Translates the scheduler's name, with the details in which NeMo's schedulers differ from each other."""
    kind = pick(value, _SCHEDULES)
    has_tail = any(given.get(f"model.optim.sched.constant_{unit}") for unit in ("steps", "ratio"))
    floor = {"schedule.min_lr": 1e-5} if kind == "square" else {}
    return {"schedule.kind": kind, "schedule.warmup_from_zero": kind == "cosine" and has_tail, **floor}


def _tail_share(value: Any, given: Given) -> dict[str, Any]:
    """Translates `constant_ratio` into the number of steps at the end that keep the minimum rate."""
    steps = given.get("model.optim.sched.max_steps", given.get("trainer.max_steps", -1))
    if value and steps < 0:
        raise ValueError("it needs trainer.max_steps; give model.optim.sched.constant_steps instead")
    return {"schedule.tail": int(value * steps)}


def _optimizer(value: Any, given: Given) -> dict[str, Any]:
    """Translates the optimizer's name, with the settings that this name implies in NeMo."""
    if value == "adam" and given.get("model.optim.weight_decay"):
        return {"optimizer.decay_in_gradient": True}
    if value == "lamb":
        return _OPTIMIZERS[value] | _lamb_clip(None, given)
    return pick(value, _OPTIMIZERS) | (_relative_rate(None, given) if _is_relative(given) else {})


def _lamb_clip(_: Any, given: Given) -> dict[str, Any]:
    """Returns the lower of the two gradient limits, since Apex's LAMB clips again after Lightning."""
    limits = (given.get("model.optim.max_grad_norm", 1.0), given.get("trainer.gradient_clip_val", 0))
    return {"optimizer.clip": min((float(limit) for limit in limits if float(limit) > 0), default=0)}


def _is_relative(given: Given) -> bool:
    """Returns whether the optimizer is Adafactor with relative_step, which sets its own learning rate."""
    return given.get("model.optim.name") == "adafactor" and bool(given.get("model.optim.relative_step", True))


def _relative_rate(_: Any, given: Given) -> dict[str, Any]:
    """Translates Adafactor's `relative_step` into a learning rate and a warm-up."""
    if "model.optim.lr" in given:
        raise TrainError(
            "Adafactor takes model.optim.lr only with model.optim.relative_step=false; set that, or make the rate null."
        )
    if given.get("model.optim.warmup_init"):  # The rate then rises by a millionth with each step.
        return {"optimizer.lr": 0.01, "schedule.warmup": 9999}
    return {"optimizer.lr": given.get("model.optim.min_step", 0.01)}


def _epsilon(value: Any, given: Given) -> dict[str, Any]:
    """Translates `eps`, which for Adafactor is a pair: the epsilon and the smallest parameter scale."""
    if given.get("model.optim.name") != "adafactor":
        return {"optimizer.epsilon": value}
    squared, scale = value
    is_scaled = given.get("model.optim.scale_parameter", True)
    return {"optimizer.epsilon": squared} | ({"optimizer.min_parameter_scale": scale} if is_scaled else {})


def _only(name: str, options: list[Option]) -> list[Option]:
    """Returns the rows with the condition that the optimizer has this name."""
    return when(lambda given: given.get("model.optim.name") == name, f"Only {name} reads it.", options)


def _bias_correction(value: Any, given: Given) -> dict[str, Any]:
    """Translates `bias_correction`, which only LAMB can switch off."""
    if given.get("model.optim.name") == "lamb":
        return {"optimizer.bias_correction": value}
    if not rules.truth(value):
        raise ValueError("AdamW always corrects its means; set it to true")
    return {}


def _betas(value: Any, _: Given) -> dict[str, Any]:
    if not isinstance(value, list) or len(value) != 2:
        raise ValueError("give two numbers, such as [0.9,0.98]")
    return {"optimizer.beta1": value[0], "optimizer.beta2": value[1]}


_SCHEDULE = [
    sets("name", "schedule.kind schedule.warmup_from_zero", _schedule, f"One of {', '.join(_SCHEDULES)}."),
    sets("warmup_steps", "schedule.warmup"),
    sets("warmup_ratio", "schedule.warmup_fraction"),
    sets("constant_steps", "schedule.tail"),
    sets("constant_ratio", "schedule.tail", _tail_share),
    *when(
        lambda given: given.get("model.optim.sched.name") != "InverseSquareRootAnnealing",
        "InverseSquareRootAnnealing has no floor.",
        [sets("min_lr", "schedule.min_lr")],
    ),
    *(converts(key, "schedule.length", rules.limit) for key in ("max_steps", "max_steps_for_lr_sched")),
    *refused("last_epoch", "The schedule's position comes from the checkpoint; set it to -1.", (-1,)),
    *refused("power", "Use 1, or SquareAnnealing.", (1,)),
    *refused(
        "cycle reduce_on_plateau hold_steps hold_ratio",
        "The rate warms up once and then decays; megalith.schedule.kind=wsd holds it.",
    ),
    *no_effect("monitor", "Only reduce_on_plateau reads it."),
]

OPTIONS = under(
    "model.optim",
    [
        sets(
            "name",
            "optimizer.kind parallel.sharding",
            _optimizer,
            f"One of {', '.join(_OPTIMIZERS)}. The distributed ones shard their state.",
        ),
        sets("lr", "optimizer.lr"),
        sets("weight_decay", "optimizer.weight_decay"),
        sets("betas", "optimizer.beta1 optimizer.beta2", _betas),
        sets("eps", "optimizer.epsilon", _epsilon),
        switch(sets("bias_correction", "optimizer.bias_correction", _bias_correction)),
        *_only(
            "lamb",
            [
                switch(
                    converts(
                        "use_nvlamb",
                        "optimizer.trust",
                        lambda value: "all" if rules.truth(value) else "decayed",
                    )
                ),
                sets("max_grad_norm", "optimizer.clip", _lamb_clip),
            ],
        ),
        *_only(
            "adafactor",
            [
                *(
                    sets(key, f"optimizer.{key}")
                    for key in ("decay_rate", "beta1", "scale_parameter", "relative_step")
                ),
                sets("clip_threshold", "optimizer.update_clip"),
                *when(
                    _is_relative,
                    "It is read only with relative_step.",
                    [
                        sets("min_step", "optimizer.lr", _relative_rate),
                        switch(sets("warmup_init", "schedule.warmup", _relative_rate)),
                    ],
                ),
            ],
        ),
        chooses("grad_sync_dtype", "precision.reduce_dtype", rules.PRECISIONS),
        *no_effect("dtype with_scaled_states", rules.ONLY_MEMORY),
        *refused("amsgrad", "It is not built; set it to false."),
        *refused("adam_w_mode grad_averaging", "It is always on; set it to true.", (True,)),
        *no_effect(
            """
        bucket_cap_mb overlap_grad_sync overlap_param_sync contiguous_grad_buffer contiguous_param_buffer nccl_ub
        lock_timeout align_grad_reduce align_param_gather average_in_collective ddp_bucket_size overlap_param_gather
        overlap_param_gather_with_optimizer_step delay_param_gather param_sync_dtype store_params store_param_remainders
        distribute_within_nodes check_for_nan_in_grad
    """,
            rules.BLOCKWISE_REDUCTION,
        ),
        *no_effect("capturable fused foreach set_grad_none", "The update is always one fused pass."),
        *when(
            lambda given: not _is_relative(given),
            "Adafactor's relative_step sets its own rate.",
            under("sched", _SCHEDULE),
        ),
    ],
)
