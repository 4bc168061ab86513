"""`precision.fp8`: the blocks' wide linear layers multiply in FP8."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from torch import nn

from megalith.parallel import Fp8Layers, wide_layers
from megalith.train.config.optimization import PrecisionConfig
from megalith.train.config.run import RunConfig
from megalith.train.interfaces.spec import Layout
from megalith.train.interfaces.transform import Site, Transform


class Fp8(Transform):
    """Applies to training and to validation losses. Generating text is in bf16, as it is from the exported model."""

    tolerance = 0.6  # The gradient of a pretrained model of 30 layers is off by 0.2 to 0.3.

    def before_split(self, site: Site) -> None:
        self._layers = Fp8Layers(site.model, _fp8_blocks(site.layout, site.config.precision))

    def inference(self) -> AbstractContextManager[object]:
        return self._layers.switched_off()

    def plain(self) -> AbstractContextManager[object]:
        return self._layers.switched_off()


def fp8_problems(config: RunConfig, model: nn.Module, layout: Layout) -> Iterator[str]:
    """Yields the reason why `precision.fp8` would have no effect on this model, if there is one."""
    if not config.precision.fp8:
        return
    blocks = _fp8_blocks(layout, config.precision)
    if config.lora:
        yield "`precision.fp8` cannot be used with LoRA, whose layers multiply in bf16; turn it off."
    elif layout.blocks and not blocks:
        yield f"`precision.bf16_layers` leaves none of the model's {len(layout.blocks)} layers in FP8; lower it."
    elif not wide_layers(model, blocks):
        yield "`precision.fp8` applies to the nn.Linear layers inside a model's blocks, and this model has none."


def _fp8_blocks(layout: Layout, precision: PrecisionConfig) -> Sequence[nn.Module]:
    first, last = precision.bf16_layers
    return layout.blocks[first : max(0, len(layout.blocks) - last)]
