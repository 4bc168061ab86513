"""`megalith check`: finds a run's mistakes, and describes the run."""

from typing import Any

import click

from megalith.cli.settings import card_options, gpus_option, settings_command
from megalith.cli.terminal import visible


@settings_command
@gpus_option
@card_options
@click.option(
    "--build-indices", is_flag=True, help="Also build the sample indices, so that the job need not."
)
def command(settings: tuple[str, ...], **options: Any) -> None:
    """Find a run's mistakes, and describe its model, data and learning rate. Needs no GPU."""
    from megalith.train import check

    click.echo(visible(check(settings, **options)))
