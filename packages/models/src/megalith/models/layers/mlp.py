"""The feed-forward network of a block."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ..config import TransformerConfig
from ..ops.activations import ACTIVATIONS
from ..ops.dropout import Dropout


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
