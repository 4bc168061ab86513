"""Makes the task, the optimizer and the callbacks that a run's settings name, or takes those that Python gave."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from megalith.train.config.run import RunConfig
from megalith.train.errors import Problems, TrainError
from megalith.train.interfaces.callback import Callback
from megalith.train.interfaces.importing import checked_options, find_class
from megalith.train.interfaces.optimizer import Optimizer
from megalith.train.interfaces.plugin import Plugin, kind_of
from megalith.train.interfaces.task import Task
from megalith.train.optim import APEX_OPTIMIZERS, OPTIMIZERS
from megalith.train.tasks import TASKS

P = TypeVar("P", bound=Plugin)


class Given(NamedTuple):
    """The objects that were passed to `train` or `check`."""

    task: Task | None = None
    optimizer: Optimizer | None = None
    callbacks: Sequence[Callback] = ()

    def kinds(self) -> dict[str, str]:
        """The native fields that they stand for. Raises unless each is what it should be."""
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
    task: Task
    optimizer: Optimizer
    callbacks: list[Callback]


def make_plugins(config: RunConfig, given: Given) -> tuple[RunConfig, Plugins]:
    """The config comes back with every option filled in, so that a resume notices a changed default."""
    problems, made = Problems(), dict[str, Any]()
    if config.duration.patience:
        config = _exporting_best(config)
    for key, section in config.plugins.items():
        base, passed = {"data": (Task, given.task), "optimizer": (Optimizer, given.optimizer)}.get(
            key, (Callback, None)
        )
        with problems.noting():
            values = section.model_extra or {}
            kind = type(passed) if passed is not None else find_class(key, section.kind, base, config)
            if taken := sorted(kind.Options.model_fields.keys() & type(section).model_fields.keys()):
                raise TrainError(
                    f"{kind.__name__} has an option {taken[0]}, but {key}.{taken[0]} is the trainer's; rename it."
                )
            made[key] = _make(key, kind, values, passed)
    problems.raise_any()

    sections = {
        key: section.model_copy(update=made[key].options.model_dump(mode="json"))
        for key, section in config.plugins.items()
    }
    named = [key for key in sections if key.startswith("callbacks.")]
    callbacks = [sections.pop(key) for key in named]
    optimizers = OPTIMIZERS | (APEX_OPTIMIZERS if config.hardware.kernels == "apex" else {})
    return config.model_copy(update={**sections, "callbacks": callbacks}), Plugins(
        made["data"] if "data" in made else TASKS[config.data.kind](),
        made["optimizer"] if "optimizer" in made else optimizers[config.optimizer.kind](),
        [*(made[key] for key in named), *given.callbacks],
    )


def _exporting_best(config: RunConfig) -> RunConfig:
    """A run that stops early has gone past its best weights. Only settings that say so get the last ones."""
    checkpoint = config.checkpoint
    if checkpoint.export_best is not None:
        return config
    if not (checkpoint.enabled and checkpoint.keep):
        raise TrainError(
            "`duration.patience` keeps the best model, which needs `checkpoint.enabled`, and `checkpoint.keep` not 0. "
            "For the last model instead, add `checkpoint.export_best`=false."
        )
    return config.model_copy(update={"checkpoint": checkpoint.model_copy(update={"export_best": True})})


def _make(section: str, kind: type[P], values: Mapping[str, Any], passed: P | None) -> P:
    """An object that was passed is copied, so that it can serve another run. The settings override its options."""
    options = checked_options(section, kind, (dict(passed.options) if passed else {}) | dict(values))
    plugin = copy.copy(passed) if passed else kind(**dict(options))
    plugin.options = options
    return plugin
