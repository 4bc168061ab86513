"""What the commands that take a run's SETTINGS share."""

import inspect
from collections.abc import Callable

import click

_HELP = """

\b
SETTINGS is one of:
  FILE.yaml [key=value ...]   a native or NeMo 1.x file, and overrides
  NAME [key=value ...]        a shipped config, such as gpt-small-fast
  --flag value ...            Megatron's flags

megalith.<field>=value sets a native field in either. See `megalith explain`.
"""


gpus_option = click.option(
    "--gpus",
    type=click.IntRange(1, 1 << 17),
    metavar="N",
    help="The GPUs of the whole job, where the settings leave that to a launcher.",
)


def card_options(function: Callable[..., None]) -> Callable[..., None]:
    """Adds --gpu-memory and --gpus-per-node."""
    memory = click.option(
        "--gpu-memory",
        type=click.FloatRange(0, min_open=True),
        metavar="GB",
        help="Memory of one GPU, as on its data sheet.  [default: 80; for check, this machine's if it has one]",
    )
    per_node = click.option(
        "--gpus-per-node", type=click.IntRange(1, 4096), metavar="N", help="GPUs in a machine.  [default: 8]"
    )
    return memory(per_node(function))


def settings_command(function: Callable[..., None]) -> click.Command:
    """Makes a command that gets, as `settings`, every word that is none of its own options, untouched."""
    argument = click.argument("settings", nargs=-1, type=click.UNPROCESSED)
    decorator = click.command(
        help=f"{inspect.getdoc(function)}{_HELP}",
        no_args_is_help=True,
        context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]},
    )
    return decorator(argument(function))
