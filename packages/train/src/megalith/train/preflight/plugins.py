"""Makes the task, the optimizer and the callbacks that a run's settings name, or takes those that Python gave."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

from megalith.train.config.registry import task_class
from megalith.train.config.run import RunConfig
from megalith.train.config.section import PluginSection
from megalith.train.errors import Problems, TrainError
from megalith.train.interfaces.callback import Callback
from megalith.train.interfaces.importing import checked_options, find_class
from megalith.train.interfaces.optimizer import Optimizer
from megalith.train.interfaces.plugin import Plugin, kind_of
from megalith.train.interfaces.task import Task
from megalith.train.optim import APEX_OPTIMIZERS, OPTIMIZERS


class Given(NamedTuple):
    """The objects that were passed to `train` or `check`."""

    task: Task | None = None
    optimizer: Optimizer | None = None
    callbacks: Sequence[Callback] = ()

    def kinds(self) -> dict[str, str]:
        """Returns the `kind` fields that the task and the optimizer stand for. Raises for an object of a wrong type."""
        wanted = [
            (self.task, Task),
            (self.optimizer, Optimizer),
            *((one, Callback) for one in self.callbacks),
        ]
        for given, base in wanted:
            if given is not None and not isinstance(given, base):
                raise TrainError(f"{given!r} is no instance of a subclass of megalith.train.{base.__name__}.")
        sections = {"data.kind": self.task, "optimizer.kind": self.optimizer}
        return {field: kind_of(given) for field, given in sections.items() if given is not None}


class Plugins(NamedTuple):
    """A run's task, optimizer and callbacks, whether they are built in or the user's own."""

    task: Task
    optimizer: Optimizer
    callbacks: list[Callback]


def make_plugins(config: RunConfig, given: Given) -> tuple[RunConfig, Plugins]:
    """Returns the run's plug-ins, and the config with all their options, so that a resume notices a changed default."""
    if config.duration.patience:
        config = _exporting_best(config)
    problems, made = Problems(), dict[str, Any]()
    for key, section in config.plugins.items():
        with problems.noting():
            made[key] = _make_plugin(key, section, config, given)
    problems.raise_any()

    sections = {
        key: section.model_copy(update=made[key].options.model_dump(mode="json"))
        for key, section in config.plugins.items()
    }
    callback_keys = [key for key in sections if key.startswith("callbacks.")]
    callback_sections = [sections.pop(key) for key in callback_keys]
    optimizers = OPTIMIZERS | (APEX_OPTIMIZERS if config.hardware.kernels == "apex" else {})
    plugins = Plugins(
        task=made["data"] if "data" in made else task_class(config.data.kind)(),
        optimizer=made["optimizer"] if "optimizer" in made else optimizers[config.optimizer.kind](),
        callbacks=[*(made[key] for key in callback_keys), *given.callbacks],
    )
    return config.model_copy(update={**sections, "callbacks": callback_sections}), plugins


def _exporting_best(config: RunConfig) -> RunConfig:
    """Turns `checkpoint.export_best` on unless it is set, since a run that stops early has passed its best weights."""
    checkpoint = config.checkpoint
    if checkpoint.export_best is not None:
        return config
    if not (checkpoint.enabled and checkpoint.keep):
        raise TrainError(
            "`duration.patience` keeps the best model, which needs `checkpoint.enabled`, and `checkpoint.keep` not 0. "
            "For the last model instead, add `checkpoint.export_best`=false."
        )
    return config.model_copy(update={"checkpoint": checkpoint.model_copy(update={"export_best": True})})


def _make_plugin(key: str, section: PluginSection, config: RunConfig, given: Given) -> Plugin:
    """Returns the plug-in of one section of the settings.

    An object that was passed for it is copied, so that it can serve another run. The settings override its options.
    """
    bases: dict[str, type[Plugin]] = {"data": Task, "optimizer": Optimizer}
    passed = {"data": given.task, "optimizer": given.optimizer}.get(key)
    cls = find_class(key, section.kind, bases.get(key, Callback), config) if passed is None else type(passed)
    if taken := sorted(cls.Options.model_fields.keys() & type(section).model_fields.keys()):
        raise TrainError(
            f"{cls.__name__} has an option {taken[0]}, but {key}.{taken[0]} is the trainer's; rename it."
        )
    own_options = {} if passed is None else dict(passed.options)
    options = checked_options(key, cls, own_options | (section.model_extra or {}))
    plugin = cls(**dict(options)) if passed is None else copy.copy(passed)
    plugin.options = options
    return plugin
