"""What `ParallelModel` asks of a way to store weights and gradients, and the way that needs no buffers."""

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor


class WeightStore:
    """Leaves a lone replica's weights and gradients to autograd. Subclasses serve every other case."""

    is_static = False
    """Whether weights and gradients keep their addresses from step to step."""

    def __init__(self, model: nn.Module, find_unused: bool) -> None:
        self.masters: dict[str, nn.Parameter] = dict(model.named_parameters())
        self._find_unused = find_unused

    def prepare_step(self) -> None:
        """Puts the working copies in the modules now, as a forward pass otherwise would."""

    def before_backward(self, is_last: bool) -> None:
        """Notes whether the next backward pass is the last of the step."""

    def finish_backward(self) -> None:
        """Leaves each master's gradient, summed over the replicas, in its `grad`."""
        for master in self.masters.values() if self._find_unused else ():
            if master.requires_grad and master.grad is None:
                master.grad = torch.zeros_like(master)

    def gradients(self) -> dict[str, Tensor]:
        """Returns this rank's part of each gradient."""
        return {name: local_part(p.grad) for name, p in self.masters.items() if p.grad is not None}

    def zero_gradients(self) -> None:
        """Discards the gradients."""
        for master in self.masters.values():
            master.grad = None

    def drop_working_copies(self) -> None:
        """Puts the master weights back in the modules."""


def local_part(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a DTensor, or a plain tensor whole. It shares the memory, and has no gradient."""
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()
