"""Number formats in the forward pass, and fp16's loss scale."""

from contextlib import AbstractContextManager

import torch

from megalith.models import Model
from megalith.train.config.optimization import PrecisionConfig
from megalith.train.progress import LossScaleState

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def autocast(dtype: str, device: torch.device) -> AbstractContextManager[object]:
    """For running a model whose weights are fp32."""
    return torch.autocast(device.type, None if dtype == "fp32" else DTYPES[dtype], enabled=dtype != "fp32")


def keep_residual_in_fp32(model: Model, weight_dtype: torch.dtype) -> None:
    """Widens the stream where it begins, and narrows it again for each norm that reads it."""
    for stack in model.stacks():
        stack.enter.register_forward_hook(lambda _, __, x: x.float())
        for name, module in stack.named_modules():
            if name.endswith("norm") and not isinstance(module, torch.nn.Identity):
                module.register_forward_pre_hook(lambda _, args: args[0].to(weight_dtype))
                module.register_forward_hook(lambda _, __, x: x.float())


def initial_loss_scale(config: PrecisionConfig, saved: LossScaleState | None) -> LossScaleState | None:
    """None where the loss is not scaled."""
    if config.dtype != "fp16":
        return None
    if saved and not config.fixed_scale:
        return saved
    return LossScaleState(config.fixed_scale or config.initial_scale, 0, config.hysteresis)


def update_loss_scale(state: LossScaleState, config: PrecisionConfig, overflowed: bool) -> None:
    """Megatron's rule."""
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
