"""Checks what a model's forward pass returns."""

from collections.abc import Mapping
from typing import Any

import torch

from megalith.train.errors import TrainError
from megalith.train.interfaces.spec import ModelSpec, Stages


def check_outputs(
    outputs: Any, wanted: Mapping[str, torch.Size], spec: ModelSpec, stages: Stages | None
) -> None:
    """Raises unless the outputs are the `wanted` losses and statistics. A pipeline's `stages` may each lack some."""
    found = outputs if isinstance(outputs, Mapping) else {"the result": outputs}
    carried = stages.carries if stages else ()
    shapes = {name: getattr(value, "shape", None) for name, value in found.items() if name not in carried}
    is_short = not stages and any(name not in shapes for name in spec.losses)
    if is_short or any(wanted.get(name, False) != shape for name, shape in shapes.items()):
        raise TrainError(
            f"{spec.name} must return a dict of its losses and statistics ({_listed(wanted)}), "
            f"but gives {_listed(shapes)}."
        )
    if torch.is_grad_enabled() and not stages and not any(found[name].requires_grad for name in spec.losses):
        raise TrainError(f"the loss of {spec.name} has no gradient; it must follow from trained parameters.")


def _listed(shapes: Mapping[str, torch.Size | None]) -> str:
    """Returns the outputs' names and shapes as text for a message."""
    return ", ".join(
        f"{name} {'(no tensor)' if shape is None else list(shape)}" for name, shape in shapes.items()
    )
