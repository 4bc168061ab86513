"""Holds a rank's model and optimizer, and runs training steps and validation losses on them."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalith.parallel import Shard, World, load_shards
from megalith.train.checkpoint.tensors import WEIGHTS
from megalith.train.devices import Download, upload
from megalith.train.engine.gradient_cache import GradientCache
from megalith.train.engine.loader import RankBatch
from megalith.train.interfaces.optimizer import TrainedParameter
from megalith.train.interfaces.randomness import seed_all
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.specs.starting import starting_weights
from megalith.train.model.staged import StagedModel, Watch
from megalith.train.preflight.job import Job

# A micro-batch of so many FLOPs keeps a GPU busy for longer than Python needs to launch its kernels.
_LONG_PASS_FLOPS = 3e13


@dataclass(frozen=True)
class StepResult:
    """Holds a step's results for the whole global batch. They are equal on every rank."""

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


class QueuedStep(NamedTuple):
    """Holds a step whose forward and backward passes the device may still be running."""

    scaled_norm: Tensor
    loss_scale: float
    statistics: dict[str, Tensor]
    """The global batch's, on the device."""
    download: Download


class LossTotals(NamedTuple):
    """The sum and the number of terms of each of a model's losses."""

    names: tuple[str, ...]
    sums: np.ndarray
    counts: np.ndarray

    def plus(self, other: "LossTotals") -> "LossTotals":
        """Returns the totals over the samples of both."""
        return LossTotals(self.names, self.sums + other.sums, self.counts + other.counts)

    def means(self) -> dict[str, float]:
        """Returns each loss's sum over its count."""
        return dict(zip(self.names, (self.sums / self.counts.clip(min=1)).tolist(), strict=True))


class Engine:
    """Builds or resumes this rank's part of the model and the optimizer. Every rank must call each method."""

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
        """Fills this rank's weights from `init_from`, and initialises those that it lacks from the seed."""
        config, model = job.config, job.spec.config
        known = (
            starting_weights(config, model, job.task, self._world.side_channel)
            if model and config.init_from
            else {}
        )
        self._parallel.load(blueprint.initial_weights(known))

    def weights(self) -> dict[str, Shard]:
        """Returns this rank's part of the weights and buffers, under their keys in a checkpoint."""
        shards = self._parallel.shards() | self._parallel.buffers()
        return {WEIGHTS + name: shard for name, shard in shards.items()}

    def state(self) -> dict[str, Shard]:
        """Returns this rank's part of every tensor that a checkpoint holds."""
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
        """Runs `backward` and `update`, and returns the result. It waits for the device once, at the end."""
        queued = self.backward(batch, step, loss_scale, stops)
        self.update(queued, lr, role_rates)
        return self.result(queued)

    def backward(self, batch: RankBatch, step: int, loss_scale: float, stops: bool = False) -> QueuedStep:
        """Computes the global batch's gradients, without waiting for the device. It changes no weight.

        `stops` is this rank's wish to end the run, which every rank learns from the result.
        """
        self.seed(step)
        world, names, kinds = self._world, self._spec.losses, ["samples", *self._spec.work]
        own = [*(batch.counts[name] for name in names), *(batch.work[kind] for kind in kinds)]
        numbers = upload([0, stops, *own], world.device)
        zero, stop = numbers[:2]
        counts, work = world.data.sum(numbers[2:]).split([len(names), len(kinds)])
        # Dividing by the global counts makes the gradient independent of how the batch is split among the ranks.
        divisors = counts.clamp(min=1)
        factors = dict(zip(names, (loss_scale / world.context.size / divisors).float(), strict=True))
        if batch.joint:
            sums = GradientCache(self.model, world, batch).train(factors, partial(self.seed, step))
        else:
            sums = self.model.run(batch.micro_batches, factors, batch.fillers, replayed=self._replayed(batch))
        scaled_norm = self._parallel.finish_backward()

        shares = [sums.get(name, zero) for name in names]
        shares += [sums.get(name, zero.expand(zeros.shape)) for name, zeros in self._statistics.items()]
        stop, *totals = self._sum_over_world([stop, *shares])
        losses, statistics = torch.stack(totals[: len(names)]) / divisors, totals[len(names) :]
        download = Download([losses, work, scaled_norm, stop, *statistics])
        return QueuedStep(
            scaled_norm, loss_scale, dict(zip(self._statistics, statistics, strict=True)), download
        )

    @torch.no_grad()
    def update(self, queued: QueuedStep, lr: float, role_rates: Mapping[str, float] = {}) -> None:
        """Clips the gradients and applies them, unless their norm is not finite. Then it discards them.

        `role_rates` take the place of `lr` for those roles.
        """
        scaled_norm, loss_scale = queued.scaled_norm, queued.loss_scale
        divisor = torch.full_like(scaled_norm, loss_scale)
        if clip := self._config.optimizer.clip:
            divisor *= ((scaled_norm / loss_scale + 1e-6) / clip).clamp(min=1)
        skip = (~scaled_norm.isfinite()).float()
        self._optimizer.set_rates(lr, role_rates)
        if self.model.graphs and self._optimizer.capturable:
            self.model.graphs.run("update", partial(self._update, lr), divisor=divisor, skip=skip)
        else:
            self._update(lr, divisor, skip)
        self._parallel.zero_gradients()
        self._parallel.align_buffers()

    def result(self, queued: QueuedStep) -> StepResult:
        """Waits for a step's passes, and returns its result. It also calls the spec's `after_step`."""
        losses, work, scaled_norm, stop, *others = queued.download.wait()
        if math.isfinite(scaled_norm):
            self._spec.after_step(self.model.module, queued.statistics)
        statistics = zip(self._statistics.items(), others, strict=True)
        return StepResult(
            losses=dict(zip(self._spec.losses, losses.tolist(), strict=True)),
            someone_stops=bool(stop),
            statistics={name: total.to(zeros.dtype).tolist() for (name, zeros), total in statistics},
            work=dict(zip(["samples", *self._spec.work], work.tolist(), strict=True)),
            grad_norm=scaled_norm.item() / queued.loss_scale,
        )

    def losses(self, batches: Iterable[RankBatch], watch: Watch | None = None) -> LossTotals:
        """Returns each loss's sum and count, across all the batches and ranks, without dropout."""
        sums = dict.fromkeys(self._spec.losses, upload([0], self._world.device)[0])
        counts: Counter[str] = Counter()
        for batch in batches:
            if batch.joint:
                found = GradientCache(self.model, self._world, batch).evaluate(watch)
            else:
                found = self.model.run(
                    batch.micro_batches, None, batch.fillers, replayed=batch.replayable, watch=watch
                )
            sums = {name: total + found.get(name, 0) for name, total in sums.items()}
            counts.update(batch.counts)
        self._parallel.drop_working_copies()
        totals = torch.stack(self._sum_over_world([*sums.values()]))
        terms = self._world.data.sum(upload([counts[name] for name in sums], self._world.device))
        return LossTotals(tuple(sums), *torch.stack([totals, terms]).cpu().numpy())

    def _optimizer_state(self) -> dict[str, Shard]:
        return {f"optimizer.{key}": shard for key, shard in self._optimizer.state().items()}

    def _replayed(self, batch: RankBatch) -> int:
        """Returns how many micro-batches go through graphs. A long last one does not, so that reductions overlap it."""
        if not batch.replayable or self._world.replicas.size == 1:
            return batch.replayable
        return batch.replayable - ((self._spec.flops(batch.work) or 0) >= _LONG_PASS_FLOPS * batch.replayable)

    def _update(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        """Lends each trained parameter its gradient, and takes the optimizer's step."""
        gradients = self._parallel.gradients()
        for parameter in self._trained:
            parameter.gradient = gradients[parameter.name]
        self._optimizer.step(lr, divisor, skip)
        for parameter in self._trained:
            del parameter.gradient

    def _sum_over_world(self, shares: list[Tensor]) -> list[Tensor]:
        """Sums each tensor over all ranks in one collective. Tensor and context peers count as their mean."""
        flat = self._world.everyone.sum(torch.cat([share.flatten() for share in shares]))
        parts = (flat / (self._world.tensor.size * self._world.context.size)).split(
            [share.numel() for share in shares]
        )
        return [part.view(share.shape) for share, part in zip(shares, parts, strict=True)]
