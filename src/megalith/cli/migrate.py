"""`megalith migrate`: prints NeMo or Megatron settings in the native format."""

import click

from megalith.cli.settings import settings_command


@settings_command
def command(settings: tuple[str, ...]) -> None:
    """Print the same run in the native format."""
    from megalith.train import migrate

    click.echo(migrate(settings), nl=False)
