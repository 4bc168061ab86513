"""Checks that weights fit a model, and copies them into it."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor, nn

from ..config import ModelConfig
from ..errors import ModelError
from ..tensors.lazy import Shape, shapes_of
from .build import build_model


def load_weights(
    model: nn.Module, weights: Mapping[str, Tensor], *, fresh: Collection[str] = ()
) -> list[str]:
    """Copies weights into a model that is not yet split or wrapped, or changes nothing and raises.

    Names that start with a prefix in `fresh` may be absent on either side.
    Returns the parameters that kept their values.
    """
    kept = check_shapes(model, shapes_of(weights), fresh=tuple(fresh))
    with torch.no_grad():
        for name, parameter in model.state_dict().items():
            if name in weights:
                parameter.copy_(weights[name])
    return kept


def check_weights(
    config: ModelConfig, weights: Mapping[str, Tensor], *, fresh: Collection[str] = ()
) -> list[str]:
    """Raises one error that lists the missing, unexpected and misshapen tensors. `LazyWeights` are not read.

    Names that start with a prefix in `fresh` may be absent on either side.
    Returns the parameters that the weights leave fresh.
    """
    return check_shapes(build_model(config, device="meta"), shapes_of(weights), fresh=tuple(fresh))


def check_shapes(
    model: nn.Module, found: Mapping[str, Shape], what: str = "the weights", fresh: tuple[str, ...] = ()
) -> list[str]:
    """Raises unless tensors of these shapes fit the model, and returns the names of the parameters that they lack."""
    wanted = {name: tuple(parameter.shape) for name, parameter in model.state_dict().items()}
    absent = [name for name in wanted if name not in found]
    unused = (*fresh, "pooler.")  # Nothing that a model computes depends on a pooler that no head has.
    problems = {
        "missing": [name for name in absent if not name.startswith(fresh)],
        "unexpected": [name for name in found if name not in wanted and not name.startswith(unused)],
        "misshapen": [
            f"{name} is {list(found[name])}, not {list(shape)}"
            for name, shape in wanted.items()
            if found.get(name, shape) != shape
        ],
    }
    if lines := [f"  {kind}: {'; '.join(names)}" for kind, names in problems.items() if names]:
        heading = f"{what} do not fit the model; its settings must be those that they were made with"
        raise ModelError("\n".join([heading, *lines]))
    return absent
