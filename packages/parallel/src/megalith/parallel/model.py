"""Spreads a model over a world: splits it by a plan, prunes it to a pipeline stage, and replicates or shards it."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from megalith.parallel.checkpoint import SavedTensors, Shard
from megalith.parallel.communication.world import Axis, World
from megalith.parallel.data_parallel.constants import HalfConstants
from megalith.parallel.data_parallel.flat import FlatBuffers
from megalith.parallel.data_parallel.fsdp import FullySharded
from megalith.parallel.data_parallel.store import WeightStore, local_part
from megalith.parallel.data_parallel.units import find_units
from megalith.parallel.gradients import GradientSums
from megalith.parallel.layers.fp8_layers import has_fp8_layers
from megalith.parallel.layers.placement import Plan, move_to_device
from megalith.parallel.split import SplitModel

Sharding = Literal["none", "optimizer", "gradients", "full"]


class ParallelModel:
    """Changes `model` in place; it is then called as before. Every rank must call each method.

    The model and its blocks get their caller's own arguments, neither copied nor moved to another device.
    Gradients are summed over the data and context axes, not averaged. Parameters without `requires_grad` are frozen.
    Parameter names are the same on every layout. Between steps the modules hold the master weights, and from a forward
    pass until `finish_backward` the working copies.

    model: all ranks take rank 0's weights and buffers, as under DDP. On the meta device, `load` fills it.
    plan: tensor-parallel styles by module name.
    context_plan: the same for the context axis, applied afterwards. It splits no parameter.
    blocks: the modules whose weights are gathered, and whose gradients are reduced, one by one. With sharding, tied
        weights must not span two of them.
    keep: the parameters and buffers of this pipeline rank; other parameters become None.
        Copies on several ranks stay equal.
    experts: modules `f(rows sorted by expert, their experts)` whose parameters are stacked by expert, and are
        divided among `expert_ranks` ranks of the data axis.
    sharding: what the data axis splits: ZeRO's stages 1 to 3. With `shard_ranks`, only within groups
        whose size divides that number.
    weight_dtype: the model computes with copies in this type, while masters and gradients stay in fp32.
    constants: frozen parameters that never change. They are stored in `weight_dtype` alone, as are all those of a model
        that trains none.
    reduce_dtype: the type in which the data axis sends gradients.
    find_unused: a parameter that a pass does not use gets zeros. Without it, each step must give every trained
        parameter a gradient. With sharding, every pass must run every block.
    static: keep weights and gradients at fixed addresses even where autograd could manage them, as CUDA graphs need.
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
        constants: Collection[str] = (),
        reduce_dtype: torch.dtype = torch.float32,
        find_unused: bool = False,
        static: bool = False,
    ) -> None:
        self._model, self._world, self._weight_dtype = model, world, weight_dtype
        frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        trains = len(frozen) < len([*model.parameters()])
        constants = frozen.intersection(constants) if trains else frozen
        # A plan may replace a block, so the blocks are found again by name.
        names = {module: name for name, module in model.named_modules()}
        block_names, experts = [names[block] for block in blocks], [*experts] if expert_ranks > 1 else []
        expert_copies, expert_axis = world.split_data(expert_ranks) if experts else (Axis(), Axis())
        self._split = split = SplitModel(model, world, plan, context_plan, keep, experts, expert_axis)

        group_size = 1 if sharding == "none" else math.gcd(shard_ranks or 0, world.replicas.size)
        uses_fsdp = group_size > 1 and sharding in ("gradients", "full")
        expert_axes = (expert_copies, Axis()) if group_size > 1 else (Axis(), expert_copies)
        blocks = [*map(model.get_submodule, block_names)]
        units = find_units(model, blocks, experts, _shards_and_copies(world, group_size), expert_axes)
        given = {n: p.detach() for n, p in model.named_parameters() if n in constants and not p.is_meta}
        for unit in (unit for unit in units if unit.shards.size > 1):
            for name in (name for name in unit.names if uses_fsdp or name not in constants):
                part = split.shard(name, unit.shards)
                if name in given:
                    given[name] = given[name][part]
        self._constants = HalfConstants(model, constants, weight_dtype, keeps_exact=trains)
        for name, values in given.items():
            self._constants.note_values(name, values)

        self._store: WeightStore
        if uses_fsdp:
            self._store = FullySharded(
                model,
                units,
                world,
                shards_weights=sharding == "full",
                weight_dtype=weight_dtype,
                reduce_dtype=reduce_dtype,
                find_unused=find_unused,
            )
        elif static or weight_dtype is not None or world.replicas.size > 1 or has_fp8_layers(model):
            # Ranks that reach different parameters would start a reduction between different other collectives.
            only_data = world.data.size == world.size and not experts
            self._store = FlatBuffers(
                model,
                units,
                world,
                constants=constants,
                weight_dtype=weight_dtype,
                reduce_dtype=reduce_dtype,
                overlaps=only_data or not find_unused,
            )
        else:
            move_to_device(model, world.device)
            self._store = WeightStore(model, find_unused)
        self._sums = GradientSums(world, split.placements, split.holders)
        self.parameters: dict[str, nn.Parameter] = self._store.masters
        """The master weights that this rank has a part of, for an optimizer."""

    @property
    def is_static(self) -> bool:
        """Returns whether weights and gradients keep their addresses, so that passes can be recorded in CUDA graphs."""
        return self._store.is_static

    def shards(self) -> dict[str, Shard]:
        """Returns this rank's part of each master weight, sharing its memory. Only `load` may change a constant."""
        return {name: self._constants.as_saved(name, shard) for name, shard in self._device_shards().items()}

    def buffers(self) -> dict[str, Shard]:
        """Returns the persistent buffers, whole, sharing their memory."""
        found = {name: self._model.get_buffer(name) for name in self._split.buffer_names}
        return {
            name: Shard(buffer, (0,) * buffer.dim(), tuple(buffer.shape)) for name, buffer in found.items()
        }

    def align_buffers(self) -> None:
        """Gives every replica the first one's buffers, such as the running statistics of a batch norm."""
        for shard in self.buffers().values():
            self._world.replicas.broadcast(shard.tensor, 0)

    def gather(self, name: str, part: Tensor) -> Tensor:
        """Returns the whole of a tensor that is split like that parameter. Only its stage's ranks call this."""
        return self._split.gather(name, part)

    def state_dict(self) -> dict[str, Tensor]:
        """Returns a copy of the whole model's state on every rank's CPU. The plain model loads it, as does `load`."""
        return self._split.state_dict(self.shards() | self.buffers())

    def load(self, weights: Mapping[str, Tensor]) -> None:
        """Takes this rank's part of each whole tensor, asking for one at a time."""
        self.drop_working_copies()
        for name, shard in self._device_shards().items():
            self._fill(name, shard, self._split.placements[name].cut(weights[name]))
        for name, shard in self.buffers().items():
            if name in weights:
                shard.tensor.copy_(weights[name])

    def load_checkpoint(self, folder: Path, prefix: str = "") -> None:
        """Reads this rank's part of the weights and buffers that `save_shards` wrote under keys with `prefix`."""
        self.drop_working_copies()
        saved, shards, dtypes = SavedTensors(folder), self._device_shards(), self._constants.dtypes
        saved.fill(
            {prefix + name: shard for name, shard in (shards | self.buffers()).items() if name not in dtypes}
        )
        for name, dtype in dtypes.items():
            values = torch.empty(shards[name].tensor.shape, dtype=dtype)
            saved.fill({prefix + name: shards[name]._replace(tensor=values)})
            self._fill(name, shards[name], values)

    def prepare_step(self) -> None:
        """Makes the working copies, if they are absent. A forward pass does so too, but a replayed graph does not."""
        self._store.prepare_step()

    def before_backward(self, is_last: bool) -> None:
        """Says whether the next backward pass is the last of this step, so that it can overlap the reduction.

        Unless gradients are sharded, any other pass only adds to this rank's gradients.
        """
        self._store.before_backward(is_last)

    def finish_backward(self) -> Tensor:
        """Completes the gradients, and returns their global L2 norm: a scalar on the device, equal on all ranks."""
        self._store.finish_backward()
        gradients = self.gradients()
        self._sums.complete(gradients)
        return self._sums.norm(gradients)

    def gradients(self) -> dict[str, Tensor]:
        """Returns the parts of the gradients that go with `shards`, which are complete after `finish_backward`."""
        return self._store.gradients()

    def zero_gradients(self) -> None:
        """Discards the gradients, at any point of a step. If the model `is_static`, they are zeroed in place."""
        self._store.zero_gradients()

    def drop_working_copies(self) -> None:
        """Puts the master weights back. Call it after a forward with no backward, or later changes go unseen."""
        self._store.drop_working_copies()

    @contextmanager
    def outside_forward(self, borrow: Collection[str] = ()) -> Iterator[None]:
        """Lets the model's other methods run, without gradients.

        The parameters in `borrow` are copied to the pipeline ranks that lack them. Unless the sharding is
        full, nothing is communicated along the data axis inside, so its ranks may do unequal work.
        """
        self._store.prepare_step()
        with torch.no_grad(), self._split.borrowing(borrow, self._weight_dtype or torch.float32):
            try:
                yield
            finally:
                self.drop_working_copies()

    def _device_shards(self) -> dict[str, Shard]:
        """Returns this rank's shard of each parameter, with its place in the whole tensor."""
        return {
            name: Shard(
                local_part(self.parameters[name]), tuple(side.start for side in place.box), tuple(place.shape)
            )
            for name, place in self._split.placements.items()
        }

    def _fill(self, name: str, shard: Shard, values: Tensor) -> None:
        shard.tensor.copy_(values)
        self._constants.note_values(name, values)


def _shards_and_copies(world: World, group_size: int) -> tuple[Axis, Axis]:
    """Returns the axis along which groups of so many replicas shard their masters, and the axis across the groups."""
    if 1 < group_size < world.replicas.size:
        across, within = world.split_data(group_size)
        return within, across
    return (world.replicas, Axis()) if group_size > 1 else (Axis(), world.replicas)
