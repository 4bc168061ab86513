"""Checks the fast paths on the user's own card, before the first step.

One micro-batch runs without dropout, first through the plain operators and then as training will run it: rounded,
compiled, with the fast kernels, and replayed from a CUDA graph. Its losses and gradients must agree.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from megalith.parallel import World
from megalith.train.devices import is_gpu, upload
from megalith.train.engine.loader import RankBatch, load_batches
from megalith.train.errors import first_line, is_user_error
from megalith.train.interfaces.randomness import keeping_random_state
from megalith.train.model.staged import StagedModel
from megalith.train.preflight.job import Job

# The relative L2 error that rounding may cause in the whole gradient. A wrong kernel is usually off by far more.
# In bf16, a pretrained model of 30 layers is off by about 0.05.
_TOLERANCES = {"fp32": 0.01, "tf32": 0.05, "fp16": 0.05, "bf16": 0.2}
# Rounding also sends a few tokens to other experts.
_EXPERTS_TOLERANCE = 0.3
# One parameter's gradient may be off by so many tolerances, plus so many of the whole gradient's norm. The second
# term is for gradients that are zero but for rounding, such as that of a bias before a softmax.
_OWN_FACTOR, _WHOLE_FACTOR = 3, 0.01
# A prime, so that folding never lines up with the columns of a matrix.
_SKETCH_SIZE = 1021
_HIGHEST_LOSS_SCALE = 1024.0


class _Outcome(NamedTuple):
    """Holds what one rank has computed for its micro-batch."""

    losses: dict[str, float]
    sketches: dict[str, Tensor]
    """A short vector for each gradient, on the host."""


def check_on_device(job: Job, world: World, model: StagedModel) -> str | None:
    """Turns the model's fast paths off if they fail, and then returns a line that says so. Every rank must call it.

    It leaves the weights, buffers, gradients and generators as they were. A model that is not one of Megalith's own
    is not checked: it has no plain twin, and extra passes might change its state.
    """
    has_fast_paths = job.spec.config and (is_gpu(world.device) or model.graphs)
    if not has_fast_paths or job.progress.step >= job.timeline.last_step:
        return None
    failed_recordings: list[str] = []
    is_alone = model.replays_graphs
    with _changing_nothing(model, world), model.without_dropout():
        with model.as_reference():
            expected, problem = _attempt(job, world, model, failed_recordings, is_alone)
        if expected is None:
            return f"Warning: the fast paths are not checked, since the plain path failed ({problem})."
        actual, problem = _attempt(job, world, model, failed_recordings, is_alone)
    if actual is not None:
        problem = _first(world, _disagreement(actual, expected, _tolerance(job, model), world))
    if problem:
        model.turn_off_graphs()
        model.is_plain = True
        return f"Warning: the fast paths failed their check on this card ({problem}), so the run takes the plain ones."
    if reason := _first(world, next(iter(failed_recordings), None)):
        model.turn_off_graphs()
        return f"Warning: a CUDA graph could not be recorded ({reason}), so the run goes without graphs."
    return None


def _attempt(
    job: Job, world: World, model: StagedModel, failed_recordings: list[str], is_alone: bool
) -> tuple[_Outcome | None, str | None]:
    """Runs the run's next samples, one micro-batch on each rank. Returns the outcome, or any rank's error.

    With `is_alone`, the layout allows passes without any collective, so one rank may fail while the others do not.
    """
    size, graphs = job.config.batch.micro_size, model.graphs
    indices, _ = job.order.take(job.progress.data_position, size * world.data.size)
    loader = load_batches(job, world, job.samples, [indices], size, rounds=bool(graphs), is_training=True)
    with closing(loader):
        batch = next(loader)
    sums: Mapping[str, Tensor] = {}
    error = None
    if is_alone:
        model.parallel.prepare_step()
    try:
        if graphs:  # The first call of a size only records it.
            with graphs.reporting_to(failed_recordings.append):
                _run(job, world, model, batch, is_alone)
            model.parallel.zero_gradients()
        sums = _run(job, world, model, batch, is_alone)
    except Exception as caught:
        # Unless all ranks meet the same error, the others would wait in a collective that this one never joins.
        is_everywhere = job.config.parallel.pipeline == 1 and not isinstance(caught, torch.OutOfMemoryError)
        if is_user_error(caught) or not (world.size == 1 or is_alone or is_everywhere):
            raise
        error = first_line(caught)
    outcome = None
    if not (error := _first(world, error)):
        model.parallel.finish_backward()
        names = [name for name in job.spec.losses if name in sums]
        outcome = _Outcome(
            {name: float(sums[name]) / max(batch.counts[name], 1) for name in names},
            {name: _sketch(gradient).cpu() for name, gradient in model.parallel.gradients().items()},
        )
    model.parallel.drop_working_copies()
    model.parallel.zero_gradients()
    return outcome, error


def _run(
    job: Job, world: World, model: StagedModel, batch: RankBatch, is_alone: bool
) -> Mapping[str, Tensor]:
    """Runs forward and backward, and returns this rank's summed losses. With `is_alone`, it starts no reduction."""
    names, state = job.spec.losses, job.progress.loss_scale
    scale = min(state.scale, _HIGHEST_LOSS_SCALE) if state else 1.0
    factors = upload([scale / max(batch.counts[name], 1) for name in names], world.device).float()
    by_name = dict(zip(names, factors, strict=True))
    return model.run(
        batch.micro_batches, by_name, batch.fillers, replayed=len(batch.micro_batches) * is_alone
    )


def _sketch(gradient: Tensor) -> Tensor:
    """Folds a gradient into a short vector, which roughly keeps distances. A copy of it might not fit in memory."""
    flat = gradient.reshape(-1)
    rows, rest = flat.tensor_split([len(flat) - len(flat) % _SKETCH_SIZE])
    return torch.cat([rows.view(-1, _SKETCH_SIZE).sum(0), rest]).double()


def _tolerance(job: Job, model: StagedModel) -> float:
    """Returns the error that the check allows, which depends on the dtype and on the model."""
    precision = job.config.precision
    usual = _TOLERANCES["tf32" if precision.tf32 else precision.dtype]
    return max(
        usual, _EXPERTS_TOLERANCE * (usual > _TOLERANCES["fp32"] and model.has_experts), model.tolerance
    )


def _disagreement(actual: _Outcome, expected: _Outcome, tolerance: float, world: World) -> str | None:
    """Returns how this rank's outcomes differ, if by more than rounding explains. Every rank must call it."""
    norms = {name: float(sketch.norm()) for name, sketch in expected.sketches.items()}
    errors = {name: float((actual.sketches[name] - expected.sketches[name]).norm()) for name in norms}
    by_rank = world.everyone.gather([math.hypot(*one.values()) for one in (norms, errors)])
    norm, error = (math.hypot(*column) for column in zip(*by_rank, strict=True))
    if not math.isfinite(norm):
        return None  # The plain path overflows too, which training deals with.
    # Written with "not", so that NaN fails.
    for name, loss in expected.losses.items():
        if not abs(actual.losses[name] - loss) <= tolerance * max(abs(loss), 1):
            return f"{name} is {actual.losses[name]:.4g} instead of {loss:.4g}"
    for name, own in norms.items():
        if not errors[name] <= tolerance * (_OWN_FACTOR * own + _WHOLE_FACTOR * norm):
            return f"the gradient of {name} differs"
    return None if error <= tolerance * norm else f"the gradient differs by {error / (norm or 1):.0%}"


def _first(world: World, problem: str | None) -> str | None:
    """Returns the problem of the first rank that has one. Every rank must call it."""
    return next(filter(None, world.everyone.gather(problem)), None)


@contextmanager
def _changing_nothing(model: StagedModel, world: World) -> Iterator[None]:
    """Restores the generators, and the buffers, in which a task's own layers may keep running statistics."""
    buffers = [(shard.tensor, shard.tensor.clone()) for shard in model.parallel.buffers().values()]
    with keeping_random_state(world.device):
        yield
    for buffer, before in buffers:
        buffer.copy_(before)
