"""LAMB (arXiv 1904.00962): AdamW's update, resized for each tensor to the norm of its weights."""

from collections.abc import Sequence

import torch

from megalith.train.config.optimizers import LambConfig
from megalith.train.interfaces.optimizer import Optimizer, TrainedParameter


class Lamb(Optimizer):
    state_names = ("mean", "variance")

    def start(self, parameters: Sequence[TrainedParameter], config: LambConfig, updates: int) -> None:
        super().start(parameters, config, updates)
        self._config = config

    def update(self, parameters: Sequence[TrainedParameter], lr: float) -> None:
        config, squares = self._config, {}
        first, second = (
            1 - beta ** (self.updates + 1) * config.bias_correction for beta in (config.beta1, config.beta2)
        )
        for p in parameters:
            mean = p.state["mean"].lerp_(p.gradient, 1 - config.beta1)
            variance = p.state["variance"].lerp_(p.gradient.square_(), 1 - config.beta2)
            # The update takes the gradient's memory.
            update = torch.div(variance, second, out=p.gradient).sqrt_().add_(config.epsilon).mul_(first)
            decayed = p.weight - 1 if config.is_centred(p.role) else p.weight
            torch.div(mean, update, out=update).add_(decayed, alpha=config.decay_of(p.role))
            squares[p.name] = torch.stack([decayed.square().sum(), update.square().sum()])
        squares = self.parts.sum(squares, lambda _: 2)
        for p in parameters:
            if self._is_resized(p):
                weight_norm, update_norm = norms = squares[p.name].sqrt()
                p.gradient.mul_((weight_norm / update_norm).where(norms.all(), 1))
            p.weight.sub_(p.gradient, alpha=p.lr)

    def _is_resized(self, parameter: TrainedParameter) -> bool:
        if self._config.trust == "decayed":
            return self._config.decay_of(parameter.role) > 0
        return self._config.trust == "all" or parameter.role not in ("bias", "norm")
