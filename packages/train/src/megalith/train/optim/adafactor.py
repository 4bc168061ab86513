"""Adafactor (arXiv 1804.04235): a matrix keeps the mean squared gradient of each row and column only."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from megalith.parallel import Shard
from megalith.train.config.optimizers import AdafactorConfig
from megalith.train.interfaces.optimizer import TrainedParameter
from megalith.train.optim.capturable import CapturableOptimizer
from megalith.train.optim.sizes import factors_length


class Adafactor(CapturableOptimizer):
    """Takes its means over whole parameters, so the result does not depend on how they are split."""

    def start(self, parameters: Sequence[TrainedParameter], config: AdafactorConfig, updates: int) -> None:
        self._config, self.state_names = config, ("mean",) if config.beta1 else ()
        super().start(parameters, config, updates)
        # They are small, so each rank keeps them whole: the rows' values, then the columns'.
        self._factors: dict[str, Tensor] = {}
        for p in parameters:
            if length := factors_length(p.shard.whole_shape):
                self._factors[p.name] = p.weight.new_zeros(length)
            else:
                p.state["variance"] = torch.zeros_like(p.weight)

    def state(self) -> dict[str, Shard]:
        factors = {f"factors.{name}": Shard(t, (0,), (len(t),)) for name, t in self._factors.items()}
        return super().state() | factors

    def masked_update(self, number: Tensor, applies: Tensor) -> None:
        config, parameters, is_skipped = self._config, self.parameters, applies == 0
        share, most_rate = (number**config.decay_rate).float() * applies, number.rsqrt().float()
        sums = self.parts.sum({p.name: _squares_by_line(p) for p in parameters}, factors_length)
        squares = {}
        for p in parameters:
            if p.name in self._factors:
                factors = self._factors[p.name].lerp_(sums[p.name] + config.epsilon, share)
                rows, columns = _as_lines(factors, p)
                p.gradient.mul_(_own((rows / rows.mean(-2, keepdim=True)).rsqrt(), p))
                p.gradient.mul_(_own(columns.rsqrt(), p))
            else:
                p.gradient.mul_(
                    p.state["variance"].lerp_(p.gradient.square() + config.epsilon, share).rsqrt()
                )
            p.gradient.masked_fill_(is_skipped, 0)  # Before the first update, it has been divided by zero.
            squares[p.name] = torch.stack([p.weight.square().sum(), p.gradient.square().sum()])
        squares = self.parts.sum(squares, lambda _: 2)
        for p in parameters:
            weight_rms, update_rms = (squares[p.name] / math.prod(p.shard.whole_shape)).sqrt()
            rate = (p.rate.minimum(most_rate) if config.relative_step else p.rate) * applies
            if config.scale_parameter:
                rate = rate * weight_rms.clamp(min=config.min_parameter_scale)
            update = p.gradient.mul_(rate / (update_rms / config.update_clip).clamp(min=1))
            if config.beta1:
                update = p.state["mean"].lerp_(update, applies * (1 - config.beta1))
            if decay := config.decay_of(p.role):
                p.weight.sub_((p.weight - float(config.is_centred(p.role))) * (rate * decay))
            p.weight.addcmul_(update, applies, value=-1)


def _as_lines(factors: Tensor, parameter: TrainedParameter) -> tuple[Tensor, Tensor]:
    """Returns a parameter's factors as views of [..., rows, 1] and [..., 1, columns]."""
    *stack, rows, columns = parameter.shard.whole_shape
    by_row, by_column = factors.view(*stack, rows + columns).split([rows, columns], dim=-1)
    return by_row[..., None], by_column[..., None, :]


def _own(lines: Tensor, parameter: TrainedParameter) -> Tensor:
    """Returns the values of the rows, or of the columns, that cross this rank's part."""
    corners = zip(
        lines.shape, parameter.shard.whole_shape, parameter.shard.offsets, parameter.weight.shape, strict=True
    )
    return lines[tuple(slice(at, at + size) if n == whole else slice(None) for n, whole, at, size in corners)]


def _squares_by_line(parameter: TrainedParameter) -> Tensor:
    """Returns this part's share of the mean squared gradient of each row and column of the whole."""
    shape = parameter.shard.whole_shape
    means = parameter.weight.new_zeros(factors_length(shape))
    if len(means) and parameter.weight.numel():
        squares = parameter.gradient.square()
        for lines, dim in zip(_as_lines(means, parameter), (-1, -2), strict=True):
            _own(lines, parameter).copy_(squares.sum(dim, keepdim=True) / shape[dim])
    return means
