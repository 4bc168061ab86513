"""LAMB (arXiv 1904.00962): AdamW's update, resized for each tensor to the norm of its weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from megalith.train.config.optimizers import LambConfig
from megalith.train.interfaces.optimizer import TrainedParameter
from megalith.train.optim.capturable import CapturableOptimizer


class Lamb(CapturableOptimizer):
    """Takes the norms of whole parameters, so the result does not depend on how they are split."""

    state_names = ("mean", "variance")

    def start(self, parameters: Sequence[TrainedParameter], config: LambConfig, updates: int) -> None:
        super().start(parameters, config, updates)
        self._config = config

    def masked_update(self, number: Tensor, applies: Tensor) -> None:
        config, squares, betas = self._config, {}, (self._config.beta1, self._config.beta2)
        first, second = ((1 - beta**number * config.bias_correction).float() for beta in betas)
        mean_share, variance_share = (applies * (1 - beta) for beta in betas)
        for p in self.parameters:
            mean = p.state["mean"].lerp_(p.gradient, mean_share)
            variance = p.state["variance"].lerp_(p.gradient.square_(), variance_share)
            # The update takes the gradient's memory.
            update = torch.div(variance, second, out=p.gradient).sqrt_().add_(config.epsilon).mul_(first)
            decayed = p.weight - 1 if config.is_centred(p.role) else p.weight
            torch.div(mean, update, out=update).add_(decayed, alpha=config.decay_of(p.role))
            squares[p.name] = torch.stack([decayed.square().sum(), update.square().sum()])
        squares = self.parts.sum(squares, lambda _: 2)
        for p in self.parameters:
            rate = p.rate * applies
            if self._is_resized(p):
                weight_norm, update_norm = norms = squares[p.name].sqrt()
                rate = rate * (weight_norm / update_norm).where(norms.all(), 1)
            p.weight.addcmul_(p.gradient, rate, value=-1)

    def _is_resized(self, parameter: TrainedParameter) -> bool:
        """Returns whether a parameter's step is multiplied by the trust ratio."""
        if self._config.trust == "decayed":
            return self._config.decay_of(parameter.role) > 0
        return self._config.trust == "all" or parameter.role not in ("bias", "norm")
