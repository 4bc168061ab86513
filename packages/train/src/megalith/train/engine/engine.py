"""The model on its devices: one optimizer step, and losses without one."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megalith.parallel import Shard, World, load_shards
from megalith.train.checkpoint.tensors import WEIGHTS
from megalith.train.engine.gradient_cache import GradientCache
from megalith.train.engine.loader import RankBatch
from megalith.train.interfaces.optimizer import TrainedParameter
from megalith.train.interfaces.randomness import seed_all
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.specs.starting import starting_weights
from megalith.train.model.staged import StagedModel
from megalith.train.preflight.job import Job


@dataclass(frozen=True)
class StepResult:
    """Of the whole global batch; equal on every rank."""

    losses: dict[str, float]
    """Each term's sum over its count."""
    statistics: dict[str, Any]
    """The model's other outputs, summed, as nested lists."""
    work: dict[str, float]
    """The spec's, and `samples`."""
    grad_norm: float
    """Before clipping."""
    someone_stops: bool

    @property
    def loss(self) -> float:
        return sum(self.losses.values())

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Engine:
    """Every rank must call each method."""

    def __init__(self, job: Job, world: World) -> None:
        config, spec = job.config, job.spec
        self._config, self._world, self._spec = config, world, spec
        blueprint = Blueprint(spec, config)
        roles, self._statistics = blueprint.roles(), blueprint.layout.statistics
        stacks, fused = blueprint.names_in(blueprint.layout.experts), blueprint.layout.fused_rows
        self.model = StagedModel(blueprint, config, world)
        self._parallel = parallel = self.model.parallel
        shards = parallel.shards()
        self.parameters_on_rank = sum(shard.tensor.numel() for shard in shards.values())
        if not job.resumed:
            self._load_initial_weights(job, blueprint)
        else:
            self._parallel.load_checkpoint(job.resumed.path, WEIGHTS)
        self._trained = [
            TrainedParameter(
                name, roles[name], shard, partial(parallel.gather, name), name in stacks, fused.get(name, ())
            )
            for name, shard in shards.items()
            if parallel.parameters[name].requires_grad
        ]
        self._optimizer = copy.copy(job.plugins.optimizer)
        self._optimizer.world, self._optimizer.parameters = world, self._trained
        self._optimizer.start(
            self._trained, config.optimizer, job.progress.updates - job.progress.optimizer_origin
        )
        if job.resumed and config.checkpoint.load_optimizer:
            load_shards(self._optimizer_state(), job.resumed.path)

    @contextmanager
    def initial_weights(self, job: Job) -> Iterator[None]:
        """Gives a resumed run's model the weights that it began with, and then those of its checkpoint again."""
        if job.resumed:
            self._load_initial_weights(job, Blueprint(job.spec, job.config))
        yield
        if job.resumed:
            self._parallel.load_checkpoint(job.resumed.path, WEIGHTS)

    def _load_initial_weights(self, job: Job, blueprint: Blueprint) -> None:
        config, model = job.config, job.spec.config
        known = (
            starting_weights(config, model, job.task, self._world.side_channel)
            if model and config.init_from
            else {}
        )
        self._parallel.load(blueprint.initial_weights(known))

    def weights(self) -> dict[str, Shard]:
        """This rank's part of them, and of the buffers, under their keys in a checkpoint."""
        shards = self._parallel.shards() | self._parallel.buffers()
        return {WEIGHTS + name: shard for name, shard in shards.items()}

    def state(self) -> dict[str, Shard]:
        """This rank's part of all that a checkpoint holds."""
        return self.weights() | self._optimizer_state()

    def seed(self, step: int, *within: int) -> None:
        """Seeds the generators by step, rank and any place `within` the step, so that checkpoints need no state."""
        world = self._world
        seed_all(
            self._config.seed,
            step,
            world.replicas.rank,
            world.pipeline.rank,
            world.tensor.rank,
            *within,
            device=world.device,
        )

    def step(
        self,
        batch: RankBatch,
        step: int,
        lr: float,
        loss_scale: float,
        stops: bool = False,
        role_rates: Mapping[str, float] = {},
    ) -> StepResult:
        """Forward and backward over the micro-batches, and the update. Waits for the device once, at the end.

        `stops` is this rank's wish to end the run, which every rank learns from the result. `role_rates` take
        the place of `lr` for those roles.
        """
        self.seed(step)
        names, kinds = self._spec.losses, ["samples", *self._spec.work]
        own = [*(batch.counts[name] for name in names), *(batch.work[kind] for kind in kinds)]
        counts, work = self._world.data.sum(self._to_device(own)).split([len(names), len(kinds)])
        # Dividing by the global counts makes the gradient independent of how the batch is dealt out.
        divisors = counts.clamp(min=1)
        factors = dict(zip(names, (loss_scale / self._world.context.size / divisors).float(), strict=True))
        if batch.joint:
            sums = GradientCache(self.model, self._world, batch).train(factors, partial(self.seed, step))
        else:
            sums = self.model.run(batch.micro_batches, factors, batch.fillers)
        scaled_norm = self._parallel.finish_backward()
        self._update(lr, role_rates, scaled_norm, loss_scale)
        self._parallel.align_buffers()

        zero = self._to_device(0)
        shares = [sums.get(name, zero) for name in names]
        shares += [sums.get(name, zero.expand(zeros.shape)) for name, zeros in self._statistics.items()]
        stop, *totals = self._sum_over_world([self._to_device(stops), *shares])
        losses = torch.stack(totals[: len(names)]) / divisors
        losses, work, scaled_norm, stop, *others = _on_host(
            [losses, work, scaled_norm, stop, *totals[len(names) :]]
        )
        if math.isfinite(scaled_norm):
            self._spec.after_step(
                self.model.module, dict(zip(self._statistics, totals[len(names) :], strict=True))
            )
        statistics = zip(self._statistics.items(), others, strict=True)
        return StepResult(
            losses=dict(zip(names, losses.tolist(), strict=True)),
            someone_stops=bool(stop),
            statistics={name: total.to(zeros.dtype).tolist() for (name, zeros), total in statistics},
            work=dict(zip(kinds, work.tolist(), strict=True)),
            grad_norm=scaled_norm.item() / loss_scale,
        )

    def losses(self, batches: Iterable[RankBatch]) -> dict[str, float]:
        """Each term's sum over its count, across all the batches and ranks, without dropout."""
        sums = {name: self._to_device(0) for name in self._spec.losses}
        counts: Counter[str] = Counter()
        for batch in batches:
            if batch.joint:
                found = GradientCache(self.model, self._world, batch).evaluate()
            else:
                found = self.model.run(batch.micro_batches, fillers=batch.fillers)
            sums = {name: total + found.get(name, 0) for name, total in sums.items()}
            counts.update(batch.counts)
        self._parallel.drop_working_copies()
        totals = torch.stack(self._sum_over_world([*sums.values()]))
        divisors = self._world.data.sum(self._to_device([counts[name] for name in sums])).clamp(min=1)
        return dict(zip(sums, (totals / divisors).tolist(), strict=True))

    def _optimizer_state(self) -> dict[str, Shard]:
        return {f"optimizer.{key}": shard for key, shard in self._optimizer.state().items()}

    @torch.no_grad()
    def _update(
        self, lr: float, role_rates: Mapping[str, float], scaled_norm: Tensor, loss_scale: float
    ) -> None:
        """Unless the gradients' norm is not finite. Frees them."""
        divisor = torch.full_like(scaled_norm, loss_scale)
        if clip := self._config.optimizer.clip:
            divisor *= ((scaled_norm / loss_scale + 1e-6) / clip).clamp(min=1)
        gradients = self._parallel.gradients()
        for parameter in self._trained:
            parameter.gradient = gradients[parameter.name]
        self._optimizer.set_rates(lr, role_rates)
        self._optimizer.step(lr, divisor, (~scaled_norm.isfinite()).float())
        for parameter in self._trained:
            del parameter.gradient
        self._parallel.zero_gradients()

    def _sum_over_world(self, shares: list[Tensor]) -> list[Tensor]:
        """In one collective. Tensor peers have the same shares, and context peers' shares count as their mean."""
        flat = self._world.everyone.sum(torch.cat([share.flatten() for share in shares]))
        parts = (flat / (self._world.tensor.size * self._world.context.size)).split(
            [share.numel() for share in shares]
        )
        return [part.view(share.shape) for share, part in zip(shares, parts, strict=True)]

    def _to_device(self, numbers: list[int] | int) -> Tensor:
        return torch.tensor(numbers, dtype=torch.float64).to(self._world.device, non_blocking=True)


def _on_host(tensors: list[Tensor]) -> list[Tensor]:
    """In fp64, with one wait for the device."""
    parts = (
        torch.cat([tensor.double().flatten() for tensor in tensors])
        .cpu()
        .split([*map(Tensor.numel, tensors)])
    )
    return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]
