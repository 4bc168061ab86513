"""An optimizer works on a rank's own parts of the weights, so that one piece of code serves every layout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from megalith.parallel import Shard, World
from megalith.train.errors import TrainError
from megalith.train.interfaces.parts import Parts
from megalith.train.interfaces.plugin import Plugin
from megalith.train.interfaces.spec import Role


@dataclass
class TrainedParameter:
    """This rank's part of a parameter that is not frozen. The part may be empty."""

    name: str
    role: Role
    """matrix, embedding, head, norm or bias."""
    shard: Shard
    """Where the part lies in the whole."""
    gather: Callable[[Tensor], Tensor]
    """From each rank's part of a tensor like the weight, the whole. All must call it, in the same order."""
    is_stack: bool = False
    """Whether its first dimension counts experts."""
    fused_rows: Sequence[int] = ()
    """Where several matrices take turns down its rows, as Q, K and V do: the rows that each has in a turn."""
    lr: float = field(init=False)
    """This step's rate for its role; there during a step."""
    rate: Tensor = field(init=False)
    """The same as an fp32 scalar on the device, at a fixed address, for a `capturable` optimizer."""
    gradient: Tensor = field(init=False)
    """Of the global batch's mean loss; there during a step."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """The optimizer's `state_names`. Change them in place."""

    @property
    def weight(self) -> Tensor:
        """The part of the master weight. Change it in place."""
        return self.shard.tensor

    def part_of(self, whole: Tensor) -> Tensor:
        """The inverse of `gather`."""
        corners = zip(self.shard.offsets, self.weight.shape, strict=True)
        return whole[tuple(slice(start, start + size) for start, size in corners)]


class Optimizer(Plugin):
    """`optimizer.kind` names one. The trainer keeps `optimizer.lr`, its schedule, and `optimizer.clip`."""

    state_names: Sequence[str] = ()
    """Each parameter gets a tensor of each name, shaped like its part, at first zero. Checkpoints carry them."""
    capturable: bool = False
    """Whether a CUDA graph may record `step` once and replay it. Then it must read no value on the host, call no
    collective, keep its counts in tensors, take each parameter's `rate`, and change nothing when `skip` is 1."""
    updates: int
    """How many the run has applied before this one."""
    world: World
    """The run's ranks; there from `start` on."""

    @cached_property
    def parts(self) -> Parts:
        """For sums over a parameter's parts, and for sharing out work on whole ones. Every rank must use it alike."""
        stacks = [parameter.name for parameter in self.parameters if parameter.is_stack]
        return Parts({parameter.name: parameter.shard for parameter in self.parameters}, stacks, self.world)

    def start(self, parameters: Sequence[TrainedParameter], config: Any, updates: int) -> None:
        """Called once on each rank, before any state is loaded. `config` is the settings' `optimizer`."""
        self.parameters, self.updates = parameters, updates
        for parameter in parameters:
            parameter.state = {name: torch.zeros_like(parameter.weight) for name in self.state_names}

    def set_rates(self, lr: float, role_rates: Mapping[str, float]) -> None:
        """Gives each parameter its `lr` and `rate` for the next step. The trainer calls it, outside any graph."""
        for role, rate in self._role_rates.items():
            rate.fill_(role_rates.get(role, lr))
        for parameter in self.parameters:
            parameter.lr, parameter.rate = (
                role_rates.get(parameter.role, lr),
                self._role_rates[parameter.role],
            )

    @cached_property
    def _role_rates(self) -> dict[str, Tensor]:
        roles = dict.fromkeys(parameter.role for parameter in self.parameters)
        return {role: torch.zeros((), device=self.world.device) for role in roles}

    def update(self, parameters: Sequence[TrainedParameter], lr: float) -> None:
        """Changes the weights. The gradients are finite, unscaled and clipped."""
        raise TrainError(f"the optimizer {type(self).__name__} does not define update.")

    def step(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        """Divides the gradients and updates, unless `skip` is 1. A fused kernel can spare this wait for the device."""
        if not skip.item():
            for parameter in self.parameters:
                parameter.gradient.div_(divisor)
            self.update(self.parameters, lr)
            self.updates += 1

    def state(self) -> dict[str, Shard]:
        """This rank's part of what checkpoints carry, by key. A resume fills these tensors in place."""
        return {
            f"{name}.{parameter.name}": parameter.shard._replace(tensor=tensor)
            for parameter in self.parameters
            for name, tensor in parameter.state.items()
        }
