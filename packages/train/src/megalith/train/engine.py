"""The model on its devices: one optimizer step, and losses without one."""

import logging
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from megalith.models import Model, build_model, load_weights
from megalith.parallel import Replicas, World
from megalith.train.config.run import RunConfig
from megalith.train.job import Job
from megalith.train.loader import RankBatch
from megalith.train.optimizer import AdamW
from megalith.train.precision import DTYPES, autocast
from megalith.train.storage.pretrained import Pretrained
from megalith.train.storage.tensors import WEIGHTS, load_tensors

logger = logging.getLogger("megalith.train")

# A pretrained encoder may come without these, or with ones that this run does not use.
_OPTIONAL_WEIGHTS = {"bert": ("token_head.", "sentence_head.")}


@dataclass(frozen=True)
class StepResult:
    """Of the whole global batch; equal on every rank."""

    losses: dict[str, float]
    """Each term's sum over its count."""
    statistics: dict[str, Any]
    """The model's other outputs, summed, as nested lists."""
    tokens: dict[str, float]
    grad_norm: float
    """Before clipping."""

    @property
    def loss(self) -> float:
        return sum(self.losses.values())

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


class Engine:
    """Every rank must call each method."""

    def __init__(self, job: Job, world: World) -> None:
        self._config, self._world = job.config, world
        self._model = _initial_model(job, world)
        precision = job.config.precision
        weight_dtype = (
            DTYPES[precision.dtype] if precision.half_weights and precision.dtype != "fp32" else None
        )
        self._replicas = Replicas(self._model, self._model.blocks(), world, weight_dtype=weight_dtype)
        if job.config.hardware.compile:
            for block in self._model.blocks():
                block.compile(backend=job.config.hardware.compile_backend)
        self._optimizer = AdamW(self._replicas.parameters, job.config.optimizer, job.progress.updates)
        self.parameters_on_rank = sum(parameter.numel() for parameter in self.plain_model().parameters())
        if job.resumed:
            load_tensors(self.tensors(), job.resumed.path)

    def weights(self) -> dict[str, Tensor]:
        """Under their keys in a checkpoint."""
        return {WEIGHTS + name: parameter for name, parameter in self._replicas.parameters.items()}

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint holds."""
        return self.weights() | self._optimizer.state

    def plain_model(self) -> nn.Module:
        """For decoding and export; it makes no collective call."""
        return self._replicas.plain()

    def step(self, batch: RankBatch, step: int, lr: float, loss_scale: float) -> StepResult:
        """Forward and backward over the micro-batches, and the update. Waits for the device only at the end."""
        self._seed_dropout(step)
        names = list(batch.counts)
        totals = self._world.sum(self._to_device([*batch.counts.values(), *batch.tokens.values()]))
        # Dividing by the global counts makes the gradient independent of how the batch is dealt out.
        counts = totals[: len(names)].clamp(min=1)
        factors = loss_scale / counts
        sums: dict[str, Any] = defaultdict(int)
        for number, inputs in enumerate(batch.micro_batches, 1):
            self._replicas.reduce_in_next_backward(number == len(batch.micro_batches))
            outputs = self._forward(inputs)
            (torch.stack([outputs[name] for name in names]) * factors).sum().backward()
            for name, value in outputs.items():
                sums[name] += value.detach()
        scaled_norm = self._replicas.gradient_norm()
        self._optimizer.step(lr, scaled_norm, loss_scale)

        losses = self._world.sum(torch.stack([sums.pop(name) for name in names])) / counts
        return StepResult(
            losses=dict(zip(names, losses.tolist(), strict=True)),
            statistics={name: self._world.sum(value).tolist() for name, value in sums.items()},
            tokens=dict(zip(batch.tokens, totals[len(names) :].tolist(), strict=True)),
            grad_norm=scaled_norm.item() / loss_scale,
        )

    def losses(self, batches: Iterable[RankBatch]) -> dict[str, float]:
        """Each term's sum over its count, across all the batches and ranks, without dropout."""
        sums: dict[str, Any] = defaultdict(int)
        counts: dict[str, int] = defaultdict(int)
        with self._evaluating():
            for batch in batches:
                for inputs in batch.micro_batches:
                    outputs = self._forward(inputs)
                    for name in batch.counts:
                        sums[name] += outputs[name].double()
                for name, count in batch.counts.items():
                    counts[name] += count
        totals = self._world.sum(
            torch.stack([torch.stack(list(sums.values())), self._to_device(list(counts.values()))])
        )
        return dict(zip(counts, (totals[0] / totals[1].clamp(min=1)).tolist(), strict=True))

    def _forward(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        device, precision = self._world.device, self._config.precision
        context: AbstractContextManager[object] = (
            nullcontext() if precision.half_weights else autocast(precision.dtype, device)
        )
        with context:
            return self._model(
                **{name: value.to(device, non_blocking=True) for name, value in inputs.items()}
            )

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self._model.eval()
        with torch.no_grad():
            yield
        self._model.train()
        self._replicas.drop_working_copies()

    def _to_device(self, numbers: list[int]) -> Tensor:
        return torch.tensor(numbers, dtype=torch.float64).to(self._world.device, non_blocking=True)

    def _seed_dropout(self, step: int) -> None:
        """A pure function of seed, step and rank, so that a checkpoint needs no random state."""
        seed = int(
            np.random.SeedSequence([self._config.seed, step, self._world.rank]).generate_state(1, np.uint64)[
                0
            ]
        )
        device = self._world.device
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        generator.manual_seed(seed)


def _initial_model(job: Job, world: World) -> Model:
    config: RunConfig = job.config
    model = build_model(config.model, seed=config.seed, device=world.device)
    if config.init_from and not job.resumed:
        optional = _OPTIONAL_WEIGHTS.get(config.model.family, ())
        fresh = load_weights(model, Pretrained(config.init_from).weights(), fresh=optional)
        if fresh and world.rank == 0:
            logger.warning(
                f"{config.init_from} lacks these weights, which start at random: {', '.join(fresh)}."
            )
    return model.train()
