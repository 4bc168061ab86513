"""A model spread over a world: split by a plan, pruned to a stage, and copied or sharded by FSDP2."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor import Shard as Along
from torch.linalg import vector_norm

from megalith.parallel.checkpoint import Shard
from megalith.parallel.communication.world import Axis, World
from megalith.parallel.data_parallel.accumulation import accumulate_directly
from megalith.parallel.data_parallel.arguments import keeping_arguments
from megalith.parallel.layers.experts import dispatch_rows
from megalith.parallel.layers.placement import Placement, Plan, apply_plan, cut_parameters, set_parameter
from megalith.parallel.torch_internals import (
    convert_tensors,
    make_root,
    map_tensors,
    reduce_unused_too,
    replicate,
)

Sharding = Literal["none", "optimizer", "gradients", "full"]

_NORM_ROW = 4096


class ParallelModel:
    """Changes `model` in place; it is then called as before. Every rank must call each method.

    The model and its blocks get their caller's own arguments, neither copied nor moved to another device.
    Gradients are summed over the data and context axes, not averaged. Parameters without `requires_grad` are frozen.
    Parameter names are the same on every layout.

    model: all ranks take rank 0's weights and buffers, as under DDP. On the meta device, `load` fills it.
    plan: tensor-parallel styles by module name.
    context_plan: the same for the context axis, applied afterwards. It splits no parameter.
    blocks: the modules that FSDP2 gathers and reduces one by one. Tied weights must not span two of them.
    keep: the parameters and buffers of this pipeline rank; other parameters become None.
        Copies on several ranks stay equal.
    experts: modules `f(rows sorted by expert, their experts)` whose parameters are stacked by expert, and are
        dealt out over `expert_ranks` ranks of the data axis.
    sharding: what the data axis splits: ZeRO's stages 1 to 3. With `shard_ranks`, only within groups
        whose size divides that number.
    weight_dtype: the model computes with a copy in this type, while masters and gradients stay in fp32.
    find_unused: a parameter that a pass does not use gets zeros. Without it, each step must give every trained
        parameter a gradient, because FSDP2 reduces them by position. Either way, every pass must run every block.
    """

    def __init__(
        self,
        model: nn.Module,
        world: World,
        *,
        plan: Plan | None = None,
        context_plan: Plan | None = None,
        blocks: Iterable[nn.Module] = (),
        keep: Collection[str] | None = None,
        experts: Iterable[nn.Module] = (),
        expert_ranks: int = 1,
        sharding: Sharding = "none",
        shard_ranks: int | None = None,
        weight_dtype: torch.dtype | None = None,
        reduce_dtype: torch.dtype = torch.float32,
        find_unused: bool = False,
    ) -> None:
        if unfilled := [name for name, buffer in model.named_buffers() if buffer.is_meta]:
            raise ValueError(
                f"the buffer {unfilled[0]} is on the meta device, and `load` fills only parameters"
            )
        group_size = math.gcd(shard_ranks or 0, world.replicas.size)
        if group_size == 1 < world.replicas.size:
            sharding = "none"
        self._model, self._world, self._sharding = model, world, sharding
        self._find_unused = find_unused
        _broadcast((*model.parameters(), *model.buffers()), world)
        persistent = model.state_dict(keep_vars=True)
        first_names = {id(tensor): name for name, tensor in reversed(persistent.items())}
        # Each entry of the state dict: the first name of its tensor, and that tensor without its values.
        self._entries = {
            name: (first_names[id(tensor)], torch.empty_like(tensor, device="meta"))
            for name, tensor in persistent.items()
            if isinstance(tensor, Tensor)
        }
        self._buffers = [
            n for n, _ in model.named_buffers() if n in persistent and (keep is None or n in keep)
        ]
        copies = world.replicas.size * world.tensor.size
        self._all = {
            name: Placement(p.shape, [*map(range, p.shape)], copies) for name, p in model.named_parameters()
        }
        if plan and world.tensor.size > 1:
            apply_plan(model, plan, world.tensor, self._all)
        if context_plan and world.context.size > 1:
            apply_plan(model, context_plan, world.context, self._all)

        # Each unit of FSDP2, innermost first, with the axes that its copies lie along.
        dense = world.split_data(group_size) if 1 < group_size < world.replicas.size else (world.replicas,)
        units: dict[nn.Module, tuple[Axis, ...]] = {}
        if expert_ranks > 1:
            expert_copies, expert_axis = world.split_data(expert_ranks)
            for module in experts:
                dispatch_rows(module, expert_axis)
                units[module] = (expert_copies,)
                for name in self._names_in(module):
                    self._all[name].split(0, expert_axis)
        dealt_out = set(units)
        units |= dict.fromkeys((*blocks, model), dense)

        self._placements = {name: place for name, place in self._all.items() if keep is None or name in keep}
        self._holders = self._find_holders()
        self._sharers = {
            stages: world.among_stages(stages)
            for stages in sorted(set(self._holders.values()))
            if len(stages) > 1
        }
        self._local_shapes = {name: [*map(len, place.box)] for name, place in self._all.items()}
        cut_parameters(model, self._placements)

        self._units: list[Any] = []
        self._weight_dtype = weight_dtype
        if world.replicas.size > 1 or weight_dtype is not None or sharding != "none":
            policy = MixedPrecisionPolicy(weight_dtype, reduce_dtype, cast_forward_inputs=False)
            if world.pipeline.size > 1 and not all(
                parameter.requires_grad for parameter in model.parameters()
            ):
                model.register_forward_hook(_with_gradients)
            self._wrap(units, dealt_out, policy)
        if weight_dtype not in (None, reduce_dtype) and sharding in ("none", "optimizer"):
            accumulate_directly(self._units)
        _move(model, world.device)
        # Taken once: around a forward pass, FSDP2 swaps working copies into the modules.
        self.parameters: dict[str, nn.Parameter] = dict(model.named_parameters())
        """The master weights that this rank has a part of, for an optimizer."""

    def shards(self) -> dict[str, Shard]:
        """This rank's part of each master weight, sharing its memory."""
        return {
            name: Shard(
                _local(self.parameters[name]), tuple(side.start for side in place.box), tuple(place.shape)
            )
            for name, place in self._placements.items()
        }

    def buffers(self) -> dict[str, Shard]:
        """The persistent ones, whole, sharing their memory."""
        found = {name: self._model.get_buffer(name) for name in self._buffers}
        return {
            name: Shard(buffer, (0,) * buffer.dim(), tuple(buffer.shape)) for name, buffer in found.items()
        }

    def align_buffers(self) -> None:
        """Gives every replica the first one's, such as the running statistics of a batch norm."""
        for shard in self.buffers().values():
            self._world.replicas.broadcast(shard.tensor, 0)

    def gather(self, name: str, part: Tensor) -> Tensor:
        """The whole of a tensor that is split like that parameter. Only its stage's ranks call this."""
        place, world = self._placements[name], self._world
        if place.copies == world.replicas.size * world.tensor.size:
            return part
        whole = part.new_full(place.shape, -math.inf)
        place.cut(whole).copy_(part)
        return world.tensor.max(world.replicas.max(whole))  # A sum would count the copies of a box.

    def state_dict(self) -> dict[str, Tensor]:
        """The whole model's, as copies on every rank's CPU. The plain model loads it, as does `load` on any layout."""
        world, shards, buffers = self._world, self.shards(), self.buffers()
        held = world.pipeline.gather({*shards, *buffers})
        state: dict[str, Tensor] = {}
        for name, (first, like) in self._entries.items():
            if first == name:
                whole = torch.empty(like.shape, dtype=like.dtype, device=world.device)
                if name in shards or name in buffers:
                    whole.copy_(
                        self.gather(name, shards[name].tensor) if name in shards else buffers[name].tensor
                    )
                world.pipeline.broadcast(
                    _bytes(whole), next(stage for stage, names in enumerate(held) if name in names)
                )
                state[name] = whole.cpu()
            state[name] = state[first]
        return state

    def gradients(self) -> dict[str, Tensor]:
        """The parts that go with `shards`."""
        return {name: _local(p.grad) for name, p in self.parameters.items() if p.grad is not None}

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Takes this rank's part of each whole tensor, asking for one at a time."""
        for name, shard in self.shards().items():
            shard.tensor.copy_(self._placements[name].cut(weights[name]))
        for name, shard in self.buffers().items():
            if name in weights:
                shard.tensor.copy_(weights[name])

    def before_backward(self, is_last: bool) -> None:
        """For accumulation: says whether the next backward pass is the last of this step."""
        if self._units:
            root, reduces = self._units[-1], is_last or self._sharding in ("gradients", "full")
            root.set_requires_gradient_sync(reduces)
            root.set_is_last_backward(reduces)
            root.set_reshard_after_backward(is_last or self._sharding == "full")

    def finish_backward(self) -> Tensor:
        """Completes the gradients, and returns their global L2 norm: a scalar on the device, equal on all ranks."""
        for parameter in self.parameters.values() if self._find_unused else ():
            if parameter.requires_grad and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        gradients, world = self.gradients(), self._world
        _sum_together(
            [g for n, g in gradients.items() if self._placements[n].has_partial_gradient], world.tensor
        )
        for stages, axis in self._sharers.items():
            _sum_together([g for name, g in gradients.items() if self._holders[name] == stages], axis)
        by_copies = defaultdict(list)
        for name, gradient in gradients.items():
            by_copies[self._placements[name].copies * len(self._holders[name])].append(gradient)
        squares = torch.zeros((), dtype=torch.float64, device=world.device)
        for copies, tensors in by_copies.items():
            squares += _squared_norm(tensors) / copies
        return world.everyone.sum(squares).sqrt().float()

    def zero_gradients(self) -> None:
        for parameter in self.parameters.values():
            parameter.grad = None

    def drop_working_copies(self) -> None:
        """Call after forward passes with no backward, or a later change to the masters would go unseen."""
        for unit in self._units:
            unit.reshard()

    @contextmanager
    def outside_forward(self, borrow: Collection[str] = ()) -> Iterator[None]:
        """Lets the model's other methods run, without gradients.

        The parameters in `borrow` are copied to the pipeline ranks that lack them. Unless the sharding is
        full, nothing is communicated along the data axis inside, so its ranks may do unequal work.
        """
        if self._units:
            make_root(self._units[-1])
        for unit in self._units[-1:] if self._sharding == "full" else self._units:
            unit.unshard()
        missing = [name for name in borrow if name not in self._placements]
        with torch.no_grad():
            for name in (name for name in self._all if name in borrow):
                if name in missing:
                    shape, dtype = self._local_shapes[name], self._weight_dtype or torch.float32
                    set_parameter(
                        self._model,
                        name,
                        nn.Parameter(torch.empty(shape, dtype=dtype, device=self._world.device)),
                    )
                self._world.pipeline.broadcast(
                    self._model.get_parameter(name).detach(), self._holders[name][0]
                )
            try:
                yield
            finally:
                for name in missing:
                    set_parameter(self._model, name, None)
                self.drop_working_copies()

    def _names_in(self, module: nn.Module) -> list[str]:
        inside = set(module.parameters())
        return [name for name, parameter in self._model.named_parameters() if parameter in inside]

    def _find_holders(self) -> dict[str, tuple[int, ...]]:
        held = self._world.pipeline.gather(set(self._placements))
        return {name: tuple(stage for stage, names in enumerate(held) if name in names) for name in self._all}

    def _wrap(
        self,
        units: Mapping[nn.Module, tuple[Axis, ...]],
        experts: Collection[nn.Module],
        policy: MixedPrecisionPolicy,
    ) -> None:
        meshes = {axes: self._world.mesh(*axes) for axes in units.values()}
        claimed: set[str] = set()
        for module, axes in units.items():
            names = set(self._names_in(module)) - claimed
            claimed |= names
            if not names and module is not self._model:
                continue  # It belongs to another pipeline rank.
            if self._sharding == "none":
                wrap: Any = replicate
            else:
                reshards = self._sharding == "full" and module is not self._model
                cut = partial(_sharded_dimension, axes[-1].size)
                for name in names:
                    self._placements[name].split(cut(self._model.get_parameter(name)).dim, axes[-1])
                wrap = partial(fully_shard, reshard_after_forward=reshards, shard_placement_fn=cut)
            # Experts take only tensors, and their hooks run inside a block that may be compiled.
            with nullcontext() if module in experts else keeping_arguments(module):
                unit = wrap(module, mesh=meshes[axes], mp_policy=policy)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
            if self._find_unused:
                reduce_unused_too(unit)
            self._units.append(unit)


def _sharded_dimension(ranks: int, parameter: Tensor) -> Along:
    """FSDP2 pads the first to a multiple of the ranks, which would make 128 experts of a stack of 8."""
    even = (dim for dim, size in enumerate(parameter.shape) if size % ranks == 0)
    return Along(next(even, 0) if parameter.dim() > 2 else 0)


def _broadcast(tensors: Iterable[Tensor], world: World) -> None:
    """One at a time, so that the device needs no room for a whole model."""
    for tensor in tensors if world.everyone.size > 1 else ():
        if not tensor.is_meta:
            values = tensor.detach().to(world.device).contiguous()
            world.everyone.broadcast(_bytes(values), 0)
            tensor.detach().copy_(values)


def _bytes(tensor: Tensor) -> Tensor:
    """No backend sends every type."""
    return tensor.view(-1).view(torch.uint8)


def _with_gradients(_: nn.Module, __: Any, outputs: Any) -> Any:
    """FSDP2 reduces only in a backward pass that reaches the root, and a step's last may be a frozen stage's."""

    def mark(x: Tensor) -> Tensor:
        return x.detach().requires_grad_() if x.is_floating_point() and not x.requires_grad else x

    return map_tensors(mark, outputs) if torch.is_grad_enabled() else outputs


def _move(model: nn.Module, device: torch.device) -> None:
    """Unlike `to_empty`, this keeps tied weights tied, and keeps the values of whatever has any."""
    first_names = {id(parameter): name for name, parameter in model.named_parameters()}
    owners = {name: first_names[id(p)] for name, p in model.named_parameters(remove_duplicate=False)}
    convert_tensors(
        model, lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor.to(device)
    )
    for name, owner in owners.items():
        if name != owner:
            set_parameter(model, name, model.get_parameter(owner))


def _squared_norm(tensors: list[Tensor]) -> Tensor:
    """Of all of them together, in fp64."""
    if tensors[0].is_cuda:
        return nn.utils.get_total_norm(tensors).double().square()
    return torch.stack([_norm_by_rows(tensor.reshape(-1)) for tensor in tensors]).double().square().sum()


def _norm_by_rows(flat: Tensor) -> Tensor:
    """A CPU keeps a running sum in fp32, which drops an embedding's many small squares after its few large ones."""
    if len(flat) <= _NORM_ROW:
        return vector_norm(flat)
    rows, rest = flat.tensor_split([len(flat) - len(flat) % _NORM_ROW])
    parts = torch.cat([vector_norm(rows.view(-1, _NORM_ROW), dim=1), vector_norm(rest)[None]])
    return vector_norm(parts.double()).to(flat.dtype)


def _local(tensor: Tensor) -> Tensor:
    with torch.no_grad():
        return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _sum_together(tensors: list[Tensor], axis: Axis) -> None:
    """In place, with one collective."""
    if tensors and axis.size > 1:
        flat = axis.sum(torch.cat([tensor.flatten() for tensor in tensors]))
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view_as(tensor))
