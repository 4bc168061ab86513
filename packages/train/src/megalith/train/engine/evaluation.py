"""Runs validation and the test: each evaluation's losses, and whatever else it asks of the model."""

import copy
import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
import torch

from megalith.models import FinalStates, Readout, cached_tokens, generate
from megalith.parallel import Axis, World
from megalith.train.engine.engine import Engine, LossTotals
from megalith.train.engine.loader import RankBatch, load_batches
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.model.moving import HOST, move_to
from megalith.train.model.staged import Watch
from megalith.train.preflight.job import Job
from megalith.train.preflight.metrics import subset_key
from megalith.train.preflight.suites import Suite
from megalith.train.torch_internals import map_tensors

FP16_OVERFLOW = (
    "the model's activations overflow in fp16, as Google's T5 checkpoints often do, and no loss scale can help; "
    "change `precision.dtype` to bf16, or to 32 bits."
)
_NO_STEP = 2**32 - 1  # Seeds every evaluation alike, for a model that draws even then.
# The memory that decoding may take beside a training run's, and the rows beyond which it gains little.
_SPARE_BYTES, _MOST_ROWS = 2**30, 64

T = TypeVar("T")


class Evaluator:
    """Implements `Runner` for a training run. Every rank must call each method, and gets the same values."""

    def __init__(self, job: Job, engine: Engine, world: World) -> None:
        self._job, self._engine, self._world = job, engine, world
        self._watched: list[Any] = []

    def try_out(self, batches: int) -> None:
        """Runs the start of each validation set, so that what would fail later fails now."""
        for evaluation in self._job.evaluations["validation"] if batches else ():
            losses = self._losses(evaluation, batches).means()
            if self._job.config.precision.dtype == "fp16" and not math.isfinite(sum(losses.values())):
                raise TrainError(FP16_OVERFLOW)

    def evaluate(self, part: Part) -> dict[str, float]:
        """Returns the part's losses and metrics, under the names that are logged."""
        results = [self._results(evaluation) for evaluation in self._job.evaluations[part]]
        results += map(self._suite_results, self._job.suites if part == "validation" else ())
        return {name: metric.value(results) for name, metric in self._job.metrics[part].items()}

    def outputs(self, evaluation: Evaluation, function: Callable[[Any, Mapping[str, Any]], T]) -> list[T]:
        """Returns `function(model, inputs)` for each micro-batch, in sample order. Every rank must call this."""
        staged, found = self._engine.model, []
        with closing(self._batches(evaluation)) as batches, staged.whole() as model:
            for batch in batches:
                for number, inputs in enumerate(batch.micro_batches):
                    result = move_to(HOST, function(model, staged.to_device(inputs)))
                    found.append([result] * (number < len(batch.micro_batches) - batch.fillers))
        return self._in_sample_order(found)

    def read(self, evaluation: Evaluation, readout: Readout) -> list[dict[str, torch.Tensor]]:
        """Returns the readout of each micro-batch's final states, in sample order. Every rank must call this."""
        staged, found = self._engine.model, []
        self._engine.seed(_NO_STEP)
        with closing(self._batches(evaluation, rounds=bool(evaluation.output_rows))) as batches:
            for batch in batches:
                results = staged.outputs(batch.micro_batches, readout, replays=bool(batch.replayable))
                for result, (is_real, rows) in zip(results, _real_rows(batch, evaluation), strict=True):
                    found.append([_on_host(result, rows)] * is_real)
        staged.parallel.drop_working_copies()
        return self._in_sample_order(found)

    def _in_sample_order(self, found: list[list[T]]) -> list[T]:
        """Returns all replicas' results. Each gives a list for each of its micro-batches, empty for a filler."""
        turns = zip(*self._world.data.gather(found), strict=True)
        return [result for share in itertools.chain(*turns) for result in share]

    def watched(self) -> list[Any]:
        return self._watched

    def generate(
        self,
        prompts: Sequence[Sequence[int]],
        *,
        eos_id: int | Sequence[int] | None,
        max_new_tokens: int,
        batch_size: int,
    ) -> list[list[int]]:
        """Returns each prompt's greedy continuation. Replicas share the prompts, unless their blocks communicate.

        At least `batch_size` prompts run at a time, and more if their cache is small.
        """
        if self._job.spec.config is None:
            raise TrainError(
                f"{self._job.spec.name} is none of Megalith's own, so decode with `outputs` instead."
            )
        by_length = sorted(range(len(prompts)), key=lambda row: -len(prompts[row]))
        length = max(map(len, prompts), default=0) + max_new_tokens
        with self._whole_model() as (model, replicas):
            rows = by_length[replicas.rank :: replicas.size]
            outputs = generate(
                model,
                [prompts[row] for row in rows],
                eos_id=eos_id,
                max_new_tokens=max_new_tokens,
                batch_size=max(batch_size, min(_MOST_ROWS, cached_tokens(model, _SPARE_BYTES) // length)),
                # Collectives are not recorded.
                cuda_graphs=self._world.size == 1 and self._job.config.hardware.cuda_graphs is not False,
            )
        decoded = dict(zip(rows, outputs, strict=True))
        everyone = {row: ids for share in replicas.gather(decoded) for row, ids in share.items()}
        return [everyone[row] for row in range(len(prompts))]

    def once(self, function: Callable[[], T]) -> T:
        own: Any = function() if self._world.rank == 0 else None
        return self._world.everyone.gather(own)[0]

    @contextmanager
    def _whole_model(self) -> Iterator[tuple[Any, Axis]]:
        """Yields the model for calls of any kind, and the ranks among which its rows may be divided."""
        # Replicas that gather each block together, or exchange rows for experts, cannot go at their own pace.
        layout = self._job.config.parallel
        in_lockstep = layout.sharding == "full" or layout.expert > 1
        with (
            self._engine.model.whole() as model,
            _sharing_logits(model, self._world.replicas) if in_lockstep else nullcontext(),
        ):
            yield model, Axis() if in_lockstep else self._world.data

    def _suite_results(self, suite: Suite) -> dict[str, float]:
        """Returns the scores that `megalith test` would give the model as it is now."""
        world = self._world

        def head_losses(states: FinalStates, _: object) -> dict[str, torch.Tensor]:
            """Returns the model's own summed losses, which every context-parallel rank gets whole."""
            # Context ranks each sum over some of the tokens, and their mean is the whole sum.
            shares = states.model_losses()
            return {
                name: world.context.sum(share.clone()) / world.context.size for name, share in shares.items()
            }

        assert self._job.spec.config
        suite.job.update_model(self._job.task.stored_model(self._job.spec.config, None))
        self._engine.seed(_NO_STEP)
        with self._whole_model() as (model, replicas):
            kind = world.device.type
            dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else torch.float32
            objective, model.readout = model.readout, head_losses
            try:
                scores = suite.job.run(
                    BatchRunner(model, world.device, suite.batch_size, dtype, ranks=replicas)
                ).scores
            finally:
                model.readout = objective
        # Every rank must rank checkpoints by the same values, whatever its own rounding.
        return self.once(lambda: {name: float(scores.get(name, math.nan)) for name in suite.job.metrics})

    @torch.no_grad()
    def _results(self, evaluation: Evaluation) -> dict[str, float]:
        """Returns one evaluation's total loss, its separate losses and its metrics."""
        spec, found, subsets = self._job.spec, {}, dict[str, float]()
        if evaluation.watches:
            found = self._watch(evaluation, evaluation.watches)
        elif evaluation.subsets:
            found, subsets = self._by_subset(evaluation)
        elif not evaluation.scores_losses:
            found = self._losses(evaluation).means()
        scores = dict(evaluation.score(self))
        self._watched = []
        if evaluation.scores_losses:
            found = {name: scores.pop(name) for name in spec.losses if name in scores}
        losses = {name: value for name, value in found.items() if name not in spec.regularisers}
        if scores.keys() != evaluation.metrics.keys():
            raise TrainError(
                f"an evaluation scores {[*scores]}, but its `metrics` are {[*evaluation.metrics]}."
            )
        return {
            "loss": sum(losses.values()),
            **losses,
            **subsets,
            **{name: float(value) for name, value in scores.items()},
        }

    def _watch(self, evaluation: Evaluation, name: str) -> dict[str, float]:
        """Returns the losses, and keeps the outputs of the module of that name for `watched`."""
        world, outputs = self._world, list[Any]()
        given: list[tuple[bool, int | None]] = []

        def noting(batches: Iterator[RankBatch]) -> Iterator[RankBatch]:
            """Passes the batches on, and records which of their rows are real."""
            for batch in batches:
                given.extend(_real_rows(batch, evaluation))
                yield batch

        def keep(output: Any) -> None:
            rows = given[len(outputs)][1] if len(outputs) < len(given) else None
            outputs.append(evaluation.keep(_on_host(output, rows)))

        self._engine.seed(_NO_STEP)
        with closing(self._batches(evaluation, rounds=bool(evaluation.output_rows))) as batches:
            losses = self._engine.losses(noting(batches), Watch(name, keep)).means()
        are_real = [is_real for is_real, _ in given]
        has_share = len(outputs) == len(are_real) and world.tensor.rank == 0
        own = {world.data.rank: list(zip(outputs, are_real, strict=True))} if has_share else {}
        shares = {rank: share for one in world.everyone.gather(own) for rank, share in one.items()}
        if len(shares) < world.data.size:
            raise TrainError(f"an evaluation watches {name}, which is no module that each pass runs once.")
        turns = zip(*(shares[rank] for rank in sorted(shares)), strict=True)
        self._watched = [output for output, is_real in itertools.chain(*turns) if is_real]
        return losses

    def _by_subset(self, evaluation: Evaluation) -> tuple[dict[str, float], dict[str, float]]:
        """Returns the evaluation's losses and each subset's total loss, from one pass over each subset."""
        counted, subsets, part = [], {}, copy.copy(evaluation)
        is_scored = np.zeros(len(evaluation.source), bool)
        is_scored[evaluation.indices] = True
        for name, indices in evaluation.subsets.items():
            part.indices = indices
            totals = self._losses(part)
            means = totals.means().items()
            subsets[subset_key(name)] = sum(
                mean for loss, mean in means if loss not in self._job.spec.regularisers
            )
            if is_scored[part.indices].all():
                counted.append(totals)
        return functools.reduce(LossTotals.plus, counted).means(), subsets

    def _losses(self, evaluation: Evaluation, most: int | None = None) -> LossTotals:
        """Returns the summed losses over an evaluation's batches, of which `most` limits the number."""
        self._engine.seed(_NO_STEP)
        with closing(self._batches(evaluation, most, rounds=True)) as batches:
            return self._engine.losses(batches)

    def _batches(
        self, evaluation: Evaluation, most: int | None = None, rounds: bool = False
    ) -> Generator[RankBatch]:
        """Yields at `most` so many batches. With `rounds`, they are rounded if the model replays graphs."""
        rounds = rounds and self._engine.model.replays_graphs
        indices, size = evaluation.indices, evaluation.global_size
        batches = np.split(indices, range(size, len(indices), size))[:most]
        return load_batches(
            self._job, self._world, evaluation.source, batches, evaluation.micro_size, rounds=rounds
        )


def _real_rows(batch: RankBatch, evaluation: Evaluation) -> Iterator[tuple[bool, int | None]]:
    """Yields for each micro-batch whether it is real, and how many rows of its outputs are if it is rounded."""
    for number in range(len(batch.micro_batches)):
        rows = (
            len(batch.exact[number][evaluation.output_rows])
            if batch.exact and evaluation.output_rows
            else None
        )
        yield number < len(batch.micro_batches) - batch.fillers, rows


def _on_host(output: T, rows: int | None) -> T:
    """Returns a copy of the output on the host, without the filler after the first so many rows."""
    return move_to(
        HOST, output if rows is None else map_tensors(lambda tensor: tensor[:rows].clone(), output)
    )


def _sharing_logits(model: Any, ranks: Axis) -> AbstractContextManager[object]:
    """Gives all the ranks the first one's logits, so that they choose the same tokens and stop together.

    A GPU adds experts' outputs in varying order. A rank that a rounding error made stop early would hang the others.
    """
    head = getattr(model, "token_head", torch.nn.Identity())  # `generate` explains why a model has none.

    def share(_: object, arguments: tuple[Any, ...], result: Any) -> Any:
        gives_logits = len(arguments) == 2  # With labels, it gives a loss.
        return ranks.broadcast(result.contiguous(), 0) if gives_logits else result

    return head.register_forward_hook(share)
