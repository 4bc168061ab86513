"""Ways to keep fewer activations on the device. Neither changes a result."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint


class Recomputation:
    """Makes a module save only its inputs, and run again during backward, in the calls for which `on` is true."""

    def __init__(self, module: nn.Module) -> None:
        self.on = True
        module.forward = partial(self._call, module.forward)

    def _call(self, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.on and torch.is_grad_enabled():
            return checkpoint(forward, *args, use_reentrant=False, **kwargs)
        return forward(*args, **kwargs)


def offload_saved_tensors(*, activations: bool = True, weights: bool = False) -> saved_tensors_hooks:
    """A context in which what is saved for backward goes to host memory.

    `weights` are the temporary copies that autocast makes. A parameter itself stays: moving it frees nothing.
    """

    def pack(tensor: Tensor) -> tuple[Tensor, torch.device | None]:
        base = tensor if tensor._base is None else tensor._base
        if isinstance(base, nn.Parameter) or not (weights if _is_cast_parameter(base) else activations):
            return tensor.detach(), None
        host = torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)
        return host.copy_(tensor.detach(), non_blocking=True), tensor.device

    def unpack(packed: tuple[Tensor, torch.device | None]) -> Tensor:
        tensor, device = packed
        return tensor if device is None else tensor.to(device, non_blocking=True)

    return saved_tensors_hooks(pack, unpack)


def _is_cast_parameter(tensor: Tensor) -> bool:
    node = tensor.grad_fn
    if node is None or not node.name().startswith("ToCopyBackward"):
        return False
    return isinstance(getattr(node.next_functions[0][0], "variable", None), nn.Parameter)
