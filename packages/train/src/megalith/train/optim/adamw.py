"""AdamW on a rank's own parts of the weights. The same kernel unscales and clips the gradients, and skips a step."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megalith.train.config.optimizers import AdamMoments, AdamWConfig
from megalith.train.interfaces.optimizer import Optimizer, TrainedParameter


class AdamW(Optimizer):
    """Calls torch's fused kernel, which keeps the step counts and reads the rates on the device."""

    state_names = ("mean", "variance")
    capturable = True

    def start(self, parameters: Sequence[TrainedParameter], config: AdamMoments, updates: int) -> None:
        super().start(parameters, config, updates)
        self._config = config
        self._is_decoupled = not (isinstance(config, AdamWConfig) and config.decay_in_gradient)
        self._steps = {p.name: p.weight.new_full((), updates, dtype=torch.float32) for p in parameters}
        # Parameters that share a decay and a rate take one call.
        self._groups: dict[tuple[float, float | None, float | None], list[TrainedParameter]] = {}
        for parameter in (parameter for parameter in parameters if parameter.weight.numel()):
            own = getattr(config.roles, parameter.role)
            self._groups.setdefault((config.decay_of(parameter.role), own.lr, own.min_lr), []).append(
                parameter
            )

    def step(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        config = self._config
        self._decay_gradients(divisor)
        for (weight_decay, _, _), group in self._groups.items():
            adamw(
                [parameter.weight for parameter in group],
                [parameter.gradient for parameter in group],
                [parameter.state["mean"] for parameter in group],
                [parameter.state["variance"] for parameter in group],
                [],
                [self._steps[parameter.name] for parameter in group],
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                amsgrad=False,
                beta1=config.beta1,
                beta2=config.beta2,
                lr=group[0].rate,
                weight_decay=weight_decay * self._is_decoupled,
                eps=config.epsilon,
                maximize=False,
            )
        self._recentre(skip)

    def _decay_gradients(self, divisor: Tensor) -> None:
        """Adds the weight decay to the gradients, as plain Adam does. They have not been divided by `divisor` yet."""
        for parameter in () if self._is_decoupled else self.parameters:
            if decay := self._config.decay_of(parameter.role):
                centre = float(self._config.is_centred(parameter.role))
                parameter.gradient.addcmul_(parameter.weight - centre, divisor, value=decay)

    def _recentre(self, skip: Tensor) -> None:
        """Adds the constant that turns the norms' decay toward 0 into a decay toward 1."""
        config = self._config
        for parameter in self.parameters if config.is_centred("norm") and self._is_decoupled else ():
            if parameter.role == "norm":
                parameter.weight.addcmul_(1 - skip, parameter.rate, value=config.decay_of("norm"))
