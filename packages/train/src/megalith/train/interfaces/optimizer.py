"""The base class of optimizers. Each updates only this rank's shards, so that the same code serves every layout."""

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
    """Holds this rank's shard of a parameter that is not frozen. The shard may be empty."""

    name: str
    role: Role
    """What the parameter is: matrix, embedding, head, norm or bias."""
    shard: Shard
    """The shard's values, and where they lie in the whole parameter."""
    gather: Callable[[Tensor], Tensor]
    """Returns the whole of a tensor that is sharded like the weight. All ranks must call it, in the same order."""
    is_stack: bool = False
    """Whether it stacks the matrices of several experts along its first dimension."""
    fused_rows: Sequence[int] = ()
    """If it interleaves several matrices by rows, as a fused QKV does: the rows of each in one group."""
    lr: float = field(init=False)
    """This step's learning rate for the parameter's role. It is set before each step."""
    rate: Tensor = field(init=False)
    """The same as an fp32 scalar on the device, at a fixed address, for a `capturable` optimizer."""
    gradient: Tensor = field(init=False)
    """The shard's gradient of the global batch's mean loss. It is valid only during a step."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """A tensor for each of the optimizer's `state_names`. Change them in place."""

    @property
    def weight(self) -> Tensor:
        """Returns this rank's shard of the fp32 master weight. Change it in place."""
        return self.shard.tensor

    def part_of(self, whole: Tensor) -> Tensor:
        """Returns this rank's shard of a tensor that has the whole parameter's shape. It undoes `gather`."""
        corners = zip(self.shard.offsets, self.weight.shape, strict=True)
        return whole[tuple(slice(start, start + size) for start, size in corners)]


class Optimizer(Plugin):
    """Updates the weights; `optimizer.kind` names one. The trainer schedules the learning rate and clips gradients."""

    state_names: Sequence[str] = ()
    """Each parameter gets a tensor of each name, shaped like its part, at first zero. Checkpoints carry them."""
    capturable: bool = False
    """Whether a CUDA graph may record `step` once and replay it. Then it must read no value on the host, call no
    collective, keep its counts in tensors, take each parameter's `rate`, and change nothing when `skip` is 1."""
    updates: int
    """The number of updates that the run has applied before this one."""
    world: World
    """The run's ranks. It is set before `start` is called."""

    @cached_property
    def parts(self) -> Parts:
        """Returns the helper that sums over a parameter's shards or gathers them. All ranks must use it alike."""
        stacks = [parameter.name for parameter in self.parameters if parameter.is_stack]
        return Parts({parameter.name: parameter.shard for parameter in self.parameters}, stacks, self.world)

    def start(self, parameters: Sequence[TrainedParameter], config: Any, updates: int) -> None:
        """Creates the state, once on each rank, before a checkpoint fills it. `config` is the `optimizer` section."""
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
        """Divides the gradients by `divisor` and calls `update`, unless `skip` is 1.

        Reading `skip` waits for the device, so an optimizer with a fused kernel may override this.
        """
        if not skip.item():
            for parameter in self.parameters:
                parameter.gradient.div_(divisor)
            self.update(self.parameters, lr)
            self.updates += 1

    def state(self) -> dict[str, Shard]:
        """Returns this rank's shard of each tensor that a checkpoint stores, by key. A resume fills them in place."""
        return {
            f"{name}.{parameter.name}": parameter.shard._replace(tensor=tensor)
            for parameter in self.parameters
            for name, tensor in parameter.state.items()
        }
