"""Everything that can be checked and built before any rank starts."""

import copy
import importlib.util
import logging
from dataclasses import dataclass
from typing import Any

from megalith.indexed_data import SampleSource
from megalith.train.config.data import IndexedData
from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.hardware import Devices, choose_devices, choose_dtype
from megalith.train.precision import initial_loss_scale
from megalith.train.progress import Progress
from megalith.train.storage.checkpoints import Checkpoint
from megalith.train.storage.run_folder import checkpoint_to_resume
from megalith.train.tasks import open_task
from megalith.train.tasks.base import EvalSet, Order, Part, Task, metric_names
from megalith.train.timeline import BatchSizes, Timeline, plan_timeline

logger = logging.getLogger("megalith.train")

# These leave the weights' shapes and meaning alone, so a resumed run may change them.
_FREE_MODEL_FIELDS = ("dropout", "init_std", "scaled_init", "balance_weight", "capacity_factor")


@dataclass(frozen=True)
class Job:
    """Picklable, without the data itself."""

    config: RunConfig
    """With the choices that depend on the tokenizer and the machine filled in."""
    devices: Devices
    task: Task
    samples: SampleSource
    order: Order
    eval_sets: dict[Part, list[EvalSet]]
    timeline: Timeline
    resumed: Checkpoint | None
    progress: Progress
    """Where the run starts."""

    def describe(self, parameters: int) -> str:
        config, last_step = self.config, self.timeline.last_step
        start = f"Resuming after step {self.progress.step:,} of" if self.resumed else "Training for"
        return (
            f"{config.model.family.upper()} with {parameters:,} parameters, on {self.devices.describe()} in "
            f"{config.precision.dtype}. {start} {last_step:,} steps of {config.batch.global_size:,} samples, "
            f"in {config.run_dir}."
        )


def prepare_job(config: RunConfig) -> Job:
    """Writes nothing but index caches."""
    devices = choose_devices(config.hardware)
    sizes = BatchSizes.of(config.batch, devices.ranks)
    if config.log.wandb and not importlib.util.find_spec("wandb"):
        raise TrainError("`log.wandb` needs the wandb package: run `pip install wandb`.")
    compile_blocks = devices.kind == "cuda" if config.hardware.compile is None else config.hardware.compile
    config = _with(config, "batch", global_size=sizes.final, accumulation=1)
    config = _with(config, "precision", dtype=choose_dtype(config.precision.dtype, devices))
    config = _with(config, "hardware", compile=compile_blocks)
    resumed = checkpoint_to_resume(config)
    task = open_task(config)
    config = config.model_copy(update={"model": task.model})
    eval_sets: dict[Part, list[EvalSet]] = {part: task.eval_sets(part) for part in ("validation", "test")}
    _check_monitor(config, eval_sets["validation"])

    progress = _resume_progress(config, resumed) if resumed else Progress()
    progress.loss_scale = initial_loss_scale(config.precision, progress.loss_scale)
    timeline = plan_timeline(config, sizes, task.epoch_length, progress)
    shortfall = timeline.total_samples - sum(progress.sample_requests)
    if isinstance(config.data, IndexedData) and shortfall > 0:
        # Asking for more samples in one go would reshuffle those that the run has already seen.
        progress.sample_requests.append(shortfall)
    samples, order = task.training_samples(progress.sample_requests)
    _warn_about_schedule(config, timeline)
    return Job(config, devices, task, samples, order, eval_sets, timeline, resumed, progress)


def _with(config: RunConfig, section: str, **values: Any) -> RunConfig:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})


def _check_monitor(config: RunConfig, validation_sets: list[EvalSet]) -> None:
    checkpoint = config.checkpoint
    known = [*metric_names("validation", validation_sets), "loss", "step"]
    # The default stands in many files that have no validation data; there, newer is better.
    if checkpoint.enabled and checkpoint.monitor not in (*known, "val_loss") and validation_sets:
        raise TrainError(
            f"`checkpoint.monitor` is {checkpoint.monitor}, which is never logged; use one of {', '.join(known)}."
        )


def _resume_progress(config: RunConfig, resumed: Checkpoint) -> Progress:
    before, now = flatten(resumed.config), flatten(config.model_dump(mode="json"))
    changed = [
        f"`{field}` was {before[field]} and is {now.get(field)}"
        for field in before
        if (field.startswith("model.") or field == "data.kind")
        and not field.endswith(_FREE_MODEL_FIELDS)
        and before[field] != now.get(field, "set" if before[field] is None else None)
    ]
    if changed:
        raise TrainError(
            f"cannot resume from {resumed.path}, which is of another model: {', '.join(changed)}. "
            "Restore those settings, or choose another `run_dir`."
        )
    progress = copy.deepcopy(resumed.progress)
    # A restart happens once: when the same settings run again after a crash, the schedule carries on.
    asked_before = all(
        before.get(f) == now[f] for f in now if f.startswith(("schedule.", "duration.steps", "optimizer.lr"))
    )
    if config.schedule.restart and not asked_before:
        progress.schedule_origin = (
            progress.updates if config.schedule.unit == "steps" else progress.updated_samples
        )
    return progress


def _warn_about_schedule(config: RunConfig, timeline: Timeline) -> None:
    schedule = config.schedule
    length = schedule.length or timeline.schedule_length
    if schedule.warmup >= length:
        logger.warning(
            f"`schedule.warmup` ({schedule.warmup:g}) outlasts the run, so the rate never reaches its peak."
        )
    elif schedule.tail and schedule.warmup + schedule.tail >= length:
        logger.warning(
            f"`schedule.tail` ({schedule.tail}) leaves no time to decay: after warm-up the rate drops to its minimum."
        )
