"""Everything that can be known about a run before its training samples are ordered."""

import importlib.util
import logging
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalith import models
from megalith.train.config.data import IndexedData
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.fast.rules import check_fast_paths
from megalith.train.hardware import Devices, choose_devices, choose_dtype
from megalith.train.layout.rules import check_layout, data_ranks, fewest_ranks
from megalith.train.precision import initial_loss_scale
from megalith.train.problems import Problems
from megalith.train.progress import Progress
from megalith.train.resuming import resumed_progress
from megalith.train.storage.archives import check_archives
from megalith.train.storage.checkpoints import Checkpoint
from megalith.train.storage.run_folder import checkpoint_to_resume
from megalith.train.tasks import open_task
from megalith.train.tasks.base import EvalSet, Part, Task, metric_names, pretrained
from megalith.train.timeline import BatchSizes, Timeline, plan_timeline

logger = logging.getLogger("megalith.train")

# A pretrained encoder may come without these, or with ones that this run does not use.
_OPTIONAL_WEIGHTS = {"bert": ("token_head.", "sentence_head.")}


@dataclass(frozen=True)
class Review:
    """Picklable, without the data itself."""

    config: RunConfig
    """With the choices that depend on the tokenizer and the machine filled in."""
    devices: Devices
    task: Task
    eval_sets: dict[Part, list[EvalSet]]
    timeline: Timeline
    resumed: Checkpoint | None
    damaged: tuple[Path, ...]
    """Newer checkpoints that were passed over."""
    progress: Progress
    """Where the run starts."""

    def describe_splits(self) -> str:
        """Such as ", tensor parallel 2"; empty if the model is not split."""
        sizes = {name: getattr(self.config.parallel, name) for name in ("tensor", "pipeline", "expert")}
        return "".join(f", {name} parallel {size}" for name, size in sizes.items() if size > 1)

    def parameter_count(self) -> int:
        return sum(math.prod(t.shape) for t in models.initial_weights(self.config.model).tensors.values())


def review_run(
    config: RunConfig,
    devices: Devices | None = None,
    damaged: tuple[Path, ...] = (),
    *,
    runs_here: bool = True,
    check_outputs: bool = True,
) -> Review:
    """Raises every problem that the others leave room to find. Writes nothing but index caches.

    The devices are this machine's, unless they are given. Without `runs_here`, they need not exist.
    """
    problems, resumed, task = Problems(), None, None
    with problems.noting():
        devices = devices or choose_devices(config.hardware)
        if runs_here:
            config = with_values(config, "precision", dtype=choose_dtype(config.precision.dtype, devices))
    devices = devices or devices_elsewhere(config)
    with problems.noting():
        check_layout(config.model, config.parallel, config.batch, devices.ranks)
    replicas = max(1, data_ranks(config.parallel, devices.ranks))
    sizes = BatchSizes.of(config.batch.model_copy(update={"ramp": None}), replicas)
    with problems.noting():
        sizes = BatchSizes.of(config.batch, replicas)
    config = with_values(config, "batch", global_size=sizes.final, accumulation=1)
    if config.hardware.compile is None:
        config = with_values(config, "hardware", compile=devices.kind == "cuda")
    with problems.noting():
        check_fast_paths(config, devices)
    for check in (_check_logging, _check_run_folder, check_archives) if check_outputs else ():
        with problems.noting():
            check(config)
    with problems.noting():
        resumed = checkpoint_to_resume(config, damaged)
    with problems.noting():
        task = open_task(config)
    if task is None:
        problems.raise_any()
    assert task is not None

    config = config.model_copy(update={"model": task.model})
    eval_sets: dict[Part, list[EvalSet]] = {"validation": [], "test": []}
    for part in eval_sets:
        with problems.noting():
            eval_sets[part] = task.eval_sets(part)
    with problems.noting():
        _check_monitor(config, eval_sets["validation"])
    if config.init_from and not resumed:
        with problems.noting():
            _check_pretrained(config)
    with problems.noting():
        progress = resumed_progress(config, task, resumed) if resumed else Progress()
        timeline = plan_timeline(config, sizes, task.epoch_length, progress)
    with problems.noting():
        task.check_training_data()
    problems.raise_any()

    progress.loss_scale = initial_loss_scale(config.precision, progress.loss_scale)
    shortfall = timeline.total_samples - sum(progress.sample_requests)
    if isinstance(config.data, IndexedData) and shortfall > 0:
        # Asking for more samples in one go would reshuffle those that the run has already seen.
        progress.sample_requests.append(shortfall)
    _warn_about_schedule(config, timeline, progress.schedule_origin)
    return Review(config, devices, task, eval_sets, timeline, resumed, damaged, progress)


def devices_elsewhere(config: RunConfig) -> Devices:
    """Those that the settings ask for. If they leave the number open, the fewest that their layout needs."""
    hardware = config.hardware
    per_node = len(hardware.devices) if isinstance(hardware.devices, list) else hardware.devices
    per_node = per_node or -(-fewest_ranks(config.parallel) // hardware.nodes)
    is_cpu = hardware.accelerator == "cpu" or hardware.devices == 0
    return Devices("cpu" if is_cpu else "cuda", per_node * hardware.nodes, per_node)


def with_values(config: RunConfig, section: str, **values: Any) -> RunConfig:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})


def _check_logging(config: RunConfig) -> None:
    if config.log.wandb and not importlib.util.find_spec("wandb"):
        raise TrainError("`log.wandb` needs the wandb package: run `pip install wandb`.")


def _check_run_folder(config: RunConfig) -> None:
    folder = Path(config.run_dir).absolute()
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not os.path.isdir(existing):  # noqa: PTH112  Never raises.
        raise TrainError(f"`run_dir` is {config.run_dir}, but {existing} is not a folder; choose another.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise TrainError(f"`run_dir` is {config.run_dir}, but {existing} is read-only; choose another.")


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


def _warn_about_schedule(config: RunConfig, timeline: Timeline, origin: int) -> None:
    schedule, unit = config.schedule, config.schedule.unit
    run = (timeline.last_step if unit == "steps" else timeline.total_samples) - origin
    length = schedule.length or timeline.schedule_length
    field, warmup = "warmup", schedule.warmup
    if schedule.warmup_fraction is not None:
        field, warmup = "warmup_fraction", int(schedule.warmup_fraction * length)
    end = length - schedule.tail - origin * schedule.restart_to_fit
    cause = "tail" if schedule.tail else "length"
    if warmup >= run > 0:
        logger.warning(
            f"`schedule.{field}` warms up for {warmup:,.0f} {unit} and the run has {run:,}, so the rate never "
            "reaches its peak; shorten the warm-up."
        )
    elif schedule.kind != "constant" and end <= warmup and run > 0:
        logger.warning(
            f"`schedule.{cause}` ({getattr(schedule, cause)}) leaves no time to decay: straight after any warm-up "
            "the rate drops to its minimum."
        )
    elif schedule.kind != "constant" and 2 * end < run:
        logger.warning(
            f"`schedule.{cause}` ({getattr(schedule, cause)}) keeps the rate at its minimum for "
            f"{1 - end / run:.0%} of the run."
        )
