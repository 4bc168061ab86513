"""Chooses the linear layers of a model that multiply in FP8, and switches that on and off."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import nn

from megalith.parallel.layers.linear import ParallelLinear, is_plain_linear

# With a side shorter than this, a layer's casts take longer than its products save.
_NARROW = 1024


def wide_layers(model: nn.Module, blocks: Iterable[nn.Module]) -> list[str]:
    """Returns the names of the plain linear layers in the blocks of an unsplit model that are not narrow.

    A layer is narrow if its shorter side is below 1,024, and below that of the widest layer.
    """
    inside = {module for block in blocks for child in block.children() for module in child.modules()}
    sides = {
        name: min(module.weight.shape)
        for name, module in model.named_modules()
        if module in inside and type(module) is nn.Linear and is_plain_linear(module)
    }
    least = min(_NARROW, max(sides.values(), default=0))
    return [name for name, side in sides.items() if side >= least]


def has_fp8_layers(model: nn.Module) -> bool:
    """Returns whether any layer of the model multiplies in FP8."""
    return any(isinstance(module, ParallelLinear) and module.uses_fp8 for module in model.modules())


class Fp8Layers:
    """Makes the blocks' `wide_layers` multiply in FP8 where they would in bf16. Create it before `ParallelModel`.

    That covers the forward product and the input's gradient. The weights and their gradients stay as they are.
    """

    def __init__(self, model: nn.Module, blocks: Iterable[nn.Module]) -> None:
        self._layers = []
        for name in wide_layers(model, blocks):
            self._layers.append(layer := ParallelLinear(model.get_submodule(name)))
            layer.uses_fp8 = True
            model.set_submodule(name, layer)

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Has the layers multiply in bf16 inside the context."""
        active = [layer for layer in self._layers if layer.uses_fp8]
        try:
            for layer in active:
                layer.uses_fp8 = False
            yield
        finally:
            for layer in active:
                layer.uses_fp8 = True
