"""Switches one model to the plain versions of its operators."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .logits import Softmax


@contextmanager
def use_references(model: nn.Module) -> Iterator[None]:
    """Makes the model's attention, vocabulary loss and experts use their plain versions, until the block ends.

    They need about as much memory as the fast ones. They may wait for the device, so no CUDA graph can record them.
    """
    before: list[tuple[nn.Module, str, Any]] = []
    for module in model.modules():
        if isinstance(softmax := getattr(module, "softmax", None), Softmax):
            before.append((module, "softmax", softmax))
            vars(module)["softmax"] = softmax._replace(reference=True)
        elif "reference" in vars(module):
            before.append((module, "reference", module.reference))
            vars(module)["reference"] = True
    try:
        yield
    finally:
        for module, name, value in before:
            vars(module)[name] = value
