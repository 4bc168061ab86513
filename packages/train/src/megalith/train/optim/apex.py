"""NVIDIA Apex's fused optimizer, with the moments that torch's would have."""

import importlib
from collections.abc import Sequence

import torch
from torch import Tensor

from megalith.train.config.optimizers import AdamMoments
from megalith.train.interfaces.optimizer import TrainedParameter
from megalith.train.optim.adamw import AdamW


class ApexAdamW(AdamW):
    """Calls Apex's FusedAdam in the form that reads the gradients' scale and the overflow flag on the device."""

    capturable = False  # Each step rebinds its counts and gradients in Python.

    def start(self, parameters: Sequence[TrainedParameter], config: AdamMoments, updates: int) -> None:
        super().start(parameters, config, updates)
        self._updates = next(iter(self._steps.values())).int()[None]
        groups = [
            {
                "params": [parameter.weight for parameter in group],
                "weight_decay": weight_decay * self._is_decoupled,
            }
            for (weight_decay, _, _), group in self._groups.items()
        ]
        self._fused = importlib.import_module("apex.optimizers").FusedAdam(
            groups, betas=(config.beta1, config.beta2), eps=config.epsilon, capturable=True
        )
        for p in parameters:
            self._fused.state[p.weight] = {"exp_avg": p.state["mean"], "exp_avg_sq": p.state["variance"]}

    def step(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        self._decay_gradients(divisor)
        for group, parameters in zip(self._fused.param_groups, self._groups.values(), strict=True):
            group["lr"].fill_(parameters[0].lr)
            # Apex counts by the previous step's overflow flag, so the count and the flag are set here.
            group["step"] = self._updates.clone()
            for parameter in parameters:
                parameter.weight.grad = parameter.gradient
        self._fused._dummy_overflow_buf.zero_()
        self._fused.step(grad_scaler=_Scaler(divisor, skip))
        self._fused.zero_grad()
        self._recentre(skip)
        self._updates += 1 - skip.int()


class _Scaler:
    """Stands in for torch's GradScaler, with the two methods that FusedAdam calls."""

    def __init__(self, divisor: Tensor, skip: Tensor) -> None:
        self._divisor, self._skip = divisor, skip

    def _check_inf_per_device(self, _: object) -> dict[torch.device, Tensor]:
        return {self._skip.device: self._skip}

    def _get_scale_async(self) -> Tensor:
        return self._divisor
