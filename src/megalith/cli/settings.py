"""Commands that take SETTINGS pass every word on untouched."""

import inspect
from collections.abc import Callable

import click

_HELP = """

\b
SETTINGS is one of:
  FILE.yaml [key=value ...]   a native or NeMo 1.x file, and overrides
  --flag value ...            Megatron's flags

megalith.<field>=value sets a native field in either. See `megalith explain`.
"""


gpus_option = click.option(
    "--gpus",
    type=click.IntRange(min=1),
    metavar="N",
    help="The GPUs of the whole job, where the settings leave that to a launcher.",
)


def settings_command(function: Callable[..., None]) -> click.Command:
    argument = click.argument("settings", nargs=-1, type=click.UNPROCESSED)
    decorator = click.command(
        help=f"{inspect.getdoc(function)}{_HELP}",
        no_args_is_help=True,
        context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
    )
    return decorator(argument(function))
