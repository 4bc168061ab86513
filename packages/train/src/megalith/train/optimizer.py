"""AdamW on a rank's own parts of the weights. Its one pass also unscales, clips and skips."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from megalith.parallel import Shard
from megalith.train.config.optimization import OptimizerConfig


class AdamW:
    def __init__(self, weights: Mapping[str, Shard], config: OptimizerConfig, updates: int = 0) -> None:
        """`updates` is the number already applied, for a resumed run."""
        self._weights, self._config = weights, config
        self.state = {
            f"optimizer.{moment}.{name}": shard._replace(tensor=torch.zeros_like(shard.tensor))
            for name, shard in weights.items()
            for moment in ("mean", "variance")
        }
        """The moments, under their keys in a checkpoint."""
        self._steps = {name: shard.tensor.new_full((), updates) for name, shard in weights.items()}
        self._groups: dict[float, list[str]] = {}
        for name in (name for name, shard in weights.items() if shard.tensor.numel()):
            is_decayed = config.decay_all or not name.endswith((".bias", "norm.weight"))
            self._groups.setdefault(config.weight_decay if is_decayed else 0.0, []).append(name)

    def step(
        self, gradients: Mapping[str, Tensor], lr: float, scaled_norm: Tensor, loss_scale: float
    ) -> None:
        """Updates, unless the gradients' norm is not finite. Never waits for the device."""
        config = self._config
        divisor = torch.full_like(scaled_norm, loss_scale)
        if config.clip:
            divisor *= ((scaled_norm / loss_scale + 1e-6) / config.clip).clamp(min=1)
        self._update(gradients, lr, divisor, (~scaled_norm.isfinite()).float())

    def _moment(self, moment: str, name: str) -> Tensor:
        return self.state[f"optimizer.{moment}.{name}"].tensor

    def _update(self, gradients: Mapping[str, Tensor], lr: float, divisor: Tensor, skip: Tensor) -> None:
        config = self._config
        for weight_decay, names in self._groups.items():
            adamw(
                [self._weights[name].tensor for name in names],
                [gradients[name] for name in names],
                [self._moment("mean", name) for name in names],
                [self._moment("variance", name) for name in names],
                [],
                [self._steps[name] for name in names],
                fused=True,
                grad_scale=divisor,
                found_inf=skip,
                amsgrad=False,
                beta1=config.beta1,
                beta2=config.beta2,
                lr=lr,
                weight_decay=weight_decay,
                eps=config.epsilon,
                maximize=False,
            )
