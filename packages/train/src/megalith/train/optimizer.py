"""AdamW whose state is keyed by parameter name, and whose one pass also unscales, clips and skips."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from megalith.parallel import local_tensor
from megalith.train.config.optimization import OptimizerConfig


class AdamW:
    def __init__(
        self, parameters: Mapping[str, nn.Parameter], config: OptimizerConfig, updates: int = 0
    ) -> None:
        """`updates` is the number already applied, for a resumed run."""
        self._parameters, self._config = parameters, config
        self.state: dict[str, Tensor] = {
            f"optimizer.{moment}.{name}": torch.zeros_like(parameter)
            for name, parameter in parameters.items()
            for moment in ("mean", "variance")
        }
        """The moments, split over the ranks as their parameters are."""
        self._steps = {name: local_tensor(p).new_full((), updates) for name, p in parameters.items()}
        self._groups: dict[float, list[str]] = {}
        for name in parameters:
            is_decayed = config.decay_all or not name.endswith((".bias", "norm.weight"))
            self._groups.setdefault(config.weight_decay if is_decayed else 0.0, []).append(name)

    @torch.no_grad()
    def step(self, lr: float, scaled_norm: Tensor, loss_scale: float) -> None:
        """Updates, unless the gradients' norm is not finite; then frees them. Never waits for the device."""
        config = self._config
        divisor = torch.full_like(scaled_norm, loss_scale)
        if config.clip:
            divisor *= ((scaled_norm / loss_scale + 1e-6) / config.clip).clamp(min=1)
        for weight_decay, names in self._groups.items():
            parameters = [self._parameters[name] for name in names]
            adamw(
                [local_tensor(parameter) for parameter in parameters],
                [local_tensor(_gradient(parameter)) for parameter in parameters],
                [local_tensor(self.state[f"optimizer.mean.{name}"]) for name in names],
                [local_tensor(self.state[f"optimizer.variance.{name}"]) for name in names],
                [],
                [self._steps[name] for name in names],
                fused=True,
                grad_scale=divisor,
                found_inf=(~scaled_norm.isfinite()).float(),
                amsgrad=False,
                beta1=config.beta1,
                beta2=config.beta2,
                lr=lr,
                weight_decay=weight_decay,
                eps=config.epsilon,
                maximize=False,
            )
        for parameter in self._parameters.values():
            parameter.grad = None


def _gradient(parameter: nn.Parameter) -> Tensor:
    assert parameter.grad is not None, "every parameter takes part in every backward pass"
    return parameter.grad
