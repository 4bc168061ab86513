"""Which part of each parameter a rank holds, and the splitting that a plan asks for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn

from megalith.parallel.communication.world import Axis
from megalith.parallel.layers.tensor import Style

Plan = Mapping[str, Style | Sequence[Style]]
"""Styles by module name; a name may have shell wildcards."""


@dataclass
class Placement:
    """A box within the whole parameter."""

    shape: tuple[int, ...]
    box: list[range]
    copies: int
    """How many ranks hold this same box."""
    has_partial_gradient: bool = False

    def split(self, dim: int, axis: Axis) -> None:
        share = axis.part(len(self.box[dim]))
        self.box[dim] = self.box[dim][share.start : share.stop]
        self.copies //= axis.size

    def cut(self, whole: Tensor) -> Tensor:
        return whole[tuple(slice(side.start, side.stop) for side in self.box)]


def apply_plan(model: nn.Module, plan: Plan, axis: Axis, placements: Mapping[str, Placement]) -> None:
    """Restyles the modules, and narrows the placements. The parameters themselves stay whole."""
    names = [name for name, _ in model.named_modules()]
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    split_along: dict[str, int] = {}
    for pattern, styles in plan.items():
        matches = [name for name in names if fnmatchcase(name, pattern)]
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
    module, _, own_name = name.rpartition(".")
    setattr(model.get_submodule(module), own_name, parameter)
