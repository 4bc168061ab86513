"""Megatron's flags for batches, the optimizer, its schedule and number formats."""

from typing import Any

from megalith.train.dialects import rules
from megalith.train.dialects.megatron.rows import (
    idle,
    integer,
    many,
    on,
    only_with,
    unbuilt,
)
from megalith.train.dialects.option import (
    Given,
    Option,
    chooses,
    converts,
    pick,
    plain,
    sets,
    switch,
    when,
)
from megalith.train.errors import TrainError

_DECAY_STYLES = {
    "constant": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "inverse-square-root": "inverse_square_root",
    "WSD": "wsd",
}


_MAGNITUDES = {"K": 1e3, "M": 1e6, "B": 1e9, "T": 1e12}
_E4M3 = "Gradients are in e4m3 too, in either format, since each token has its own scale."
_BF16_ENDS = ("--num-layers-at-start-in-bf16", "--num-layers-at-end-in-bf16")


def _bf16_layers(_: Any, given: Given) -> dict[str, Any]:
    return {"precision.bf16_layers": [integer(given.get(flag, 1)) for flag in _BF16_ENDS]}


def _precision(flag: str, dtype: str) -> Option:
    """Returns the option for --fp16 or --bf16, which sets the dtype and half-precision weights."""

    def rule(_: Any, given: Given) -> dict[str, Any]:
        if "--fp16" in given and "--bf16" in given:
            raise TrainError("--fp16 and --bf16 are both given; keep one.")
        return {"precision.dtype": dtype, "precision.half_weights": True}

    return switch(sets(flag, "precision.dtype precision.half_weights", rule))


def _train_samples(value: Any, given: Given) -> dict[str, Any]:
    if "--train-iters" in given:
        raise TrainError("--train-iters and --train-samples are both given; keep one.")
    return {"duration.samples": value, "schedule.unit": "samples"}


def _stages(value: Any, given: Given) -> list[list[int]]:
    """Returns [samples, batch size] for each TOKENS:SIZE entry of --step-batch-size-schedule."""

    def number(text: str) -> int:
        return int(float(text.rstrip("KMBT")) * _MAGNITUDES.get(text[-1:], 1))

    length = max(1, integer(given.get("--seq-length", given.get("--encoder-seq-length", 1))))
    entries = (entry.partition(":") for entry in rules.split(value).upper().split(","))
    return sorted([number(tokens) // length, number(size)] for tokens, _, size in entries)


def _step_schedule(value: Any, given: Given) -> dict[str, Any]:
    stages = _stages(value, given)
    return {"batch.stages": stages, "batch.global_size": stages[-1][1]}


def _samples_per_step(given: Given) -> int | None:
    """Returns the final batch size if the schedule must count samples, as Megatron's does, and otherwise None.

    Counting steps gives the same rates, unless the batch varies or an inverse square root has no warm-up.
    """
    if schedule := given.get("--step-batch-size-schedule"):
        return _stages(schedule, given)[-1][1]
    warms_up = any(plain(given.get(flag, 0)) for flag in ("--lr-warmup-iters", "--lr-warmup-fraction"))
    is_scaled = given.get("--lr-decay-style") == "inverse-square-root" and not warms_up
    counts_samples = (is_scaled or "--rampup-batch-size" in given) and "--global-batch-size" in given
    return integer(given["--global-batch-size"]) if counts_samples else None


def _train_iters(value: Any, given: Given) -> dict[str, Any]:
    """Translates --train-iters into the run's length, and into the schedule's if that counts samples."""
    size = _samples_per_step(given)
    return {"duration.steps": value} | (
        {"schedule.unit": "samples", "schedule.length": integer(value) * size} if size else {}
    )


def _length(flag: str, field: str, run_flag: str) -> Option:
    """Returns the row of a schedule length, which must be in the same unit as the run's length, `run_flag`."""

    def rule(value: Any, given: Given) -> dict[str, Any]:
        """Translates a length of the schedule, which must be in the same unit as the run's."""
        if run_flag not in given and integer(value):
            raise TrainError(f"{flag} goes with {run_flag}; count the run and its schedule in the same unit.")
        size = run_flag == "--train-iters" and _samples_per_step(given)
        return {field: integer(value) * (size or 1)} if run_flag in given else {}

    return sets(flag, field, rule)


def _warmup_fraction(value: Any, given: Given) -> dict[str, Any]:
    """Translates the warm-up's share. Megatron does not round it, so a fractional length is set directly."""
    flags = ("--lr-decay-iters", "--train-iters", "--lr-decay-samples", "--train-samples")
    size = "--train-iters" in given and _samples_per_step(given)
    warmup = float(value) * integer(next((given[flag] for flag in flags if flag in given), 0)) * (size or 1)
    is_plain = warmup.is_integer() or any(
        plain(given.get(f"--lr-warmup-{unit}", 0)) for unit in ("iters", "samples")
    )
    return {"schedule.warmup_fraction": value} if is_plain else {"schedule.warmup": warmup}


def _is_wsd(given: Given) -> bool:
    return str(given.get("--lr-decay-style")).upper() == "WSD"


_UNITS = ("iters", "samples")

OPTIONS = [
    sets("--seed", "seed"),
    sets("--micro-batch-size", "batch.micro_size"),
    sets("--global-batch-size", "batch.global_size"),
    many(sets("--rampup-batch-size", "batch.ramp")),
    many(
        sets(
            "--step-batch-size-schedule",
            "batch.stages batch.global_size",
            _step_schedule,
            "TOKENS:SIZE ..., as in 0:16 2.4B:320.",
        )
    ),
    *idle(
        "decrease-batch-size-if-needed",
        "A batch size that the ranks cannot share is refused, with the nearest that they can.",
    ),
    sets("--train-iters", "duration.steps", _train_iters),
    sets("--train-samples", "duration.samples schedule.unit", _train_samples),
    sets("--lr", "optimizer.lr"),
    sets("--clip-grad", "optimizer.clip"),
    sets("--min-lr", "schedule.min_lr"),
    chooses("--lr-decay-style", "schedule.kind", _DECAY_STYLES),
    *(
        _length(f"--lr-{name}-{unit}", f"schedule.{field}", f"--train-{unit}")
        for unit in _UNITS
        for name, field in (("decay", "length"), ("warmup", "warmup"))
    ),
    sets("--lr-warmup-fraction", "schedule.warmup_fraction", _warmup_fraction),
    sets("--lr-warmup-init", "schedule.warmup_start"),
    *when(
        _is_wsd,
        "It is read only with --lr-decay-style WSD.",
        [
            *(_length(f"--lr-wsd-decay-{unit}", "schedule.wsd_length", f"--train-{unit}") for unit in _UNITS),
            sets("--lr-wsd-decay-style", "schedule.wsd_shape"),
        ],
    ),
    *idle(
        "override-opt_param-scheduler override-opt-param-scheduler override-lr-scheduler",
        "The schedule follows the current settings.",
    ),
    *(
        on(f"--use-checkpoint-{name}-scheduler", {"checkpoint.load_schedule": True})
        for name in ("lr", "opt_param", "opt-param")
    ),
    *unbuilt("weight-decay-incr-style", "Weight decay is constant; set --weight-decay.", "constant"),
    *idle(
        "start-weight-decay end-weight-decay", "It is read only with a changing --weight-decay-incr-style."
    ),
    *unbuilt(
        "iterations-to-skip result-rejected-tracker-filename",
        "Only a step whose gradients are not finite is skipped; remove it.",
    ),
    *unbuilt("freeze-all-layers", "To train a part of the model, add megalith.lora.rank=8."),
    *unbuilt("batch-size", "Megatron refuses it too; use --micro-batch-size."),
    *unbuilt("warmup", "Megatron refuses it too; use --lr-warmup-fraction."),
    _precision("--fp16", "fp16"),
    _precision("--bf16", "bf16"),
    converts("--loss-scale", "precision.fixed_scale", lambda scale: float(scale) or None),
    sets("--initial-loss-scale", "precision.initial_scale"),
    sets("--min-loss-scale", "precision.min_scale"),
    converts("--loss-scale-window", "precision.growth_interval", float),
    sets("--hysteresis", "precision.hysteresis"),
    on("--fp32-residual-connection", {"precision.fp32_residual": True}),
    on("--fp16-lm-cross-entropy", {"precision.half_softmax": True}),
    *only_with("bf16", [on("--grad-reduce-in-bf16", {"precision.reduce_dtype": "bf16"})]),
    *idle("calculate-per-token-loss", "Each loss is always a mean over the global batch's tokens."),
    *idle(
        "accumulate-allreduce-grads-in-fp32 fp32-allreduce disable-bf16-reduced-precision-matmul output-logit-dtype",
        "Gradients are summed in fp32, and products and softmaxes accumulate in it.",
    ),
    *idle(
        """
        use-precision-aware-optimizer main-grads-dtype main-params-dtype exp-avg-dtype exp-avg-sq-dtype
        megatron-fsdp-main-* megatron-fsdp-grad-comm-dtype use-bnb-optimizer
    """,
        "It only saves memory by lowering precision. Master weights, gradients and moments stay in fp32; "
        "--use-distributed-optimizer saves memory too.",
    ),
    converts("--fp8-format", "precision.fp8", lambda name: pick(name, {"e4m3": True, "hybrid": True}), _E4M3),
    *(on(flag, {"precision.fp8": True}, _E4M3) for flag in ("--fp8-e4m3", "--fp8-hybrid")),
    *only_with(
        "fp8-format fp8-e4m3 fp8-hybrid",
        [
            switch(sets("--first-last-layers-bf16", "precision.bf16_layers", _bf16_layers)),
            *only_with(
                "first-last-layers-bf16",
                [sets(flag, "precision.bf16_layers", _bf16_layers) for flag in _BF16_ENDS],
            ),
        ],
    ),
    *idle(
        """
        fp8-* no-fp8-wgrad disable-fp8-wgrad reuse-grad-buf-for-mxfp8-param-ag keep-fp8-transpose-cache*
        load-main-params-from-ckpt
    """,
        rules.FP8_RECIPE,
    ),
    *unbuilt(
        "fp4-format te-precision-config-file",
        "There is no FP4 or Transformer Engine; use bf16 or --fp8-format.",
    ),
    *idle("fp4-*", "It only configures FP4."),
]
