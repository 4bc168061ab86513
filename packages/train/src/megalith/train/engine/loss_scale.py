"""Scales the loss in fp16, so that small gradients do not underflow."""

import copy
import math
from collections.abc import Callable
from typing import Protocol, TypeVar

from megalith.train.checkpoint.progress import LossScaleState
from megalith.train.config.optimization import PrecisionConfig


class _Step(Protocol):
    """The part of a step's result that the loss scaler reads."""

    @property
    def loss(self) -> float: ...
    @property
    def skipped(self) -> bool: ...


_Result = TypeVar("_Result", bound=_Step)


def run_scaled(
    step: Callable[[float], _Result], state: LossScaleState | None, config: PrecisionConfig
) -> tuple[_Result, float]:
    """Takes a step, at ever lower loss scales while its gradient overflows. Returns the scale that it ended with."""
    if state is None:
        return step(1.0), 1.0
    scale, trial = state.scale, copy.copy(state)
    lowest = config.fixed_scale or config.min_scale
    # A loss that is not finite overflowed before it was scaled.
    while (result := step(scale)).skipped and math.isfinite(result.loss) and scale > lowest:
        update_loss_scale(trial, config, overflowed=True)
        scale = max(scale / 2, lowest)
    # If no scale helped, this batch says little about the others, and should not drag the scale to its floor.
    if not result.skipped:
        vars(state).update(vars(trial))
    update_loss_scale(state, config, result.skipped)
    return result, scale


def update_loss_scale(state: LossScaleState, config: PrecisionConfig, overflowed: bool) -> None:
    """Applies Megatron's rule: halves the scale after repeated overflows, and doubles it after enough clean steps."""
    if config.fixed_scale:
        return
    if overflowed:
        state.clean_steps = 0
        state.tolerance -= 1
        if state.tolerance <= 0:
            state.scale = max(state.scale / 2, config.min_scale)
        return
    state.clean_steps += 1
    if state.clean_steps >= config.growth_interval:
        state.scale, state.clean_steps, state.tolerance = state.scale * 2, 0, config.hysteresis
