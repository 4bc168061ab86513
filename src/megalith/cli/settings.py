"""Commands that take SETTINGS pass every word on untouched."""

from collections.abc import Callable

import click

_HELP = """

\b
SETTINGS is one of:
  FILE.yaml [key=value ...]   a native or NeMo 1.x file, and overrides
  --flag value ...            Megatron's flags

megalith.<field>=value sets a native field in either. See `megalith explain`.
"""


def settings_command(function: Callable[[tuple[str, ...]], None]) -> click.Command:
    argument = click.argument("settings", nargs=-1, type=click.UNPROCESSED)
    decorator = click.command(
        help=f"{function.__doc__}{_HELP}",
        no_args_is_help=True,
        context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
    )
    return decorator(argument(function))
