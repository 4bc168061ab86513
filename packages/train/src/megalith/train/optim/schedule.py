"""Learning-rate schedules, equal to NeMo's and Megatron's."""

import math
from collections.abc import Callable

from megalith.train.config.optimization import ScheduleConfig
from megalith.train.config.optimizers import BuiltInOptimizer, OptimizerConfig

# From the share of the decay that has passed to the share of the way from the floor to the peak.
_DECAYS: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "exponential": lambda done: 2 * 0.5**done - 1,
    "minus_sqrt": lambda done: 1 - math.sqrt(done),
}


def learning_rate(
    config: ScheduleConfig, peak: float, run_length: int, elapsed: int, origin: int = 0
) -> float:
    """Returns the rate after `elapsed` updates (or samples). `origin` is where the schedule was restarted."""
    length = config.length or run_length
    warmup = config.warmup if config.warmup_fraction is None else int(config.warmup_fraction * length)
    if config.restart_to_fit:
        length -= origin
    time, end, floor = elapsed - origin, length - config.tail, config.min_lr
    lead = 0 if config.warmup_from_zero else 1

    if warmup and time <= warmup:
        return config.warmup_start + (peak - config.warmup_start) * (time + lead) / (warmup + lead)
    if config.kind == "constant":
        return peak
    if time > end or end <= warmup:
        return floor
    if config.kind == "square_root":
        return max(floor, peak * math.sqrt((end - time) / end))
    if config.kind == "square":
        return max(floor, peak * ((end - time) / (end - warmup)) ** 2)
    if config.kind == "inverse_square_root":
        return max(floor, peak * math.sqrt(max(warmup + lead, 1) / max(time + lead, 1)))
    shape, start = (config.wsd_shape, end - config.wsd_length) if config.wsd_length else (config.kind, warmup)
    if config.wsd_fraction:
        shape, start = config.wsd_shape, max(warmup, end - math.ceil(config.wsd_fraction * length))
    return floor + (peak - floor) * _DECAYS[shape](max(0, time - start) / (end - start))


def role_schedules(
    config: ScheduleConfig, optimizer: OptimizerConfig
) -> dict[str, tuple[ScheduleConfig, float]]:
    """Returns the schedule and the peak rate of each role of parameter that has rates of its own."""
    found = {}
    for role, own in optimizer.roles if isinstance(optimizer, BuiltInOptimizer) else ():
        if own.lr is not None or own.min_lr is not None:
            peak = optimizer.lr if own.lr is None else own.lr
            floor = peak * config.min_lr / (optimizer.lr or 1) if own.min_lr is None else own.min_lr
            found[role] = (
                config.model_copy(update={"min_lr": floor, "warmup_start": min(config.warmup_start, peak)}),
                peak,
            )
    return found
