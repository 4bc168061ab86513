"""Turns the options that tasks declare for `test` and `predict` into click's."""

from collections.abc import Callable
from typing import Any, Literal

import click

from megalith.train import task_options

_Command = Callable[..., Any]

_LARGEST_INTEGER = 1 << 24


def with_task_options(name: Literal["test", "predict"]) -> Callable[[_Command], _Command]:
    """Returns a decorator that adds every task's options for that command."""

    def add_options(command: _Command) -> _Command:
        """Adds a click option to the command for each option that a task declares."""
        for option in reversed(task_options(name)):
            if option.type is bool:
                kind: dict[str, Any] = {"is_flag": True}
            else:
                value_type = (
                    click.IntRange(option.minimum, _LARGEST_INTEGER) if option.type is int else option.type
                )
                kind = {"type": value_type, "metavar": option.metavar, "multiple": option.multiple}
            command = click.option(option.flag, option.name, help=option.help, **kind)(command)
        return command

    return add_options
