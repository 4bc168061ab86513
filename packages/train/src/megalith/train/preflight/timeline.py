"""Works out how large each batch is, and at which steps the run validates and ends."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from megalith.train.checkpoint.progress import Progress
from megalith.train.config.optimization import BatchConfig
from megalith.train.config.run import RunConfig, ValidationConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.data import Portion, TrainingData


@dataclass(frozen=True)
class BatchSizes:
    """Gives the global batch size at each point of a run. `ramp` and `stages` are as in `batch`."""

    final: int
    ramp: tuple[int, int, int] | None = None
    stages: Sequence[tuple[int, int]] = ()

    @property
    def varies(self) -> bool:
        """Returns whether the batch size changes during the run."""
        return bool(self.ramp or self.stages)

    @classmethod
    def of(cls, config: BatchConfig, data_ranks: int) -> "BatchSizes":
        """Returns the sizes that the settings give on so many data-parallel ranks. Raises for an impossible ramp."""
        final = config.global_size or config.micro_size * data_ranks * config.accumulation
        if config.ramp and (config.ramp[0] >= final or (final - config.ramp[0]) % config.ramp[1]):
            raise TrainError(
                f"`batch.ramp` must start below `batch.global_size` ({final}), and reach it in whole increments."
            )
        return cls(final, config.ramp, config.stages or ())

    def at(self, consumed: int) -> int:
        """Returns the size of the batch that follows so many consumed samples."""
        if self.stages:
            return next(size for start, size in reversed(self.stages) if start <= consumed)
        if self.ramp is None or consumed >= self.ramp[2]:
            return self.final
        start, increment, samples = self.ramp
        return start + increment * int(consumed / (samples / ((self.final - start) // increment)))

    def walk(
        self, step: int, consumed: int, last_step: int | None, most_samples: int | None
    ) -> tuple[int, int]:
        """Advances from a step and a sample count to the first of the two limits, and returns both counts there."""
        while True:
            size = self.at(consumed)
            limits = (last_step and last_step - step, most_samples and (most_samples - consumed) // size)
            left = max(0, min(limit for limit in limits if limit is not None))
            changes = [start for start, _ in self.stages if start > consumed]
            if not left or (size == self.final and not changes):
                return step + left, consumed + left * size
            steps = min(left, -(-(changes[0] - consumed) // size)) if changes else 1
            step, consumed = step + steps, consumed + steps * size


@dataclass(frozen=True)
class Epochs:
    """Counts epochs from the data position, which a change of the batch size does not disturb."""

    length: int
    used: int
    """The samples of an epoch that are left after `drop_last`."""

    def intervals_done(self, position: int, every: float) -> int:
        """Returns how many intervals of `every` epochs end at or before this data position.

        An interval of less than an epoch is counted afresh in each epoch.
        """
        interval = Fraction(every).limit_denominator(1 << 20) or Fraction(every)
        epoch, offset = divmod(position, self.length)
        done = Fraction(min(offset, self.used - 1), self.used)
        if interval >= 1:
            return (epoch + done) // interval
        per_epoch = 1 // interval
        return epoch * per_epoch + min(done // interval, per_epoch - 1)


@dataclass(frozen=True)
class Timeline:
    """Holds a run's length and its batch sizes."""

    sizes: BatchSizes
    last_step: int
    total_samples: int
    schedule_length: int
    """The run's length in the schedule's unit, as the settings give it."""
    epochs: Epochs | None
    """None if no setting counts epochs, since finding their length can take a pass over the data."""
    is_overshot: bool
    """Whether the run has already passed one of its limits."""

    def validates(self, config: ValidationConfig, step: int, before: int, after: int) -> bool:
        """Returns whether validation is due after the step that moved the data position from `before` to `after`."""
        if config.every:
            return step % config.every == 0
        assert self.epochs is not None
        return self.epochs.intervals_done(after, config.every_epochs) > self.epochs.intervals_done(
            before, config.every_epochs
        )


def plan_timeline(config: RunConfig, sizes: BatchSizes, data: TrainingData, progress: Progress) -> Timeline:
    """Returns the run's timeline. It counts on from `progress`, since earlier steps may have had another batch size."""
    duration, epoch_length = config.duration, functools.cache(data.epoch_length)
    is_stream, drops_rows = data.epoch_rule == "stream", data.epoch_rule != "keep_last"

    def steps_for(rows: int) -> int:
        return rows // sizes.final if drops_rows else -(-rows // sizes.final)

    token_steps = _steps_for_tokens(config, sizes, data, progress)
    step_limits, sample_limits = [duration.steps, token_steps], [duration.samples]
    if is_stream:
        earlier_data = progress.consumed_samples - progress.data_position
        sample_limits.append(duration.epochs and earlier_data + duration.epochs * epoch_length())
    else:
        if sizes.varies:
            raise TrainError(
                f"`batch.{'ramp' if sizes.ramp else 'stages'}` works on indexed data only; remove it."
            )
        if not steps_for(epoch_length()):
            raise TrainError(
                f"the training data has {epoch_length():,} rows, fewer than one batch of {sizes.final:,}; "
                "lower `batch.global_size`, or set `data.drop_last` to false."
            )
        if duration.epochs:
            epoch, offset = divmod(progress.data_position, epoch_length())
            left = steps_for(epoch_length() - offset) + (duration.epochs - epoch - 1) * steps_for(
                epoch_length()
            )
            step_limits.append(max(1, progress.step + left))

    limits = (min(filter(None, candidates), default=None) for candidates in (step_limits, sample_limits))
    last_step, _ = sizes.walk(progress.step, progress.consumed_samples, *limits)
    total_samples, _ = position_after(data, sizes, progress, last_step)
    if last_step == 0:
        raise TrainError(
            f"the run would end before its first batch of {sizes.at(0):,} samples; set `duration.steps`."
        )
    counts_epochs = duration.epochs or config.validation.every is None or not is_stream
    epochs = None
    if counts_epochs:
        drops_rest = drops_rows and not is_stream
        epochs = Epochs(epoch_length(), epoch_length() - epoch_length() % sizes.final * drops_rest)
    reached = (
        (duration.steps, progress.step),
        (duration.samples, progress.consumed_samples),
        (
            duration.tokens and duration.tokens + sizes.final * (data.tokens_per_sample or 0),
            progress.consumed_tokens + 1,
        ),
        (duration.epochs and duration.epochs * epoch_length(), progress.data_position),
    )
    is_overshot = any(limit and limit < count for limit, count in reached)
    in_steps = config.schedule.unit == "steps"
    schedule_length = (duration.steps or last_step) if in_steps else (duration.samples or total_samples)
    return Timeline(sizes, last_step, total_samples, schedule_length, epochs, is_overshot)


def _steps_for_tokens(
    config: RunConfig, sizes: BatchSizes, data: TrainingData, progress: Progress
) -> int | None:
    """Returns the step that reaches `duration.tokens`, or None if that is not set."""
    if config.duration.tokens is None:
        return None
    if data.tokens_per_sample is None:
        raise TrainError(
            "`duration.tokens` is for pretraining on indexed data, whose samples all count alike; set "
            "`duration.epochs` or `duration.steps` instead."
        )
    left = -((progress.consumed_tokens - config.duration.tokens) // data.tokens_per_sample)
    if left <= 0:
        return progress.step
    step, consumed = sizes.walk(
        progress.step, progress.consumed_samples, None, progress.consumed_samples + left
    )
    return step + (consumed < progress.consumed_samples + left)


def drawn_portions(data: TrainingData, timeline: Timeline, progress: Progress) -> list[Portion]:
    """Returns the data's portions, each with the number of samples that the run draws from it.

    Samples from before a restart of the data count only if the data has a record of them.
    """
    count = timeline.total_samples - progress.data_origin
    return [
        one._replace(drawn=round(one.share * count)) if one.drawn is None else one for one in data.portions()
    ]


def position_after(data: TrainingData, sizes: BatchSizes, start: Progress, step: int) -> tuple[int, int]:
    """Returns the samples consumed and the data position once that step is done, counting on from `start`."""
    steps = step - start.step
    if steps <= 0:
        return start.consumed_samples, start.data_position
    if data.epoch_rule == "stream":
        consumed = sizes.walk(start.step, start.consumed_samples, step, None)[1]
        return consumed, start.data_position + consumed - start.consumed_samples
    length, size = data.epoch_length(), sizes.final
    epoch, offset = divmod(start.data_position, length)

    def usable(rows: int) -> int:
        return rows - rows % size if data.epoch_rule == "drop_last" else rows

    steps_left = -(-usable(length - offset) // size)
    if steps < steps_left:
        return start.consumed_samples + steps * size, start.data_position + steps * size
    epochs, steps = divmod(steps - steps_left, -(-usable(length) // size))
    consumed = start.consumed_samples + usable(length - offset) + epochs * usable(length) + steps * size
    return consumed, (epoch + 1 + epochs) * length + steps * size
