"""The small parts of a block: dropout, norms, tables and the MLP."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from .activations import ACTIVATIONS
from .config import TransformerConfig

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""Does what `F.linear` does."""

RunningSum = Callable[[Tensor], Tensor | None]
"""Gives a weight's gradient over the step so far, in fp32, if its backward pass may add straight to that."""


def is_eager_cpu(x: Tensor) -> bool:
    return x.device.type == "cpu" and not torch.compiler.is_compiling()


def is_free_to_read(x: Tensor) -> bool:
    """Whether Python can look at values without a wait. A subclass, such as a fake tensor, may have none."""
    return is_eager_cpu(x) and type(x) is Tensor


def compute_dtype(x: Tensor) -> torch.dtype:
    """The type that a linear layer would work in."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def add_product(
    total: Tensor, left: Tensor, right: Tensor, beta: int = 1, linear: Linear | None = None
) -> None:
    """`total` may be wider than the factors. With a `beta` of 0, what it held is not read."""
    if left.dtype == total.dtype and not linear:
        total.addmm_(left, right, beta=beta)
    elif left.is_cuda:
        torch.addmm(total, left, right, beta=beta, out_dtype=total.dtype, out=total)
    else:
        (total.add_ if beta else total.copy_)(linear(left, right.T, None) if linear else left @ right)


class Dropout(nn.Dropout):
    """Torch's CPU dropout makes a slow draw per element. This cuts each 64-bit draw into four."""

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.p and is_eager_cpu(x)):
            return super().forward(x)
        levels = 2**16
        dropped = min(round(self.p * levels), levels - 1)
        words = x.new_empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)
        draws = words.view(torch.int16)[: x.numel()].view(x.shape)
        kept = draws.ge_(dropped - levels // 2).to(x.dtype)
        return x * kept.mul_(levels / (levels - dropped))


def make_norm(config: TransformerConfig, width: int | None = None) -> nn.Module:
    kind = nn.LayerNorm if config.norm == "layernorm" else nn.RMSNorm
    return kind(width or config.hidden_size, config.norm_epsilon, elementwise_affine=config.norm_weights)


def make_table(rows: int, width: int) -> nn.Embedding:
    """An embedding with no initial values: drawing them on the meta device imports the compiler."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)


class Projections(nn.Module):
    """Applies several layers to one input. A module, so that a split model can exchange that input once."""

    def forward(self, x: Tensor, layers: Sequence[nn.Module], *groups: object) -> Sequence[Tensor]:
        return [layer(x, *groups) for layer in layers]


class Mlp(nn.Module):
    """down(act(up(x))), or down(act(gate(x)) * up(x)) when gated."""

    def __init__(
        self,
        config: TransformerConfig,
        width: int | None = None,
        linear: Callable[..., nn.Module] = nn.Linear,
    ) -> None:
        super().__init__()
        width = width or config.ffn_width
        self.gate = linear(config.hidden_size, width, config.bias) if config.gated else None
        self.up = linear(config.hidden_size, width, config.bias)
        self.down = linear(width, config.hidden_size, config.bias)
        self.project = Projections()
        self.activation = config.activation
        self.dropout = Dropout(config.ffn_dropout)

    def forward(self, x: Tensor, *groups: object) -> Tensor:
        """[tokens, hidden] to the same. Stacked experts are also told which rows are whose."""
        activation = ACTIVATIONS[self.activation]
        inner, *gates = self.project(x, [self.up] if self.gate is None else [self.up, self.gate], *groups)
        inner = activation(gates[0]) * inner if gates else activation(inner)
        return self.down(self.dropout(inner), *groups)
