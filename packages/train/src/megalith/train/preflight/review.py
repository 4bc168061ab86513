"""Finds out everything that can be known about a run before its training samples are ordered.

It takes three steps: `settling` completes the user's config, the checks read the result, and `start` works out where
the run starts and ends.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalith.train.checkpoint.archives import check_archives
from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.progress import Progress
from megalith.train.config.run import RunConfig
from megalith.train.errors import Problems
from megalith.train.interfaces.data import TrainingData
from megalith.train.interfaces.evaluation import Direction, Evaluation, Part
from megalith.train.interfaces.randomness import keeping_random_state
from megalith.train.interfaces.spec import ModelSpec
from megalith.train.interfaces.task import Task
from megalith.train.model.blueprint import is_built_in
from megalith.train.model.specs.starting import check_start
from megalith.train.preflight.checks import (
    check_model,
    check_without_task,
    open_evaluations,
    validation_digest,
)
from megalith.train.preflight.doubts import find_doubts
from megalith.train.preflight.hardware import Devices
from megalith.train.preflight.metrics import Metric, monitored_direction
from megalith.train.preflight.outputs import check_run_outputs
from megalith.train.preflight.plugins import Given, Plugins
from megalith.train.preflight.settling import settle_run
from megalith.train.preflight.start import complete_progress, plan_start
from megalith.train.preflight.suites import Suite, open_suites, with_suite_metrics
from megalith.train.preflight.timeline import Timeline

logger = logging.getLogger("megalith.train")


@dataclass(frozen=True)
class Review:
    """Holds a run that has passed its checks. Without plug-ins it can be pickled, which does not copy the data."""

    config: RunConfig
    """The settled config."""
    devices: Devices
    given: Given
    """The objects that were passed to `train` or `check`."""
    plugins: Plugins
    spec: ModelSpec
    parameter_count: int
    trained_count: int
    """The parameters that are not frozen."""
    block_count: int
    frozen: frozenset[str]
    """The names of the weights that training never changes, and that the run's checkpoints therefore share."""
    frozen_digests: dict[str, str]
    """The digests of the frozen models, such as a teacher, which a checkpoint stores in place of their weights."""
    is_built_in: bool
    """Whether the checkpoints hold one of Megalith's own models."""
    data: TrainingData
    evaluations: dict[Part, Sequence[Evaluation]]
    suites: Sequence[Suite]
    metrics: dict[Part, dict[str, Metric]]
    validation_digest: str | None
    direction: Direction
    """Whether a lower or a higher monitored value is better."""
    timeline: Timeline
    resumed: Checkpoint | None
    damaged: tuple[Path, ...]
    """Newer checkpoints that were passed over."""
    progress: Progress
    """Where the run starts."""
    trained_tokens: dict[str, int]
    pretrained_settings: dict[str, Any]
    inputs: dict[str, list[str]]
    """These three go into each checkpoint, and `Checkpoint` describes them."""
    doubts: list[str]
    """Warnings of settings that work, but are unlikely to be meant."""

    @property
    def task(self) -> Task:
        """Returns the run's task."""
        return self.plugins.task

    def identity(self, is_built_in: bool) -> dict[str, str | None]:
        """Returns the task's identity for a checkpoint or an export. If the model is a plug-in's, it names that."""
        return (
            self.task.identity()
            | self.frozen_digests
            | ({} if is_built_in else {"plugin": self.config.data.kind})
        )

    def describe_splits(self) -> str:
        """Returns a text such as ", tensor parallel 2", which is empty if the model is not split."""
        sizes = {
            name: getattr(self.config.parallel, name) for name in ("tensor", "context", "pipeline", "expert")
        }
        return "".join(f", {name} parallel {size}" for name, size in sizes.items() if size > 1)


@keeping_random_state()
def review_run(
    requested: RunConfig,
    devices: Devices | None = None,
    damaged: tuple[Path, ...] = (),
    given: Given = Given(),
    *,
    runs_here: bool = True,
    check_outputs: bool = True,
) -> Review:
    """Settles and checks a run, and raises one error with every mistake that it finds. It writes only caches.

    The devices are this machine's, unless they are given; without `runs_here` they need not exist. The checkpoints in
    `damaged` are not resumed. `check_outputs` is False for a command that only shows a run.
    """
    problems = Problems()
    run = settle_run(requested, devices, damaged, given, runs_here, problems)
    config, resumed, opened = run.config, run.resumed, run.opened
    with problems.noting():
        if check_outputs:
            check_run_outputs(requested, resumed)
    if opened is None:
        check_without_task(run, problems)
        problems.raise_any()
    assert opened is not None

    blueprint, data = opened.blueprint, opened.data
    built_in = is_built_in(blueprint.spec, blueprint.shapes)
    check_model(run, opened, problems)
    with problems.noting():
        if check_outputs:
            check_archives(config, built_in)
    evaluations, metrics = open_evaluations(config, opened, problems)
    suites = open_suites(config, opened.plugins.task, blueprint.spec, problems)
    digest = validation_digest(config, evaluations, suites)
    with problems.noting():
        metrics["validation"] = with_suite_metrics(
            metrics["validation"], suites, len(evaluations["validation"])
        )
        # A suite that could not be opened may have the monitored score.
        if len(suites) == len(config.validation.suites):
            direction = monitored_direction(config, metrics["validation"])
    pretrained_settings = resumed.pretrained_settings if resumed else {}
    with problems.noting():
        if config.init_from and config.model and not resumed:
            pretrained_settings = check_start(config, config.model, opened.plugins.task)
    with problems.noting():
        start = plan_start(run, opened, digest, will_train=check_outputs)
    with problems.noting():
        data.check()
    problems.raise_any()

    complete_progress(run, data, start)
    doubts = find_doubts(config, data, start.timeline, start.progress)
    for doubt in doubts:
        logger.warning(doubt)
    return Review(
        config=config,
        devices=run.devices,
        given=given,
        plugins=opened.plugins,
        spec=blueprint.spec,
        parameter_count=blueprint.parameter_count,
        trained_count=blueprint.trained_count,
        block_count=len(blueprint.layout.blocks),
        frozen=blueprint.frozen,
        frozen_digests=opened.frozen_digests,
        is_built_in=built_in,
        data=data,
        evaluations=evaluations,
        suites=suites,
        metrics=metrics,
        validation_digest=digest,
        direction=direction,
        timeline=start.timeline,
        resumed=resumed,
        damaged=run.damaged,
        progress=start.progress,
        trained_tokens=start.trained_tokens,
        pretrained_settings=pretrained_settings,
        inputs=start.inputs,
        doubts=doubts,
    )
