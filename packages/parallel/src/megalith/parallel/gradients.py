"""Completes the gradients across tensor and pipeline ranks, and takes their global norm."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from megalith.parallel import devices
from megalith.parallel.communication.world import Axis, World
from megalith.parallel.layers.placement import Placement


class GradientSums:
    """Knows which ranks must add up their gradients of a parameter. Every rank must call each method.

    `placements` are those of this rank's parameters, and `holders` gives the pipeline ranks that have each parameter.
    """

    def __init__(
        self, world: World, placements: Mapping[str, Placement], holders: Mapping[str, tuple[int, ...]]
    ) -> None:
        self._world, self._placements, self._holders = world, placements, holders
        shared = sorted(stages for stages in set(holders.values()) if len(stages) > 1)
        self._sharers = {stages: world.among_stages(stages) for stages in shared}

    def complete(self, gradients: Mapping[str, Tensor]) -> None:
        """Sums in place the partial gradients of tensor ranks, and those of weights that several stages hold."""
        partial = [g for name, g in gradients.items() if self._placements[name].has_partial_gradient]
        _sum_together(partial, self._world.tensor)
        for stages, axis in self._sharers.items():
            _sum_together([g for name, g in gradients.items() if self._holders[name] == stages], axis)

    def norm(self, gradients: Mapping[str, Tensor]) -> Tensor:
        """Returns the L2 norm of the whole model's gradient, in which the copies of a part count once."""
        by_copies = defaultdict(list)
        for name, gradient in gradients.items():
            by_copies[self._placements[name].copies * len(self._holders[name])].append(gradient)
        squares = torch.zeros((), dtype=torch.float64, device=self._world.device)
        for copies, tensors in by_copies.items():
            squares += devices.squared_norm(tensors) / copies
        return self._world.everyone.sum(squares).sqrt().float()


def _sum_together(tensors: list[Tensor], axis: Axis) -> None:
    """Sums the tensors over the axis in place, with one collective."""
    if tensors and axis.size > 1:
        flat = axis.sum(torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))
