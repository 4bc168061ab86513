"""Keeps weights and gradients in flat buffers, for unsharded runs and ZeRO-1.

Between steps the modules hold the masters. A step's first forward pass puts working copies in their place, which are
cast and gathered once. Backward passes add to the copies' `main_grad`s, and the last one starts each bucket's
reduction as soon as its gradients are complete.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from megalith.parallel.communication.world import World
from megalith.parallel.data_parallel.bucket import Bucket
from megalith.parallel.data_parallel.store import WeightStore
from megalith.parallel.data_parallel.units import Unit, sharded_dimension
from megalith.parallel.layers.embedding import AccumulatingEmbedding, is_plain_embedding
from megalith.parallel.layers.fp8 import Fp8Weight, quantize_weight
from megalith.parallel.layers.linear import ParallelLinear, is_plain_linear
from megalith.parallel.layers.placement import move_to_device, parameter_homes
from megalith.parallel.torch_internals import map_tensors


class FlatBuffers(WeightStore):
    """Gives each unit a bucket of flat buffers. The parameters named in `constants` stay as they are, whole.

    Every rank reduces the buckets in one order, whichever parameters its passes reach. Without `overlaps`, that waits
    until `finish_backward`.
    """

    is_static = True

    def __init__(
        self,
        model: nn.Module,
        units: Sequence[Unit],
        world: World,
        *,
        constants: Collection[str],
        weight_dtype: torch.dtype | None,
        reduce_dtype: torch.dtype,
        overlaps: bool,
    ) -> None:
        self._model, self._reduce_dtype = model, reduce_dtype
        self._overlaps = overlaps and world.replicas.size > 1
        self._buckets: list[Bucket] = []
        parameters = dict(model.named_parameters())
        masters: dict[str, nn.Parameter] = {}
        for unit in units:
            for group in _alike({name: parameters[name] for name in unit.names if name not in constants}):
                self._buckets.append(Bucket(group, unit.shards, unit.copies, world.device, weight_dtype))
                masters |= _master_parameters(self._buckets[-1], unit, world)
            if unit.module is not model and not unit.is_experts and unit.shards.size > 1:
                unit.module.register_forward_pre_hook(self._block_hook(len(self._buckets)), prepend=True)
        self._root_buckets = self._count_root_buckets(units)
        working = {name: weight for bucket in self._buckets for name, weight in bucket.working.items()}
        homes = parameter_homes(model)
        self._swaps = [
            (home, key, masters[name], working[name]) for name in masters for home, key in homes[name]
        ]
        for home, key, _, _ in self._swaps:
            home[key] = None  # Only the other tensors need to move.
        move_to_device(model, world.device)
        for home, key, _, weight in self._swaps:
            home[key] = weight
        if weight_dtype is not None:
            _accumulate_in_products(model, [unit.module for unit in units if unit.module is not model])
        self._fp8_weights = [_cache_fp8_weights(model, bucket) for bucket in self._buckets]
        # On a GPU, a recurrent layer moves its weights into a buffer of its own.
        self._has_rnn = any(isinstance(module, nn.RNNBase) for module in model.modules())

        self._trained = [bucket for bucket in reversed(self._buckets) if bucket.is_trained]
        for number, bucket in enumerate(self._trained):
            for weight in bucket.working.values():
                weight.register_post_accumulate_grad_hook(partial(self._on_gradient, number))
        self._grads = [(master, master.grad) for master in masters.values() if master.requires_grad]
        self._gathers: list[Iterator[None]] = []
        self._gathered = 0
        self._reductions: list[Iterator[None]] = []
        self._waiting: list[int] | None = None
        """During the last backward pass, how many gradients each trained bucket still lacks."""
        self._is_reduced, self._holds_copies = False, True
        self.drop_working_copies()
        # A function and no method, so that a deep copy of the model leaves this object out.
        model.register_forward_pre_hook(lambda module, _: self._before_forward(module), prepend=True)
        super().__init__(model, find_unused=False)

    def prepare_step(self) -> None:
        self._start_afresh()
        self._gather(len(self._buckets))

    def before_backward(self, is_last: bool) -> None:
        if self._reductions:
            raise RuntimeError("the last backward pass is over; call finish_backward or zero_gradients")
        reduces = is_last and self._overlaps
        self._waiting = [len(bucket.working) for bucket in self._trained] if reduces else None

    def finish_backward(self) -> None:
        self.drop_working_copies()
        while len(self._reductions) < len(self._trained) and not self._is_reduced:
            self._start_reduction()
        self._finish_reductions()
        self._is_reduced = True
        for master, gradient in self._grads:
            master.grad = gradient  # An optimizer's `zero_grad` may have removed it.

    def gradients(self) -> dict[str, Tensor]:
        return {name: part for bucket in self._trained for name, part in bucket.gradients.items()}

    def zero_gradients(self) -> None:
        self._finish_reductions()
        for bucket in self._trained:
            bucket.zero_gradients()
        self._is_reduced = False

    def drop_working_copies(self) -> None:
        if not self._holds_copies:
            return
        if self._gathers:  # Other ranks may have run blocks that this one did not.
            self._gather(len(self._buckets))
        self._gathers, self._gathered, self._holds_copies = [], 0, False
        for home, key, master, _ in self._swaps:
            home[key] = master

    def _count_root_buckets(self, units: Sequence[Unit]) -> int:
        """Returns how many buckets must be gathered before the model's forward pass begins."""
        if all(unit.shards.size == 1 for unit in units):
            return len(self._buckets)
        root = next(number for number, unit in enumerate(units) if unit.module is self._model)
        names = {name for unit in units[: root + 1] for name in unit.names}
        return sum(not names.isdisjoint(bucket.working) for bucket in self._buckets)

    def _before_forward(self, module: nn.Module) -> None:
        """Begins a step, or goes on with it, as the model's forward pre-hook."""
        if module is self._model:
            if torch.is_grad_enabled():
                self._start_afresh()
            self._gather(self._root_buckets)

    def _block_hook(self, count: int) -> Any:
        """Returns a forward pre-hook that waits for the first `count` buckets' working copies."""
        return lambda *_: self._gather(count) if self._holds_copies else None

    def _start_afresh(self) -> None:
        """Zeroes the last step's gradients, if the caller has not. They must not be summed over the ranks again."""
        if self._is_reduced:
            self.zero_gradients()

    def _gather(self, count: int) -> None:
        """Completes the working copies of the first `count` buckets, and starts the next one's collective."""
        if not self._holds_copies:
            self._holds_copies = True
            for bucket in self._buckets if self._has_rnn else ():
                bucket.restore_views()
            for home, key, master, weight in self._swaps:
                home[key] = weight
                if weight.requires_grad != master.requires_grad:  # It was frozen or thawed between steps.
                    weight.requires_grad = master.requires_grad and hasattr(weight, "main_grad")
        while self._gathered < count:
            for bucket in self._buckets[len(self._gathers) : self._gathered + 2]:
                self._gathers.append(bucket.gather())
                next(self._gathers[-1])
            with torch.no_grad():
                next(self._gathers[self._gathered], None)
                for source, cached in self._fp8_weights[self._gathered]:
                    cached.copy_(quantize_weight(source))
            self._gathered += 1

    def _on_gradient(self, number: int, weight: Any) -> None:
        """Runs when a backward pass is done with a weight of that trained bucket, even if it returned no gradient."""
        if number < len(self._reductions):
            raise RuntimeError(
                "a weight got a gradient after its bucket was reduced; a step has one last backward pass, in which "
                "reentrant checkpointing must not use a weight twice"
            )
        if (gradient := weight.grad) is not None:
            weight.grad = None  # First, so that a recording that fails here leaves no unwritten gradient.
            weight.main_grad.add_(gradient)
        if (waiting := self._waiting) is not None:
            waiting[number] -= 1
            while len(self._reductions) < len(waiting) and not waiting[len(self._reductions)]:
                self._start_reduction()

    def _start_reduction(self) -> None:
        """Starts the next bucket's reduction, and moves the two before it on, which frees their temporary buffers."""
        self._reductions.append(self._trained[len(self._reductions)].reduce(self._reduce_dtype))
        for reduction in reversed(self._reductions[-3:]):
            next(reduction, None)

    def _finish_reductions(self) -> None:
        """Waits for the reductions that have been started."""
        for reduction in self._reductions:
            for _ in reduction:
                pass
        self._reductions, self._waiting = [], None


def _alike(parameters: Mapping[str, nn.Parameter]) -> list[dict[str, nn.Parameter]]:
    """Groups the parameters that can share a bucket."""
    groups: dict[tuple[torch.dtype, bool], dict[str, nn.Parameter]] = defaultdict(dict)
    for name, parameter in parameters.items():
        groups[parameter.dtype, parameter.requires_grad][name] = parameter
    return [*groups.values()]


def _master_parameters(bucket: Bucket, unit: Unit, world: World) -> dict[str, nn.Parameter]:
    """Returns a bucket's masters as parameters with their gradients. Sharded ones are DTensors, as under FSDP2."""
    mesh = world.mesh(*unit.mesh_axes) if unit.shards.size > 1 else None

    def placed(part: Tensor, whole: Tensor) -> Tensor:
        if mesh is None:
            return part
        placements = [
            *[Replicate()] * (mesh.ndim - 1),
            Shard(sharded_dimension(whole.shape, unit.shards.size)),
        ]
        return DTensor.from_local(part, mesh, placements, shape=whole.shape, stride=whole.stride())

    masters = {}
    for name, whole in bucket.working.items():
        masters[name] = nn.Parameter(placed(bucket.masters[name], whole), bucket.is_trained)
        masters[name].grad = placed(bucket.gradients[name], whole) if bucket.is_trained else None
    return masters


def _accumulate_in_products(model: nn.Module, blocks: Sequence[nn.Module]) -> None:
    """Replaces the embeddings, and the blocks' linear layers, with ones that add to `main_grad` themselves."""
    inside = {module for block in blocks for module in block.modules()} - {*blocks}
    for name, module in [*model.named_modules()]:
        if not name or module in blocks or not hasattr(getattr(module, "weight", None), "main_grad"):
            continue
        if is_plain_embedding(module):
            model.set_submodule(name, AccumulatingEmbedding(module))
        elif module in inside and type(module) in (nn.Linear, ParallelLinear) and is_plain_linear(module):
            layer = ParallelLinear.of(module)
            layer.accumulates = True
            model.set_submodule(name, layer)


def _cache_fp8_weights(model: nn.Module, bucket: Bucket) -> list[tuple[Tensor, Fp8Weight]]:
    """Gives each FP8 layer whose weight is in the bucket buffers for its casts, and returns them with the weights."""
    weights = set(bucket.working.values())
    cached: list[tuple[Tensor, Fp8Weight]] = []
    for layer in model.modules():
        if isinstance(layer, ParallelLinear) and layer.uses_fp8 and layer.weight in weights:
            # The compiler never makes a parameter's shape dynamic, which torch 2.11 could not trace here.
            as_parameter = partial(nn.Parameter, requires_grad=False)
            layer.fp8_weight = map_tensors(as_parameter, quantize_weight(layer.weight))
            cached.append((layer.weight, layer.fp8_weight))
    return cached
