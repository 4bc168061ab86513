"""Keeps frozen weights on the device in half precision only, while checkpoints still hold their exact values."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from megalith.parallel.checkpoint import Shard
from megalith.parallel.layers.placement import parameter_homes


class HalfConstants:
    """Casts the named frozen parameters of a model to `dtype`, in place, and keeps no fp32 copy on the device.

    With `keeps_exact`, the host keeps the original values of those that the cast changes. A model that was published
    in that dtype has none.
    """

    def __init__(
        self, model: nn.Module, names: Collection[str], dtype: torch.dtype | None, keeps_exact: bool
    ) -> None:
        self._dtype, self._keeps_exact = dtype, keeps_exact
        self._exact: dict[str, Tensor] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        """The original dtype of each parameter that was cast."""
        homes = parameter_homes(model)
        for name, parameter in [*model.named_parameters()]:
            if name in names and parameter.is_floating_point() and dtype not in (None, parameter.dtype):
                self.dtypes[name] = parameter.dtype
                cast = nn.Parameter(parameter.detach().to(dtype), requires_grad=False)
                for home, key in homes[name]:
                    home[key] = cast

    def note_values(self, name: str, values: Tensor) -> None:
        """Keeps the values that this rank's part of a parameter is given, if the cast changes them."""
        if not (self._keeps_exact and name in self.dtypes):
            return
        values = values.to("cpu", self.dtypes[name])
        if torch.equal(values.to(self._dtype).to(values.dtype), values):
            self._exact.pop(name, None)
        else:
            self._exact[name] = values.clone(memory_format=torch.contiguous_format)

    def as_saved(self, name: str, shard: Shard) -> Shard:
        """Returns the shard that a checkpoint should get for the one on the device."""
        if name in self._exact:
            return shard._replace(tensor=self._exact[name])
        return shard._replace(saved_dtype=self.dtypes.get(name)) if self._keeps_exact else shard
