"""The feed-forward network of a block."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ..config import TransformerConfig
from ..ops.activations import ACTIVATIONS
from ..ops.dropout import Dropout
from .parts import Cost, Part


class Projections(nn.Module):
    """Applies several layers to one input. A module, so that a split model can exchange that input once."""

    def forward(self, x: Tensor, layers: Sequence[nn.Module], *groups: object) -> Sequence[Tensor]:
        return [layer(x, *groups) for layer in layers]


class Mlp(nn.Module):
    """Computes down(act(up(x))), or down(act(gate(x)) * up(x)) if it is gated."""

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
        self.parts = {
            "project": Part("shared_input"),
            "gate": Part("shared_column", lora="mlp_in"),
            "up": Part("shared_column", lora="mlp_in"),
            "down": Part("row", lora="mlp_out"),
        }

    @staticmethod
    def cost(config: TransformerConfig, width: float) -> Cost:
        """Returns what a token costs in an MLP of that inner width."""
        return Cost(
            weights=(2 + config.gated) * config.hidden_size * width,
            inner_width=width,
            saved_split=((1 if config.activation == "relu" else 2) + 2 * config.gated) * width,
            saved_masks=width * bool(config.ffn_dropout),
        )

    def forward(self, x: Tensor, *groups: object) -> Tensor:
        """Maps [tokens, hidden] to the same shape. `groups` tell stacked experts which rows belong to which."""
        activation = ACTIVATIONS[self.activation]
        inner, *gates = self.project(x, [self.up] if self.gate is None else [self.up, self.gate], *groups)
        inner = activation(gates[0]) * inner if gates else activation(inner)
        return self.down(self.dropout(inner), *groups)
