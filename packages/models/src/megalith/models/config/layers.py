"""The description of one layer. A model's config gives one for each block, and the block is built from it."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from .sections import MoeConfig, RotaryScaling


class Rotary(NamedTuple):
    """The rotary position embedding of a layer."""

    width: int
    """The channels of each head that are rotated."""
    base: float
    interpolation: float
    scaling: RotaryScaling | None


@dataclass(frozen=True)
class LayerDescription:
    """Holds everything in which one model's blocks can differ. Layers that are alike have equal descriptions."""

    attention: Literal["standard", "latent"]
    causal: bool
    window: int | None
    """A query sees a key only if their positions differ by less than this."""
    rotary: Rotary | None
    scale: float
    """Multiplies the attention scores."""
    bias_scale: float
    """Multiplies a position bias."""
    cross_attention: bool
    moe: MoeConfig | None
    """The experts that take the MLP's place."""
    attention_norm: bool
    mlp_norm: bool
    output_norms: bool
    """Whether each branch's output is normalised before it is added to the residual stream."""

    def visible_keys(self, length: float) -> float:
        """Returns the most keys that one query sees in a sequence of that length."""
        if self.window is None:
            return length
        return min(length, self.window if self.causal else 2 * self.window - 1)
