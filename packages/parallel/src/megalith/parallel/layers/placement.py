"""Which part of each parameter a rank holds, and the splitting that a plan asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from megalith.parallel.communication.world import Axis
from megalith.parallel.layers.tensor import Style
from megalith.parallel.torch_internals import convert_tensors, own_parameters

Plan = Mapping[str, Style | Sequence[Style]]
"""Styles by module name; a name may have shell wildcards."""


@dataclass
class Placement:
    """Describes the box within a whole parameter that this rank holds."""

    shape: tuple[int, ...]
    box: list[range]
    copies: int
    """How many ranks hold this same box."""
    has_partial_gradient: bool = False

    def split(self, dim: int, axis: Axis) -> None:
        """Narrows the box along one dimension to this rank's share."""
        share = axis.part(len(self.box[dim]))
        self.box[dim] = self.box[dim][share.start : share.stop]
        self.copies //= axis.size

    def cut(self, whole: Tensor) -> Tensor:
        """Returns the box as a view of the whole tensor."""
        return whole[tuple(slice(side.start, side.stop) for side in self.box)]


def apply_plan(model: nn.Module, plan: Plan, axis: Axis, placements: Mapping[str, Placement]) -> None:
    """Applies each style to its modules, and narrows the placements. The parameters themselves stay whole."""
    names = dict.fromkeys(name for name, _ in model.named_modules())
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    split_along: dict[str, int] = {}
    for pattern, styles in plan.items():
        matches = [pattern] if pattern in names else [name for name in names if fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"the plan names {pattern!r}, but the model has no such module")
        for name in matches:
            for style in [styles] if isinstance(styles, Style) else styles:
                module = model.get_submodule(name)
                for own_name, parameter in module.named_parameters(recurse=False):
                    full_name, dim = first_names[id(parameter)], style.split_dims().get(own_name)
                    if dim is not None and split_along.setdefault(full_name, dim) != dim:
                        raise ValueError(f"the plan splits the tied weight {full_name} in two different ways")
                    placements[full_name].has_partial_gradient |= own_name in style.partial_gradients()
                model.set_submodule(name, style.apply(module, axis))
    for name, dim in split_along.items():
        placements[name].split(dim, axis)


def cut_parameters(model: nn.Module, placements: Mapping[str, Placement]) -> None:
    """Shrinks each parameter to its box; one with no placement becomes None. Tied weights stay tied."""
    pieces: dict[int, nn.Parameter | None] = {}
    for name, parameter in model.named_parameters():
        piece = placements[name].cut(parameter.detach()) if name in placements else None
        is_whole = piece is not None and piece.shape == parameter.shape
        pieces[id(parameter)] = (
            parameter
            if is_whole
            else None
            if piece is None
            else nn.Parameter(piece.clone(), parameter.requires_grad)
        )
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        set_parameter(model, name, pieces[id(parameter)])


def set_parameter(model: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """Replaces the parameter of that dotted name."""
    module, _, own_name = name.rpartition(".")
    setattr(model.get_submodule(module), own_name, parameter)


def parameter_homes(model: nn.Module) -> dict[str, list[tuple[dict[str, nn.Parameter | None], str]]]:
    """Returns, by each parameter's first name, every dict and key under which a module holds it."""
    first_names = {parameter: name for name, parameter in model.named_parameters()}
    homes: dict[str, list[tuple[dict[str, nn.Parameter | None], str]]] = {
        name: [] for name in first_names.values()
    }
    for module in model.modules():
        for key, parameter in own_parameters(module).items():
            if parameter is not None:
                homes[first_names[parameter]].append((own_parameters(module), key))
    return homes


def move_to_device(model: nn.Module, device: torch.device) -> None:
    """Moves a model. Unlike `to_empty`, this keeps tied weights tied, and keeps the values of tensors that have any."""
    homes = parameter_homes(model)
    convert_tensors(
        model, lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
    )
    for (first_home, first_key), *others in homes.values():
        for home, key in others:
            home[key] = first_home[first_key]
