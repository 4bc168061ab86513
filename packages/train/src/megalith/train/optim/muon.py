"""Muon: each matrix steps along its orthogonalised momentum. The other parameters have AdamW."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megalith.train.config.optimizers import MuonConfig
from megalith.train.interfaces.optimizer import Optimizer, TrainedParameter
from megalith.train.optim.adamw import AdamW

_COEFFICIENTS = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}
_LEAST_NORM = 1e-7


class Muon(Optimizer):
    def start(self, parameters: Sequence[TrainedParameter], config: MuonConfig, updates: int) -> None:
        super().start(parameters, config, updates)
        self._config = config
        self._matrices = {
            p.name: p for p in parameters if p.role == "matrix" and p.weight.dim() > 1 + p.is_stack
        }
        for matrix in self._matrices.values():
            matrix.state = {"momentum": torch.zeros_like(matrix.weight)}
        self._dealt = self.parts.deal_out(self._matrices)
        self._adamw = AdamW()
        self._adamw.start([p for p in parameters if p.name not in self._matrices], config, updates)

    def step(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        if skip.item():
            return
        self._adamw.step(lr, divisor, skip)
        config, matrices = self._config, self._matrices.values()
        for matrix in matrices:
            gradient = matrix.gradient.div_(divisor)
            momentum = matrix.state["momentum"].lerp_(gradient, 1 - config.momentum)
            gradient.lerp_(momentum, config.momentum if config.nesterov else 1.0)
        self._dealt.apply(self._direction, {matrix.name: matrix.gradient for matrix in matrices})
        for matrix in matrices:
            matrix.weight.mul_(1 - matrix.lr * config.decay_of(matrix.role))
            matrix.weight.sub_(matrix.gradient, alpha=matrix.lr)
        self.updates += 1

    def _direction(self, name: str, whole: Tensor) -> Tensor:
        parameter = self._matrices[name]
        # A convolution is one matrix, with a row for each output channel.
        stack = whole.flatten(2) if parameter.is_stack else whole.flatten(1)[None]
        if not (parameter.fused_rows and self._config.split_qkv):
            return self._orthogonalise(stack).reshape(whole.shape)
        turns = stack.unflatten(1, (-1, sum(parameter.fused_rows))).split(list(parameter.fused_rows), dim=2)
        apart = [self._orthogonalise(rows.flatten(1, 2)).reshape(rows.shape) for rows in turns]
        return torch.cat(apart, dim=2).reshape(whole.shape)

    def _orthogonalise(self, stack: Tensor) -> Tensor:
        """[matrices, out, in]: brings the singular values of each near to the configured scale."""
        config, (_, rows, columns) = self._config, stack.shape
        x = stack.mT if rows > columns else stack
        x = x / x.square().sum((1, 2), keepdim=True).sqrt().clamp(min=_LEAST_NORM)
        if config.iteration_dtype == "bf16":
            x = x.bfloat16()
        for a, b, c in itertools.islice(
            itertools.cycle(_COEFFICIENTS[config.coefficients]), config.iterations
        ):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        squared_scale = {
            "adamw": 0.04 * max(rows, columns),
            "shape": max(1, rows / columns),
            "spectral": max(rows, columns),
            "unit_rms": rows / columns,
        }[config.scale]
        return (x.mT if rows > columns else x).to(stack.dtype) * (
            config.scale_factor * math.sqrt(squared_scale)
        )
