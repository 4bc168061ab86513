"""Takes a run's steps, and hands their results to the trainer in order.

Where nothing needs a step's results at once, they are read only after the next step's forward and backward passes have
been queued, so the GPU never runs dry. That step's update is held back until then. So its learning rate can depend on
whether the step before was skipped, and the weights that the trainer sees always belong to the step that it is given.
"""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import NamedTuple

from megalith.parallel import World
from megalith.train.callbacks.calling import Callbacks
from megalith.train.config.optimization import ScheduleConfig
from megalith.train.engine.engine import Engine, QueuedStep, StepResult
from megalith.train.engine.loader import load_training
from megalith.train.engine.loss_scale import run_scaled
from megalith.train.optim.schedule import learning_rate, role_schedules
from megalith.train.preflight.job import Job


class Step(NamedTuple):
    """Holds what is known of a step before its results are."""

    samples: int
    next_position: int
    """The data position after it."""
    lr: float
    validates: bool
    """Whether a validation is due after it."""
    waited: float
    """The seconds that it waited for its batch."""


class TakenStep(NamedTuple):
    """Holds a step with its results."""

    step: Step
    result: StepResult
    loss_scale: float
    seconds: float
    """The time since the results of the step before, without what was `untimed`."""


class Stepper:
    """Runs the steps that a job has left. Every rank must call each method."""

    def __init__(self, job: Job, world: World, engine: Engine, callbacks: Callbacks) -> None:
        self._job, self._world, self._engine, self._callbacks = job, world, engine, callbacks
        self._role_schedules = role_schedules(job.config.schedule, job.config.optimizer)
        self._began = 0.0
        # fp16 runs a step again if it overflows, and so must know at once.
        is_needed_at_once = job.progress.loss_scale or job.spec.has_after_step or not callbacks.are_passive
        self._reads_late = engine.model.replays_graphs and not is_needed_at_once

    def steps(self, stops: Callable[[], bool]) -> Generator[TakenStep]:
        """Yields each step. The caller must add it to the job's progress, and may stop after any.

        `stops` says whether this rank wishes to end the run, which all ranks learn from a step's result.
        """
        job, engine, progress = self._job, self._engine, self._job.progress
        batches = (indices for indices, _ in job.batches_ahead())
        loader = load_training(job, self._world, batches, engine.model.replays_graphs)
        unread: tuple[Step, QueuedStep] | None = None
        self._began = time.perf_counter()
        with closing(loader):
            for number, (indices, next_position) in enumerate(job.batches_ahead(), progress.step):
                with self.untimed():
                    self._callbacks.call("before_step")
                began = time.perf_counter()
                try:
                    batch = next(loader)
                except Exception:
                    if (
                        unread and self._world.size == 1
                    ):  # The log should end with the last step that was taken.
                        yield self._read(*unread)
                    raise
                plan = partial(self._plan, len(indices), next_position, time.perf_counter() - began)
                if not self._reads_late:
                    step = plan()
                    take = partial(
                        engine.step, batch, number, step.lr, stops=stops(), role_rates=self._rates()
                    )
                    result, scale = run_scaled(take, progress.loss_scale, job.config.precision)
                    yield TakenStep(step, result, scale, self._lap())
                    continue

                queued = engine.backward(batch, number, 1.0, stops())
                if unread:
                    yield self._read(*unread)
                unread = (step := plan()), queued
                engine.update(queued, step.lr, self._rates())
                if step.validates or self._saves_or_ends(number + 1):
                    yield self._read(*unread)
                    unread = None

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Leaves what happens inside out of the steps' times."""
        began = time.perf_counter()
        yield
        self._began += time.perf_counter() - began

    def _plan(self, samples: int, next_position: int, waited: float) -> Step:
        """Returns the next step. The progress must include all earlier ones."""
        config, progress = self._job.config, self._job.progress
        validates = self._job.timeline.validates(
            config.validation, progress.step + 1, progress.data_position, next_position
        )
        return Step(
            samples, next_position, self._rate(config.schedule, config.optimizer.lr), validates, waited
        )

    def _saves_or_ends(self, step: int) -> bool:
        """Returns whether a checkpoint, a pause or the run's end is scheduled at this step."""
        config = self._job.config
        intervals = config.checkpoint.every, config.duration.pause_every
        return step == self._job.timeline.last_step or any(divides(every, step) for every in intervals)

    def _read(self, step: Step, queued: QueuedStep) -> TakenStep:
        return TakenStep(step, self._engine.result(queued), 1.0, self._lap())

    def _lap(self) -> float:
        before, self._began = self._began, time.perf_counter()
        return self._began - before

    def _rates(self) -> dict[str, float]:
        """Returns the next step's learning rate for each role that has a schedule of its own."""
        return {role: self._rate(*own) for role, own in self._role_schedules.items()}

    def _rate(self, schedule: ScheduleConfig, peak: float) -> float:
        """Returns the schedule's learning rate at the run's present progress."""
        progress = self._job.progress
        elapsed = progress.updates if schedule.unit == "steps" else progress.updated_samples
        length = self._job.timeline.schedule_length
        return learning_rate(schedule, peak, length, elapsed, progress.schedule_origin)


def divides(interval: int | None, step: int) -> bool:
    """Returns whether something that happens every `interval` steps, or never if that is None, is due."""
    return interval is not None and step % interval == 0
