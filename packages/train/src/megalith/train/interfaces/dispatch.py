"""Checks the tasks' options and chooses a job, for `test`, `predict` and a run's validation suites."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from megalith.indexed_data import find_files
from megalith.train.config.registry import Command, CommandOption, flag_of, job_classes, task_options
from megalith.train.errors import TrainError, did_you_mean
from megalith.train.interfaces.offer import Offer
from megalith.train.interfaces.opened_model import OpenedModel
from megalith.train.interfaces.test_job import TestJob, TestRequest, indexed_prefix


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


def with_files_found(request: TestRequest) -> TestRequest:
    """Returns the request with each glob pattern replaced by its files."""
    files: list[str] = []
    for name in request.files:
        files += [name] if indexed_prefix(name) else map(str, find_files(name))
    return replace(request, files=files)


def make_test_job(model: OpenedModel, request: TestRequest) -> TestJob:
    """Returns the job that suits the model and the request best, once it has read and checked its files."""
    job_class, offer = choose_job("test", model, request)
    refuse_unused(offer, request.given_options(), request.columns)
    return job_class(model, request)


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


def _checked(option: CommandOption, value: Any) -> Any:
    """Returns an option's value, with a path as a string. Raises for nan, or a value below the minimum."""
    if option.type is float and value != value:
        raise TrainError(f"{option.flag} is nan; give a number.")
    if option.minimum is not None and value < option.minimum:
        raise TrainError(f"{option.name} is {value}; give {option.minimum} or more.")
    return str(value) if isinstance(value, Path) else value
