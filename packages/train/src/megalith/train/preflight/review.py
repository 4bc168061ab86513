"""Everything that can be known about a run before its training samples are ordered."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, get_args

from megalith.train.checkpoint.archives import check_archives
from megalith.train.checkpoint.checkpoints import Checkpoint, checkpoint_folders, list_checkpoints
from megalith.train.checkpoint.progress import Progress
from megalith.train.checkpoint.run_folder import checkpoint_to_resume
from megalith.train.config.run import RunConfig
from megalith.train.engine.loss_scale import initial_loss_scale
from megalith.train.errors import Problems, TrainError, raise_all
from megalith.train.interfaces.data import TrainingData
from megalith.train.interfaces.evaluation import Direction, Evaluation, Part
from megalith.train.interfaces.randomness import keeping_random_state, seed_all
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.blueprint import Blueprint, is_built_in
from megalith.train.model.specs.starting import check_start, with_new_tokens_trained
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.preflight import resuming
from megalith.train.preflight.changes import Changes, input_checksums
from megalith.train.preflight.doubts import epoch_doubts, schedule_doubts
from megalith.train.preflight.fast_paths import check_fast_paths, choose_compile
from megalith.train.preflight.fitting import model_problems, task_problems
from megalith.train.preflight.hardware import Devices, choose_devices, choose_dtype
from megalith.train.preflight.layouts import check_layout, data_ranks, fewest_ranks
from megalith.train.preflight.metrics import Metric, monitored_direction, name_metrics
from megalith.train.preflight.outputs import check_run_outputs
from megalith.train.preflight.plugins import Given, Plugins, make_plugins
from megalith.train.preflight.timeline import BatchSizes, Timeline, drawn_portions, plan_timeline
from megalith.train.tasks.shared.text import pretrained

logger = logging.getLogger("megalith.train")


@dataclass(frozen=True)
class Review:
    """With no plug-ins it is picklable, without the data itself."""

    config: RunConfig
    """With the choices that depend on the tokenizer and the machine filled in."""
    devices: Devices
    given: Given
    plugins: Plugins
    spec: ModelSpec
    parameter_count: int
    trained_count: int
    frozen: frozenset[str]
    """The names of the weights that its checkpoints share."""
    is_built_in: bool
    """Whether its checkpoints hold one of our own models."""
    data: TrainingData
    evaluations: dict[Part, Sequence[Evaluation]]
    metrics: dict[Part, dict[str, Metric]]
    direction: Direction
    """In which the monitored value is better."""
    timeline: Timeline
    resumed: Checkpoint | None
    damaged: tuple[Path, ...]
    """Newer checkpoints that were passed over."""
    progress: Progress
    """Where the run starts."""
    trained_tokens: dict[str, int]
    pretrained_settings: dict[str, Any]
    inputs: dict[str, list[str]]
    """These three are for its checkpoints."""
    doubts: list[str]
    """Settings that work, and are unlikely to be meant."""

    @property
    def task(self) -> Task:
        return self.plugins.task

    def identity(self, is_built_in: bool) -> dict[str, str | None]:
        """For a checkpoint or an export. `plugin` names the task whose model it is, unless that is one of ours."""
        return self.task.identity() | ({} if is_built_in else {"plugin": self.config.data.kind})

    def describe_splits(self) -> str:
        """Such as ", tensor parallel 2"; empty if the model is not split."""
        sizes = {
            name: getattr(self.config.parallel, name) for name in ("tensor", "context", "pipeline", "expert")
        }
        return "".join(f", {name} parallel {size}" for name, size in sizes.items() if size > 1)


@keeping_random_state()
def review_run(
    config: RunConfig,
    devices: Devices | None = None,
    damaged: tuple[Path, ...] = (),
    given: Given = Given(),
    *,
    runs_here: bool = True,
    check_outputs: bool = True,
) -> Review:
    """Raises every problem that the others leave room to find. Writes nothing but index caches.

    The devices are this machine's, unless they are given. Without `runs_here`, they need not exist.
    """
    problems, resumed, opened = Problems(), None, None
    any_dtype, wanted = config.precision.dtype == "auto", config
    config, devices, sizes = _settle_hardware(config, devices, runs_here, problems)
    wanted = with_values(wanted, "batch", micro_size=config.batch.micro_size)
    with problems.noting():
        resumed, damaged = _sound_checkpoint(config, damaged)
    with problems.noting():
        if check_outputs:
            check_run_outputs(config, resumed)
    seed_all(config.seed)
    with problems.noting():
        config, plugins = make_plugins(config, given)
        if resumed:
            resuming.check_same_start(config, resumed)
            config = config.model_copy(update={"init_from": resumed.config["init_from"]})
        config, opened = _open(plugins.task, config, resumed)
    inputs = input_checksums(config)
    if opened is None:
        with problems.noting():
            if resumed:
                resuming.check_same_tokenizer(Changes(config, resumed, inputs))
        with problems.noting():
            if (
                config.model and "data" not in config.plugins
            ):  # What is wrong with its layout can still be told.
                stand_in = Blueprint(TransformerSpec(config.model.model_copy(update={"vocab_size": 1})))
                check_layout(stand_in, wanted.parallel, wanted.batch, devices.ranks)
        problems.raise_any()
    assert opened is not None

    task, (blueprint, data) = plugins.task, opened
    spec, built_in = blueprint.spec, is_built_in(blueprint.spec, blueprint.shapes)
    if wanted.hardware.compile is None and not blueprint.layout.blocks:
        config = with_values(config, "hardware", compile=False)
    with problems.noting():
        check_layout(blueprint, wanted.parallel, wanted.batch, devices.ranks)
    with problems.noting():
        raise_all([*model_problems(config, blueprint, devices.ranks), *task_problems(config, task, data)])
    with problems.noting():
        _check_lora(config, blueprint, is_resumed=resumed is not None)
    config = config.model_copy(update={"model": spec.config})
    with problems.noting():
        if check_outputs:
            check_archives(config, built_in)
    evaluations: dict[Part, Sequence[Evaluation]] = {part: [] for part in get_args(Part)}
    metrics: dict[Part, dict[str, Metric]] = {part: {} for part in evaluations}
    for part in evaluations:
        with problems.noting():
            evaluations[part] = _evaluations(task, config, part)
            metrics[part] = name_metrics(config, part, evaluations[part], spec)
    with problems.noting():
        direction = monitored_direction(config, metrics["validation"])
    pretrained_settings = resumed.pretrained_settings if resumed else {}
    if config.init_from and spec.config and not resumed:
        with problems.noting():
            pretrained_settings = check_start(config, spec.config, task)
    with problems.noting():
        changes = resumed and Changes(config, resumed, inputs)
        if changes:
            resuming.check_same_model(changes, task, blueprint)
        trained_tokens = data.trained_tokens(resumed)
        progress = resuming.resumed_progress(changes, data) if changes else Progress()
        timeline = plan_timeline(config, sizes, data, progress)
        if changes and (progress.is_stopped or resuming.stays_finished(changes, data)):
            timeline = replace(timeline, last_step=progress.step, total_samples=progress.consumed_samples)
        if changes and check_outputs:
            resuming.check_changes(
                changes, data, progress, timeline, validation_digest(evaluations), any_dtype
            )
    with problems.noting():
        data.check()
    problems.raise_any()

    progress.loss_scale = initial_loss_scale(config.precision, progress.loss_scale)
    samples_left = timeline.total_samples - progress.consumed_samples
    shortfall = progress.data_position + samples_left - sum(progress.sample_requests)
    if data.epoch_rule == "stream" and shortfall > 0:
        # Asking for more samples in one go would reshuffle those that the run has already seen.
        progress.sample_requests.append(shortfall)
    data.settle(progress, resumed, timeline.total_samples)
    doubts = [
        *schedule_doubts(config, timeline, progress.schedule_origin),
        *epoch_doubts(config, drawn_portions(data, timeline, progress)),
        *["`lora.rank` freezes the model, whose weights are random; set `init_from`."]
        * bool(config.lora and not config.init_from),
    ]
    for doubt in doubts:
        logger.warning(doubt)
    return Review(
        config,
        devices,
        given,
        plugins,
        spec,
        blueprint.parameter_count,
        blueprint.trained_count,
        blueprint.frozen,
        built_in,
        data,
        evaluations,
        metrics,
        direction,
        timeline,
        resumed,
        damaged,
        progress,
        trained_tokens,
        pretrained_settings,
        inputs,
        doubts,
    )


def _settle_hardware(
    config: RunConfig, devices: Devices | None, runs_here: bool, problems: Problems
) -> tuple[RunConfig, Devices, BatchSizes]:
    """Fills in the number format, the global batch size and whether to compile."""
    with problems.noting():
        devices = devices or choose_devices(config.hardware)
        if runs_here:
            config = with_values(config, "precision", dtype=choose_dtype(config.precision, devices))
    devices = devices or devices_elsewhere(config)
    replicas = max(1, data_ranks(config.parallel, devices.ranks))
    config = config.model_copy(update={"batch": config.batch.on(replicas)})
    sizes = BatchSizes.of(config.batch.model_copy(update={"ramp": None}), replicas)
    with problems.noting():
        sizes = BatchSizes.of(config.batch, replicas)
    config = with_values(config, "batch", global_size=sizes.final, accumulation=1)
    with problems.noting():
        if runs_here:
            config = with_values(config, "hardware", compile=choose_compile(config.hardware, devices))
    if config.hardware.compile is None:
        config = with_values(config, "hardware", compile=devices.kind == "cuda")
    with problems.noting():
        check_fast_paths(config, devices)
    return config, devices, sizes


def _open(
    task: Task, config: RunConfig, resumed: Checkpoint | None
) -> tuple[RunConfig, tuple[Blueprint, TrainingData]]:
    task.config, task.resumed = config, resumed
    task.open()
    spec = _expect(task.model(), ModelSpec, task, "model")
    config = with_new_tokens_trained(config, spec.config, task)
    return config, (
        Blueprint(spec, config),
        _expect(task.training_data(), TrainingData, task, "training_data"),
    )


def _check_lora(config: RunConfig, blueprint: Blueprint, *, is_resumed: bool) -> None:
    if config.lora and not blueprint.is_adapted:
        raise TrainError(
            f"{blueprint.spec.name} has no use for the lora section, which is for Megalith's own models."
        )
    needs_head = (
        config.lora and hasattr(blueprint.model, "token_head") and config.init_from and not is_resumed
    )
    if needs_head and not getattr(pretrained(config).config(), "token_head_layers", True):
        raise TrainError(
            f"{config.init_from} (`init_from`) has no masked-token head, and LoRA would freeze a random one; "
            "remove the lora section."
        )


def _evaluations(task: Task, config: RunConfig, part: Part) -> list[Evaluation]:
    found = [] if 0 in config.validation.limits(part) else list(task.evaluations(part))
    for evaluation in found:
        _expect(evaluation, Evaluation, task, "evaluations").settle(config, part)
    return found


def _expect(result: Any, kind: type, task: Task, method: str) -> Any:
    if not isinstance(result, kind):
        raise TrainError(
            f"{type(task).__name__}.{method} gives a {type(result).__name__}, and no megalith.train.{kind.__name__}."
        )
    return result


def validation_digest(evaluations: dict[Part, Sequence[Evaluation]]) -> str | None:
    return "+".join(evaluation.digest for evaluation in evaluations["validation"]) or None


def devices_elsewhere(config: RunConfig) -> Devices:
    """Those that the settings ask for. If they leave the number open, the fewest that their layout needs."""
    hardware = config.hardware
    per_node = len(hardware.devices) if isinstance(hardware.devices, list) else hardware.devices
    per_node = per_node or -(-fewest_ranks(config.parallel) // hardware.nodes)
    is_cpu = hardware.accelerator == "cpu" or hardware.devices == 0
    return Devices("cpu" if is_cpu else "cuda", per_node * hardware.nodes, per_node)


def with_values(config: RunConfig, section: str, **values: Any) -> RunConfig:
    return config.model_copy(update={section: getattr(config, section).model_copy(update=values)})


def _sound_checkpoint(
    config: RunConfig, damaged: tuple[Path, ...]
) -> tuple[Checkpoint | None, tuple[Path, ...]]:
    """The one to resume, as far as its small files tell, and those passed over. The ranks check the tensors."""
    folder, settings = Path(config.run_dir), config.checkpoint
    if settings.resume != "never" and os.path.isdir(folder):  # noqa: PTH112  Never raises.
        for path in set(checkpoint_folders(folder)) - {
            readable.path for readable in list_checkpoints(folder)
        }:
            logger.warning(f"The checkpoint {path} is damaged: its record cannot be read.")
    while found := checkpoint_to_resume(folder, settings.resume, settings.resume_from, damaged):
        if not (damage := found.damage(tensors=False)):
            break
        logger.warning(f"The checkpoint {found.path} is damaged: {damage}.")
        damaged = (*damaged, found.path)
    return found, damaged
