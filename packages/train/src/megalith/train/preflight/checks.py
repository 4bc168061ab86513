"""The checks of a settled run's model and evaluations. They change no setting."""

from collections.abc import Sequence
from typing import get_args

from megalith.train.checkpoint.pretrained import starting_model
from megalith.train.config.run import RunConfig
from megalith.train.errors import Problems, TrainError, raise_all
from megalith.train.interfaces.evaluation import Evaluation, Part
from megalith.train.interfaces.task import Task
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.specs.transformer import TransformerSpec
from megalith.train.preflight.fast_paths import check_graphs
from megalith.train.preflight.fitting import model_problems, task_problems
from megalith.train.preflight.layouts import check_layout
from megalith.train.preflight.metrics import Metric, name_metrics
from megalith.train.preflight.resume.changes import Changes, input_checksums
from megalith.train.preflight.resume.model import check_same_tokenizer
from megalith.train.preflight.settling import OpenedTask, SettledRun, expect_type
from megalith.train.preflight.suites import Suite

Evaluations = dict[Part, Sequence[Evaluation]]


def check_without_task(run: SettledRun, problems: Problems) -> None:
    """Notes why the task could not be opened, and the other mistakes that can be found without it."""
    config = run.config
    problems.extend(run.task_problems)
    with problems.noting():
        if run.resumed:
            check_same_tokenizer(Changes(config, run.resumed, input_checksums(config)))
    with problems.noting():
        if config.model and "data" not in config.plugins:
            # The layout does not depend on the vocabulary, which only the task knows.
            _check_layout(run, Blueprint(TransformerSpec(config.model.model_copy(update={"vocab_size": 1}))))


def check_model(run: SettledRun, opened: OpenedTask, problems: Problems) -> None:
    """Notes each way in which the task's model does not suit the layout or the other settings."""
    blueprint, task = opened.blueprint, opened.plugins.task
    with problems.noting():
        _check_layout(run, blueprint)
    with problems.noting():
        # These compare the model that the task has built with the one that the user asked for.
        asked = run.config.model_copy(update={"model": run.requested.model})
        raise_all(
            [*model_problems(asked, blueprint, run.devices.ranks), *task_problems(asked, task, opened.data)]
        )
    with problems.noting():
        check_graphs(run.config, blueprint)
    with problems.noting():
        _check_lora(run.config, blueprint, is_resumed=run.resumed is not None)


def _check_layout(run: SettledRun, blueprint: Blueprint) -> None:
    # A global batch size that the user left open must not rule out the layouts that the message suggests.
    batch = run.requested.batch.model_copy(update={"micro_size": run.config.batch.micro_size})
    check_layout(blueprint, run.config.parallel, batch, run.devices.ranks)


def _check_lora(config: RunConfig, blueprint: Blueprint, *, is_resumed: bool) -> None:
    """Raises if the settings have a lora section that the model cannot use."""
    if not config.lora:
        return
    if not blueprint.is_adapted:
        raise TrainError(
            f"{blueprint.spec.name} has no use for the lora section, which is for Megalith's own models."
        )
    needs_head = hasattr(blueprint.model, "token_head") and config.init_from and not is_resumed
    if needs_head and not getattr(starting_model(config).config(), "token_head_layers", True):
        raise TrainError(
            f"{config.init_from} (`init_from`) has no masked-token head, and LoRA would freeze a random one; "
            "remove the lora section."
        )


def open_evaluations(
    config: RunConfig, opened: OpenedTask, problems: Problems
) -> tuple[Evaluations, dict[Part, dict[str, Metric]]]:
    """Returns the task's evaluations and the metrics that they log, for validation and for the test."""
    evaluations: Evaluations = {part: [] for part in get_args(Part)}
    metrics: dict[Part, dict[str, Metric]] = {part: {} for part in evaluations}
    for part in evaluations:
        with problems.noting():
            evaluations[part] = _evaluations(opened.plugins.task, config, part)
            metrics[part] = name_metrics(config, part, evaluations[part], opened.blueprint.spec)
    return evaluations, metrics


def _evaluations(task: Task, config: RunConfig, part: Part) -> list[Evaluation]:
    """Returns the task's evaluations for validation or the test, checked and given the run's settings."""
    found = [] if 0 in config.validation.limits(part) else list(task.evaluations(part))
    for evaluation in found:
        expect_type(evaluation, Evaluation, task, "evaluations").settle(config, part)
    return found


def validation_digest(config: RunConfig, evaluations: Evaluations, suites: Sequence[Suite]) -> str | None:
    """Returns a text that changes with the validation data, or None if there is no such data.

    A suite counts only if it is monitored, so that others may come and go while the checkpoints keep their ranks.
    """
    monitored = [one for one in suites if config.checkpoint.monitor in map(one.logged_name, one.job.metrics)]
    return (
        "+".join([*(one.digest for one in evaluations["validation"]), *(one.digest for one in monitored)])
        or None
    )
