"""Settings for batches, the optimizer, its schedule and number formats."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from megalith.train.config.optimizers import OptimizerConfig as OptimizerConfig
from megalith.train.config.section import Section


class BatchConfig(Section):
    """Says how many samples a step has, and how they are cut into micro-batches."""

    micro_size: PositiveInt
    """Samples in one forward pass on one rank. It changes memory and speed, never the result."""
    global_size: PositiveInt | None = None
    """Samples in one optimizer step; null is micro_size x data-parallel ranks x accumulation."""
    accumulation: PositiveInt = 1
    """Forward passes per step on each rank, when global_size is null."""
    shared: bool = False
    """Lower micro_size, so that the ranks share global_size or else one micro-batch. On if micro_size is left out."""
    ramp: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    """[start, increment, samples]: the batch grows from start to global_size over that many samples."""
    stages: list[tuple[NonNegativeInt, PositiveInt]] | None = Field(None, min_length=1)
    """[[samples, size], ...]: the batch takes each size from so many samples on, and the last size is global_size."""

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        """Refuses a batch size that is set in two ways, and stages that do not lead from 0 to the global size."""
        if self.stages:
            self.refuse_changed("batch", ("ramp",), "and `batch.stages` are both set; keep one")
            starts = [start for start, _ in self.stages]
            if starts[0] or starts != sorted(set(starts)) or self.stages[-1][1] != self.global_size:
                raise ValueError("`batch.stages` must rise from 0 samples, and end at `batch.global_size`")
        if self.global_size is not None:
            reason = "must be 1: `batch.global_size` already sets the accumulation, so raise that instead"
            self.refuse_changed("batch", ("accumulation",), reason)
        return self

    def on(self, replicas: int) -> Self:
        """Returns these settings with the micro-batch size that each of so many data-parallel ranks takes."""
        if not self.shared:
            return self
        if self.global_size is None:
            size = -(-self.micro_size // replicas)
        else:
            share = max(1, self.global_size // replicas)
            size = max(size for size in range(1, min(share, self.micro_size) + 1) if share % size == 0)
        return self.model_copy(update={"micro_size": size})


class ScheduleConfig(Section):
    """Says how the learning rate changes over the run."""

    kind: Literal["constant", "linear", "cosine", "square", "square_root", "inverse_square_root", "wsd"] = (
        "constant"
    )
    """The learning rate's shape after warm-up; wsd holds the peak and decays over the last wsd_length."""
    unit: Literal["steps", "samples"] = "steps"
    """What the schedule's lengths count. Skipped steps are not counted."""
    warmup: NonNegativeFloat = 0
    """Length of the linear warm-up."""
    warmup_fraction: float | None = Field(None, ge=0, le=1)
    """The warm-up as a share of the schedule's length, in place of schedule.warmup."""
    warmup_from_zero: bool = False
    """Warm up as t / W, so that the first update has rate 0, and not as (t + 1) / (W + 1)."""
    warmup_start: NonNegativeFloat = 0
    """The rate that the warm-up rises from."""
    length: PositiveInt | None = None
    """Where the schedule ends, warm-up included; null is the end of the run."""
    tail: NonNegativeInt = 0
    """How much of the end of the schedule is spent at min_lr."""
    min_lr: NonNegativeFloat = 0
    """The rate that the decay ends at."""
    wsd_length: PositiveInt | None = None
    """Length of wsd's final decay."""
    wsd_fraction: float | None = Field(None, gt=0, le=1)
    """wsd's final decay as a share of the schedule's length. It never begins before the warm-up ends."""
    wsd_shape: Literal["exponential", "linear", "cosine", "minus_sqrt"] = "exponential"
    """Shape of wsd's final decay."""
    restart: bool = False
    """On a resume, begin the schedule again, warm-up included. Moments and data position carry on."""
    restart_to_fit: bool = False
    """With restart, shorten the schedule by what has already run, so that it still ends with the run."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Refuses lengths that are set in two ways or missing, and settings that would have no effect."""
        if self.warmup_fraction is not None:
            self.refuse_changed(
                "schedule", ("warmup",), "and `schedule.warmup_fraction` are both set; keep one"
            )
        if self.kind != "wsd":
            self.refuse_changed(
                "schedule", ("wsd_length", "wsd_fraction", "wsd_shape"), "needs `schedule.kind` to be wsd"
            )
        elif self.wsd_fraction is not None:
            self.refuse_changed(
                "schedule", ("wsd_length",), "and `schedule.wsd_fraction` are both set; make one null"
            )
        elif self.wsd_length is None:
            raise ValueError("a wsd schedule needs `schedule.wsd_length`, or `schedule.wsd_fraction`")
        if not self.restart:
            self.refuse_changed("schedule", ("restart_to_fit",), "needs `schedule.restart` too")
        return self


class PrecisionConfig(Section):
    """Says which number formats a run computes in, and how fp16 scales its loss."""

    dtype: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The type of matrix products. auto: bf16 where the hardware is fast at it, else fp16 on GPUs, else fp32."""
    tf32: bool = False
    """fp32 on an Ampere or later GPU: round the inputs of matrix products to 10 bits, for the tensor cores."""
    half_weights: bool | None = None
    """Compute with half-precision weights over fp32 masters (O2), instead of autocast. null: on for Megalith's own
    models on a GPU or with fp8, and as before in a resumed run."""
    fp8: bool = False
    """In a bf16 run, multiply in FP8 in the blocks' wide linear layers. A CPU emulates it."""
    bf16_layers: tuple[NonNegativeInt, NonNegativeInt] = (0, 0)
    """fp8: [first, last], how many layers at each end of the model stay in bf16."""
    fp32_residual: bool = False
    """With half_weights, keep the residual stream in fp32, as autocast always does."""
    half_softmax: bool = False
    """Take the loss's softmax in half precision, without first casting the logits to fp32."""
    reduce_dtype: Literal["fp32", "bf16", "fp16"] = "fp32"
    """The type in which data-parallel ranks sum their gradients."""
    initial_scale: PositiveFloat = 2.0**16
    """fp16: the first loss scale."""
    min_scale: PositiveFloat = 1
    """fp16: the lowest loss scale. A batch that overflows runs again at lower ones, and is skipped only at this."""
    growth_interval: PositiveInt = 1000
    """fp16: clean steps in a row after which the scale doubles."""
    hysteresis: PositiveInt = 2
    """fp16: overflows since the last doubling that it takes for the scale to start halving."""
    fixed_scale: PositiveFloat | None = None
    """fp16: a loss scale that never changes, so a batch that overflows is skipped."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Refuses TF32 without fp32, FP8 without bf16, and `bf16_layers` without FP8."""
        if self.dtype != "fp32":
            self.refuse_changed("precision", ("tf32",), "needs `precision.dtype` to be fp32")
        if self.dtype not in ("auto", "bf16"):
            self.refuse_changed("precision", ("fp8",), "needs `precision.dtype` to be bf16")
        if not self.fp8:
            self.refuse_changed("precision", ("bf16_layers",), "needs `precision.fp8` too")
        return self
