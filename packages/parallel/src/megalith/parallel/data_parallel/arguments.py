"""Lets a module that FSDP2 wraps receive its caller's own arguments, as it does when it is not wrapped.

FSDP2's forward pre-hook copies the dicts, lists and tuples among the arguments. On any device, it copies those
that hold a tensor that needs a gradient. On CUDA, the first module of a pass gets copies of them all, with every host
tensor moved to the GPU. What the module then writes to a key-value cache or a list of losses never reaches the caller.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@contextmanager
def keeping_arguments(module: nn.Module) -> Iterator[None]:
    """Adds hooks that hide a call's arguments from FSDP2, which must wrap the module inside this context.

    FSDP2's own hooks then land between these.
    """
    hooks = _Hooks()
    module.register_forward_pre_hook(hooks.reveal, prepend=True, with_kwargs=True)
    yield
    module.register_forward_pre_hook(hooks.conceal, prepend=True, with_kwargs=True)
    module.register_forward_hook(hooks.restore, with_kwargs=True)


def tensors_in(nest: Any) -> list[Tensor]:
    """Returns the tensors in nested dicts, lists, tuples and dataclasses."""
    if isinstance(nest, Tensor):
        return [nest]
    return [tensor for _, item in _items(nest) for tensor in tensors_in(item)]


class _Concealed:
    """Holds a call's arguments in an object that FSDP2 does not look into."""

    def __init__(self, arguments: Arguments, tracked: list[Tensor]) -> None:
        self.arguments, self.tracked = arguments, tracked


class _Hooks:
    """Shows FSDP2 only the tensors that need gradients.

    FSDP2 returns an alias of each, whose gradient tells it that the module's backward pass is over. The aliases take
    the tensors' places for the length of the call.
    """

    def __init__(self) -> None:
        self._swaps: list[tuple[Tensor, Tensor]] = []

    def conceal(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Runs before FSDP2's hook, and replaces the arguments with a wrapper and the tensors to track."""
        tensors = tensors_in((args, kwargs)) if torch.is_grad_enabled() else []
        tracked = [*{id(tensor): tensor for tensor in tensors if tensor.requires_grad}.values()]
        return (_Concealed((args, kwargs), tracked), *tracked), {}

    def reveal(self, _: nn.Module, args: tuple[Any, ...], __: dict[str, Any]) -> Arguments:
        """Runs after FSDP2's hook, and returns the original arguments with FSDP2's aliases in them."""
        call, *aliases = args
        self._swaps = [
            (own, alias) for own, alias in zip(call.tracked, aliases, strict=True) if own is not alias
        ]
        return _swap(call.arguments, {id(own): alias for own, alias in self._swaps})

    def restore(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], __: Any) -> None:
        """Puts the caller's own tensors back in its containers after the call."""
        _swap((args, kwargs), {id(alias): own for own, alias in self._swaps})
        self._swaps = []


def _swap(nest: Any, replacements: dict[int, Tensor]) -> Any:
    """Replaces tensors by their `id`. Mutable containers change in place, and a tuple is rebuilt only if it must be."""
    if not replacements or isinstance(nest, Tensor):
        return replacements.get(id(nest), nest)
    changes = {key: new for key, item in _items(nest) if (new := _swap(item, replacements)) is not item}
    if changes and isinstance(nest, tuple):
        rebuild: Callable[[Any], Any] = getattr(nest, "_make", type(nest))
        return rebuild([changes.get(place, item) for place, item in enumerate(nest)])
    for key, new in changes.items():
        # A dataclass may be frozen.
        assign = nest.__setitem__ if isinstance(nest, dict | list) else partial(object.__setattr__, nest)
        assign(key, new)
    return nest


def _items(nest: Any) -> list[tuple[Any, Any]]:
    """Returns the keys and values of a container that FSDP2 looks into, and nothing for any other object."""
    if isinstance(nest, tuple | list):
        return [*enumerate(nest)]
    if isinstance(nest, dict):
        return [*nest.items()]
    if is_dataclass(nest) and not isinstance(nest, type):
        return [(field.name, getattr(nest, field.name)) for field in fields(nest)]
    return []
