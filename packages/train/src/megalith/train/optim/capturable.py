"""A base for optimizers that decide on the device whether a step is skipped, so that a CUDA graph can record them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megalith.train.interfaces.optimizer import Optimizer, TrainedParameter


class CapturableOptimizer(Optimizer):
    """Runs `masked_update` in every step. In a skipped one the gradients are zero, and it must change nothing."""

    def start(self, parameters: Sequence[TrainedParameter], config: Any, updates: int) -> None:
        super().start(parameters, config, updates)
        self.capturable = not self.parts.are_split  # Sums over parts take a collective.
        self._updates = torch.full((), updates, dtype=torch.float64, device=self.world.device)

    def step(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        self.step_masked(self.parameters, divisor, skip)

    def step_masked(self, parameters: Sequence[TrainedParameter], divisor: Tensor, skip: Tensor) -> None:
        """Divides the gradients of these parameters, or zeroes them if `skip` is 1, and then updates."""
        is_skipped = skip.bool()
        for parameter in parameters:
            parameter.gradient.div_(divisor).masked_fill_(is_skipped, 0)
        self.masked_update(self._updates + 1, 1 - skip)
        self._updates += 1 - skip

    def masked_update(self, number: Tensor, applies: Tensor) -> None:
        """Changes the weights and the state. `number` counts this update from 1, in fp64; `applies` is 1 or 0."""
        raise NotImplementedError
