"""Finds the settings that work as they are written, but are unlikely to be meant."""

from collections.abc import Iterator, Sequence

from megalith.train.checkpoint.progress import Progress
from megalith.train.config.run import RunConfig
from megalith.train.interfaces.data import Portion, TrainingData
from megalith.train.preflight.timeline import Timeline, drawn_portions

_MOST_EPOCHS = 100  # BERT made 40 passes over its text, and large models make a few at most.


def find_doubts(config: RunConfig, data: TrainingData, timeline: Timeline, progress: Progress) -> list[str]:
    """Returns a warning for each setting of a run that is unlikely to be meant."""
    doubts = [
        *_schedule_doubts(config, timeline, progress.schedule_origin),
        *_epoch_doubts(config, drawn_portions(data, timeline, progress)),
    ]
    if config.lora and not config.init_from:
        doubts.append("`lora.rank` freezes the model, whose weights are random; set `init_from`.")
    return doubts


def _epoch_doubts(config: RunConfig, portions: Sequence[Portion]) -> Iterator[str]:
    """Yields a warning if the run repeats a dataset very many times."""
    present = (one for one in portions if one.share or one.samples)
    epochs, name = max(((one.drawn or 0) / max(1, one.samples), one.name) for one in present)
    if epochs > _MOST_EPOCHS:
        yield (
            f"The run makes {epochs:,.0f} epochs of {name}, which the model will learn by heart; "
            f"check the data, or lower `{config.duration.limit_field}`."
        )


def _schedule_doubts(config: RunConfig, timeline: Timeline, origin: int) -> Iterator[str]:
    """Yields a warning if the schedule's lengths do not suit the run's. `origin` is where the schedule starts."""
    schedule, unit = config.schedule, config.schedule.unit
    run = (timeline.last_step if unit == "steps" else timeline.total_samples) - origin
    length = schedule.length or timeline.schedule_length
    field, warmup = "warmup", schedule.warmup
    if schedule.warmup_fraction is not None:
        field, warmup = "warmup_fraction", int(schedule.warmup_fraction * length)
    end = length - schedule.tail - origin * schedule.restart_to_fit
    cause = "tail" if schedule.tail else "length"
    if warmup >= run > 0:
        yield (
            f"`schedule.{field}` warms up for {warmup:,.0f} {unit} and the run has {run:,}, so the rate never "
            "reaches its peak; shorten the warm-up."
        )
    elif schedule.kind != "constant" and end <= warmup and run > 0:
        yield (
            f"`schedule.{cause}` ({getattr(schedule, cause)}) leaves no time to decay: straight after any warm-up "
            "the rate drops to its minimum."
        )
    elif schedule.kind != "constant" and 2 * end < run:
        yield (
            f"`schedule.{cause}` ({getattr(schedule, cause)}) keeps the rate at its minimum for "
            f"{1 - end / run:.0%} of the run."
        )
