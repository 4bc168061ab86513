"""Everything that can be checked and built before any rank starts."""

import importlib.util
import logging
import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalith import models
from megalith.indexed_data import SampleSource
from megalith.train.config.data import IndexedData
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.hardware import Devices, choose_devices, choose_dtype
from megalith.train.layout.rules import check_layout, data_ranks
from megalith.train.precision import initial_loss_scale
from megalith.train.progress import Progress
from megalith.train.resuming import resumed_progress
from megalith.train.storage.archives import check_archives
from megalith.train.storage.checkpoints import Checkpoint
from megalith.train.storage.run_folder import checkpoint_to_resume
from megalith.train.tasks import open_task
from megalith.train.tasks.base import EvalSet, Order, Part, Task, metric_names, pretrained
from megalith.train.timeline import BatchSizes, Timeline, plan_timeline

logger = logging.getLogger("megalith.train")

# A pretrained encoder may come without these, or with ones that this run does not use.
_OPTIONAL_WEIGHTS = {"bert": ("token_head.", "sentence_head.")}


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
    damaged: tuple[Path, ...]
    """Newer checkpoints that were passed over."""
    progress: Progress
    """Where the run starts."""

    def starting_weights(self, random: Mapping[str, Any]) -> Mapping[str, Any]:
        """For a fresh start: any pretrained weights, and the random ones where there are none."""
        if not self.config.init_from:
            return random
        layers: list[Any] = [pretrained(self.config).weights(self.config.model), random]
        return ChainMap(*layers)

    def describe(self) -> str:
        config, last_step = self.config, self.timeline.last_step
        parameters = sum(
            math.prod(tensor.shape) for tensor in models.initial_weights(config.model).tensors.values()
        )
        sizes = {name: getattr(config.parallel, name) for name in ("tensor", "pipeline", "expert")}
        splits = "".join(f", {name} parallel {size}" for name, size in sizes.items() if size > 1)
        start = f"Resuming after step {self.progress.step:,} of" if self.resumed else "Training for"
        return (
            f"{config.model.family.upper()} with {parameters:,} parameters, on {self.devices.describe()} in "
            f"{config.precision.dtype}{splits}. {start} {last_step:,} steps of {config.batch.global_size:,} samples, "
            f"in {config.run_dir}."
        )


def prepare_job(config: RunConfig, devices: Devices | None = None, damaged: tuple[Path, ...] = ()) -> Job:
    """Writes nothing but index caches. The devices are this machine's, unless they are given."""
    devices = devices or choose_devices(config.hardware)
    check_layout(config.model, config.parallel, config.batch, devices.ranks)
    sizes = BatchSizes.of(config.batch, data_ranks(config.parallel, devices.ranks))
    if config.log.wandb and not importlib.util.find_spec("wandb"):
        raise TrainError("`log.wandb` needs the wandb package: run `pip install wandb`.")
    compile_blocks = devices.kind == "cuda" if config.hardware.compile is None else config.hardware.compile
    config = _with(config, "batch", global_size=sizes.final, accumulation=1)
    config = _with(config, "precision", dtype=choose_dtype(config.precision.dtype, devices))
    config = _with(config, "hardware", compile=compile_blocks)
    resumed = checkpoint_to_resume(config, damaged)
    task = open_task(config)
    config = config.model_copy(update={"model": task.model})
    eval_sets: dict[Part, list[EvalSet]] = {part: task.eval_sets(part) for part in ("validation", "test")}
    _check_monitor(config, eval_sets["validation"])
    check_archives(config)

    if config.init_from and not resumed:
        _check_pretrained(config)
    progress = resumed_progress(config, task, resumed) if resumed else Progress()
    progress.loss_scale = initial_loss_scale(config.precision, progress.loss_scale)
    timeline = plan_timeline(config, sizes, task.epoch_length, progress)
    shortfall = timeline.total_samples - sum(progress.sample_requests)
    if isinstance(config.data, IndexedData) and shortfall > 0:
        # Asking for more samples in one go would reshuffle those that the run has already seen.
        progress.sample_requests.append(shortfall)
    samples, order = task.training_samples(progress.sample_requests)
    _warn_about_schedule(config, timeline)
    return Job(config, devices, task, samples, order, eval_sets, timeline, resumed, damaged, progress)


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


def _check_pretrained(config: RunConfig) -> None:
    optional = _OPTIONAL_WEIGHTS.get(config.model.family, ())
    source = pretrained(config)
    if fresh := models.check_weights(config.model, source.weights(config.model), fresh=optional):
        logger.warning(f"{config.init_from} lacks these weights, which start at random: {', '.join(fresh)}.")
    if differences := source.differences(config.model):
        logger.warning(f"The run's model is not that of {config.init_from}: {'; '.join(differences)}.")
    if statement := source.statement(config.model, with_tokenizer=config.tokenizer is None):
        logger.info(f"{statement} The run starts at step 0.")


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
