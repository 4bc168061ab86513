"""The `model.optim` keys, which all NeMo 1.x files share."""

from typing import Any

from megalith.train.settings.dialects import rules
from megalith.train.settings.dialects.option import (
    Given,
    chooses,
    converts,
    no_effect,
    pick,
    refused,
    sets,
    under,
    when,
)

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
}


def _schedule(value: Any, given: Given) -> dict[str, Any]:
    kind = pick(value, _SCHEDULES)
    has_tail = any(given.get(f"model.optim.sched.constant_{unit}") for unit in ("steps", "ratio"))
    floor = {"schedule.min_lr": 1e-5} if kind == "square" else {}
    return {"schedule.kind": kind, "schedule.warmup_from_zero": kind == "cosine" and has_tail, **floor}


def _tail_share(value: Any, given: Given) -> dict[str, Any]:
    steps = given.get("model.optim.sched.max_steps", given.get("trainer.max_steps", -1))
    if value and steps < 0:
        raise ValueError("it needs trainer.max_steps; give model.optim.sched.constant_steps instead")
    return {"schedule.tail": int(value * steps)}


def _optimizer(value: Any, given: Given) -> dict[str, Any]:
    if value == "adam" and given.get("model.optim.weight_decay"):
        raise ValueError("its weight decay goes through the gradient, which is not built; use adamw")
    return pick(value, _OPTIMIZERS)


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
            "parallel.sharding",
            _optimizer,
            f"One of {', '.join(_OPTIMIZERS)}. The distributed ones shard their state.",
        ),
        sets("lr", "optimizer.lr"),
        sets("weight_decay", "optimizer.weight_decay"),
        sets("betas", "optimizer.beta1 optimizer.beta2", _betas),
        sets("eps", "optimizer.epsilon"),
        chooses("grad_sync_dtype", "precision.reduce_dtype", rules.PRECISIONS),
        *refused("dtype", "The optimizer's state is fp32; remove it.", ("fp32", 32)),
        *refused("amsgrad", "It is not built; set it to false."),
        *refused("adam_w_mode bias_correction", "It is always on; set it to true.", (True,)),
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
        *under("sched", _SCHEDULE),
    ],
)
