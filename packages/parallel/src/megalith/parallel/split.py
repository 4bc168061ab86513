"""Cuts a model down to one rank's part along the tensor, pipeline and expert axes, and joins the parts again."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from megalith.parallel.checkpoint import Shard
from megalith.parallel.communication.world import Axis, World
from megalith.parallel.data_parallel.units import sharded_dimension
from megalith.parallel.layers.experts import dispatch_rows
from megalith.parallel.layers.placement import Placement, Plan, apply_plan, cut_parameters, set_parameter


class SplitModel:
    """Splits `model` in place, and remembers where each part lies in the whole. Every rank must call each method.

    The arguments are those of `ParallelModel`.
    """

    def __init__(
        self,
        model: nn.Module,
        world: World,
        plan: Plan | None,
        context_plan: Plan | None,
        keep: Collection[str] | None,
        experts: Iterable[nn.Module],
        expert_axis: Axis,
    ) -> None:
        if unfilled := [name for name, buffer in model.named_buffers() if buffer.is_meta]:
            raise ValueError(
                f"the buffer {unfilled[0]} is on the meta device, and `load` fills only parameters"
            )
        self._model, self._world = model, world
        _broadcast((*model.parameters(), *model.buffers()), world)
        persistent = model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(persistent.items())}
        # Each entry of the state dict: the first name of its tensor, and that tensor without its values.
        self._entries = {
            name: (first_names[id(tensor)], torch.empty_like(tensor, device="meta"))
            for name, tensor in persistent.items()
            if isinstance(tensor, Tensor)
        }
        self.buffer_names = [
            n for n, _ in model.named_buffers() if n in persistent and (keep is None or n in keep)
        ]
        """This rank's persistent buffers."""

        copies = world.replicas.size * world.tensor.size
        places = {
            name: Placement(p.shape, [*map(range, p.shape)], copies) for name, p in model.named_parameters()
        }
        if plan and world.tensor.size > 1:
            apply_plan(model, plan, world.tensor, places)
        if context_plan and world.context.size > 1:
            apply_plan(model, context_plan, world.context, places)
        names = {parameter: name for name, parameter in model.named_parameters()}
        for module in experts:
            dispatch_rows(module, expert_axis)
            for parameter in module.parameters():
                places[names[parameter]].split(0, expert_axis)

        self.placements = {name: place for name, place in places.items() if keep is None or name in keep}
        """This rank's box within each parameter that it holds."""
        held = world.pipeline.gather(set(self.placements))
        self.holders = {name: tuple(rank for rank, own in enumerate(held) if name in own) for name in places}
        """The pipeline ranks that hold each parameter of the whole model."""
        self._local_shapes = {name: [*map(len, place.box)] for name, place in places.items()}
        cut_parameters(model, self.placements)

    def shard(self, name: str, axis: Axis) -> tuple[slice, ...]:
        """Narrows a parameter's placement to this rank's shard along a data axis, and returns its index."""
        if not (shape := self._local_shapes[name]):
            raise ValueError(f"{name} has no dimensions, so it cannot be sharded; give it the shape [1]")
        dim = sharded_dimension(shape, axis.size)
        self.placements[name].split(dim, axis)
        part = axis.part(shape[dim])
        return *[slice(None)] * dim, slice(part.start, part.stop)

    def gather(self, name: str, part: Tensor) -> Tensor:
        """Returns the whole of a tensor that is split like that parameter. Only its stage's ranks call this."""
        place, world = self.placements[name], self._world
        if place.copies == world.replicas.size * world.tensor.size:
            return part
        whole = part.new_full(place.shape, -math.inf)
        place.cut(whole).copy_(part)
        return world.tensor.max(world.replicas.max(whole))  # A sum would count the copies of a box.

    def state_dict(self, shards: Mapping[str, Shard]) -> dict[str, Tensor]:
        """Returns the whole model's state on the CPU, from each rank's shards of its parameters and buffers."""
        world = self._world
        held = world.pipeline.gather(set(shards))
        state: dict[str, Tensor] = {}
        for name, (first, like) in self._entries.items():
            if first == name:
                whole = torch.empty(like.shape, dtype=like.dtype, device=world.device)
                if name in shards:
                    part = shards[name].tensor.to(world.device, like.dtype)
                    whole.copy_(self.gather(name, part) if name in self.placements else part)
                source = next(stage for stage, names in enumerate(held) if name in names)
                world.pipeline.broadcast(_bytes(whole), source)
                state[name] = whole.cpu()
            state[name] = state[first]
        return state

    @contextmanager
    def borrowing(self, names: Collection[str], dtype: torch.dtype) -> Iterator[None]:
        """Copies these parameters to the pipeline ranks that lack them, for the length of the context."""
        missing = [name for name in names if name not in self.placements]
        try:
            for name in (name for name in self.holders if name in names):
                if name in missing:
                    values = torch.empty(self._local_shapes[name], dtype=dtype, device=self._world.device)
                    set_parameter(self._model, name, nn.Parameter(values))
                self._world.pipeline.broadcast(
                    self._model.get_parameter(name).detach(), self.holders[name][0]
                )
            yield
        finally:
            for name in missing:
                set_parameter(self._model, name, None)


def _broadcast(tensors: Iterable[Tensor], world: World) -> None:
    """Gives every rank the values of rank 0, a tensor at a time, so that the device needs no room for a whole model."""
    for tensor in tensors if world.everyone.size > 1 else ():
        if not tensor.is_meta:
            values = tensor.detach().to(world.device).contiguous()
            world.everyone.broadcast(_bytes(values), 0)
            tensor.detach().copy_(values)


def _bytes(tensor: Tensor) -> Tensor:
    """Returns a tensor's memory as bytes, since no back end sends every dtype."""
    return tensor.view(-1).view(torch.uint8)
