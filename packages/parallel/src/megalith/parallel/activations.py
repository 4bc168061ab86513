"""Recomputes or offloads activations, to keep fewer of them on the device. Neither changes a result."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from megalith.parallel.data_parallel.arguments import tensors_in
from megalith.parallel.devices import host_buffer_like
from megalith.parallel.torch_internals import view_base


class Recomputation:
    """Makes a module save only its inputs, and run again during backward, in the calls for which `on` is true."""

    def __init__(self, module: nn.Module) -> None:
        self.on = True
        self._forward = module.forward
        # A method: the compiler tells partial functions apart, and would compile each block anew.
        module.forward = self._call

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the wrapped forward, under activation checkpointing if that is on and gradients are enabled."""
        if not (self.on and torch.is_grad_enabled()):
            return self._forward(*args, **kwargs)
        if any(isinstance(argument, Tensor) for argument in args):
            return checkpoint(self._forward, *args, use_reentrant=False, **kwargs)
        # Torch replays the generators of only those GPUs that it finds among the positional arguments. Without
        # one there, dropout would draw other masks in the backward pass.
        markers = [tensor.new_empty(0) for tensor in tensors_in((args, kwargs))]
        return checkpoint(lambda *_: self._forward(*args, **kwargs), *markers, use_reentrant=False)


def offload_saved_tensors(*, activations: bool = True, weights: bool = False) -> saved_tensors_hooks:
    """Returns a context in which the tensors that are saved for backward go to host memory.

    `weights` are the temporary copies that autocast makes. A parameter itself stays: moving it frees nothing.
    """

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        """Copies a saved tensor to the host if it is to be offloaded, and returns a function that gives it back."""
        base = view_base(tensor)
        if isinstance(base, nn.Parameter) or not (weights if _is_cast_parameter(base) else activations):
            kept = tensor.detach()
            return lambda: kept
        values = _unexpanded(tensor.detach())
        host = host_buffer_like(values)
        host.copy_(values, non_blocking=True)
        return partial(_restore, host, tensor.shape, tensor.stride(), tensor.device)

    return saved_tensors_hooks(pack, lambda fetch: fetch())


def _restore(host: Tensor, shape: torch.Size, strides: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns an offloaded tensor on its device, with its old strides, which compiled code and kernels rely on."""
    if (host.shape, host.stride()) == (shape, strides):
        return host.to(device, non_blocking=True)
    tensor = torch.empty_strided(shape, strides, dtype=host.dtype, device=device)
    _unexpanded(tensor).copy_(host, non_blocking=True)
    return tensor


def _unexpanded(tensor: Tensor) -> Tensor:
    """Returns a view in which each broadcast dimension has the size 1."""
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _is_cast_parameter(tensor: Tensor) -> bool:
    """Returns whether a tensor is autocast's copy of a parameter."""
    node = tensor.grad_fn
    if node is None or not node.name().startswith("ToCopyBackward"):
        return False
    return isinstance(getattr(node.next_functions[0][0], "variable", None), nn.Parameter)
