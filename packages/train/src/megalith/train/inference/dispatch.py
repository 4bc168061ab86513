"""What `test` and `predict` do alike: check the tasks' options, and choose a job and a device."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from megalith.train.config.registry import Command, CommandOption, flag_of, job_classes, task_options
from megalith.train.errors import TrainError, did_you_mean
from megalith.train.interfaces.offer import Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.model.transforms.precision import DTYPES


def choose_job(command: Command, model: OpenedModel, request: Any) -> tuple[Any, Offer]:
    """Asks every task's jobs for an offer, and returns the class that made the best, with its offer."""
    lacks_files = command == "test" and not request.files
    jobs = [job for job in job_classes(command) if not (lacks_files and job.reads_files)]
    offers = [(job, offer) for job in jobs if (offer := job.offer(model, request))]
    if not offers and lacks_files:
        raise TrainError("there is nothing to score; give --input a file.")
    if not offers:
        raise TrainError(
            f"{model.name} has no task's head that `megalith {command}` can use. Give it one first, as with "
            "`megalith train init_from=MODEL data.kind=classification data.train.files=train.csv`."
        )
    return max(offers, key=lambda entry: entry[1].match)


def refuse_unused(offer: Offer, options: Iterable[str], roles: Collection[str]) -> None:
    """Raises if the user gave an option, or a column's role, that the chosen job would ignore."""
    for name in options:
        if name not in offer.options:
            raise TrainError(f"{flag_of(name)} means nothing to {offer.description}; leave it out.")
    if roles and not offer.columns:
        raise TrainError(f"--column means nothing to {offer.description}; leave it out.")
    if unknown := sorted(set(roles) - set(offer.columns)):
        raise TrainError(
            f"{offer.description} reads no column {unknown[0]}; --column takes {', '.join(offer.columns)}."
        )


def given_task_options(command: Command, values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns those of these keywords that are set, checked. Raises a TypeError for one that no task declares."""
    declared = {option.name: option for option in task_options(command)}
    given = {}
    for name, value in values.items():
        if name not in declared:
            raise TypeError(f"unexpected keyword argument {name!r}.{did_you_mean(name, declared)}")
        option = declared[name]
        if value is None or (option.type is bool and not value):
            continue
        if not option.multiple:
            given[name] = _checked(option, value)
        elif entries := list(value) if isinstance(value, list | tuple) else [value]:
            given[name] = tuple(_checked(option, entry) for entry in entries)
    return given


def choose_dtype(name: str) -> torch.dtype:
    """Returns the type that --dtype names."""
    if name not in DTYPES:
        raise TrainError(f"--dtype is {name}; use one of {', '.join(DTYPES)}.")
    return DTYPES[name]


def choose_device(kind: str | None) -> torch.device:
    """Returns the device that --device names, or else a GPU if there is one."""
    if kind == "cuda" and not torch.cuda.is_available():
        raise TrainError("there is no GPU; give --device cpu.")
    return torch.device(kind or ("cuda" if torch.cuda.is_available() else "cpu"))


def _checked(option: CommandOption, value: Any) -> Any:
    if option.type is float and value != value:
        raise TrainError(f"{option.flag} is nan; give a number.")
    if option.minimum is not None and value < option.minimum:
        raise TrainError(f"{option.name} is {value}; give {option.minimum} or more.")
    return str(value) if isinstance(value, Path) else value
