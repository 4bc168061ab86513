"""Fills in every setting that depends on the machine, the resumed checkpoint or the task.

`settle_run` takes the config that the user gave and returns the config that the run uses. Only
`hardware.compile` may stay open on a GPU, until the job knows the size of its samples.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.config.run import RunConfig
from megalith.train.errors import Problems, TrainError
from megalith.train.interfaces.data import TrainingData
from megalith.train.interfaces.randomness import seed_all
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.frozen import IDENTITY_PREFIX, weights_digest
from megalith.train.model.specs.starting import with_new_tokens_trained
from megalith.train.preflight.fast_paths import check_compiler, check_fast_paths
from megalith.train.preflight.hardware import Devices, choose_devices, choose_dtype
from megalith.train.preflight.layouts import data_ranks, fewest_ranks
from megalith.train.preflight.plugins import Given, Plugins, make_plugins
from megalith.train.preflight.precision import number_formats
from megalith.train.preflight.resume.choice import newest_sound_checkpoint
from megalith.train.preflight.resume.model import check_same_start
from megalith.train.preflight.timeline import BatchSizes
from megalith.train.tasks.distillation.teacher import with_teacher

T = TypeVar("T")


@dataclass(frozen=True)
class OpenedTask:
    """Holds a task that has opened its files, with the model and the data that it has given."""

    plugins: Plugins
    blueprint: Blueprint
    data: TrainingData
    frozen_digests: dict[str, str]
    """The digest of each frozen model's weights, under its key in a checkpoint's identity."""


@dataclass(frozen=True)
class SettledRun:
    """Holds a run's final config, and what was found out on the way to it."""

    requested: RunConfig
    """The config as the user gave it."""
    config: RunConfig
    """The config that the run uses. If the task could not be opened, only the machine's part is filled in."""
    devices: Devices
    batch_sizes: BatchSizes
    resumed: Checkpoint | None
    damaged: tuple[Path, ...]
    """Newer checkpoints that were passed over."""
    opened: OpenedTask | None
    task_problems: Problems
    """The mistakes that kept the task from opening, if `opened` is None."""


def settle_run(
    requested: RunConfig,
    devices: Devices | None,
    damaged: tuple[Path, ...],
    given: Given,
    runs_here: bool,
    problems: Problems,
) -> SettledRun:
    """Settles a config for the machine, then finds the checkpoint to resume, then opens the task.

    The arguments are those of `review_run`. A mistake in the hardware settings or the run folder is noted in
    `problems` and does not stop the later steps, so that the user learns of all mistakes at once.
    """
    for_machine, devices, batch_sizes = _settle_for_machine(requested, devices, runs_here, problems)
    resumed = None
    with problems.noting():
        resumed, damaged = newest_sound_checkpoint(requested, damaged)
    for_machine = with_values(for_machine, **number_formats(for_machine, devices, resumed))
    task_problems = Problems()
    with task_problems.noting():
        config, opened = _settle_for_task(for_machine, requested, given, resumed)
        return SettledRun(requested, config, devices, batch_sizes, resumed, damaged, opened, task_problems)
    return SettledRun(requested, for_machine, devices, batch_sizes, resumed, damaged, None, task_problems)


def _settle_for_machine(
    requested: RunConfig, devices: Devices | None, runs_here: bool, problems: Problems
) -> tuple[RunConfig, Devices, BatchSizes]:
    """Chooses the devices, the number format and the batch sizes."""
    dtype: str = requested.precision.dtype
    with problems.noting():
        devices = devices or choose_devices(requested.hardware)
        if runs_here:
            dtype = choose_dtype(requested.precision, devices)
    devices = devices or devices_elsewhere(requested)

    replicas = max(1, data_ranks(requested.parallel, devices.ranks))
    batch = requested.batch.on(replicas)
    sizes = BatchSizes.of(
        batch.model_copy(update={"ramp": None}), replicas
    )  # This stays if the ramp is refused.
    with problems.noting():
        sizes = BatchSizes.of(batch, replicas)

    with problems.noting():
        if runs_here:
            check_compiler(requested.hardware, devices)
    compiles = requested.hardware.compile if devices.kind == "cuda" else bool(requested.hardware.compile)

    config = with_values(
        requested,
        precision={"dtype": dtype},
        batch={"micro_size": batch.micro_size, "global_size": sizes.final, "accumulation": 1},
        hardware={"compile": compiles},
    )
    with problems.noting():
        check_fast_paths(config, devices)
    return config, devices, sizes


def _settle_for_task(
    for_machine: RunConfig, requested: RunConfig, given: Given, resumed: Checkpoint | None
) -> tuple[RunConfig, OpenedTask]:
    """Opens the task, and fills in the plug-ins' options, `init_from`, `lora.embeddings` and the model."""
    seed_all(requested.seed)
    with_options, plugins = make_plugins(for_machine, given)
    if resumed:
        check_same_start(with_options, resumed)
    init_from = resumed.config["init_from"] if resumed else requested.init_from

    task = plugins.task
    task.config, task.resumed = with_options.model_copy(update={"init_from": init_from}), resumed
    task.open()
    spec = expect_type(task.model(), ModelSpec, task, "model")  # type: ignore[type-abstract]
    spec = with_teacher(spec, task) if requested.teacher else spec
    for_model = with_new_tokens_trained(task.config, spec.config, task)
    blueprint = Blueprint(spec, for_model)
    data = expect_type(task.training_data(), TrainingData, task, "training_data")  # type: ignore[type-abstract]

    # Only blocks are compiled, so a model that has none is not compiled unless the user insists.
    compiles = for_model.hardware.compile if blueprint.layout.blocks else bool(requested.hardware.compile)
    config = with_values(for_model, hardware={"compile": compiles}).model_copy(update={"model": spec.config})
    digests = {IDENTITY_PREFIX + name: weights_digest(one) for name, one in blueprint.frozen_models.items()}
    return config, OpenedTask(plugins, blueprint, data, digests)


def expect_type(result: Any, expected: type[T], task: Task, method: str) -> T:
    """Returns what a method of the task gave, and raises unless that has the expected type."""
    if not isinstance(result, expected):
        raise TrainError(
            f"{type(task).__name__}.{method} gives a {type(result).__name__}, and no "
            f"megalith.train.{expected.__name__}."
        )
    return result


def devices_elsewhere(config: RunConfig) -> Devices:
    """Returns the devices that the settings ask for, without looking at this machine.

    If the settings leave their number open, it is the fewest that the layout needs.
    """
    hardware = config.hardware
    per_node = len(hardware.devices) if isinstance(hardware.devices, list) else hardware.devices
    per_node = per_node or -(-fewest_ranks(config.parallel) // hardware.nodes)
    is_cpu = hardware.accelerator == "cpu" or hardware.devices == 0
    return Devices("cpu" if is_cpu else "cuda", per_node * hardware.nodes, per_node)


def with_values(config: RunConfig, **sections: dict[str, Any]) -> RunConfig:
    """Returns a copy of the config with some fields of some sections replaced. They are not validated."""
    changed = {name: getattr(config, name).model_copy(update=values) for name, values in sections.items()}
    return config.model_copy(update=changed)
