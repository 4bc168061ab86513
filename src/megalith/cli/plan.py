"""`megalith plan`: lists the parallel layouts that fit some GPUs."""

from typing import Any

import click

from megalith.cli.settings import card_options, settings_command


@settings_command
@click.option("--gpus", type=click.IntRange(1, 1 << 17), metavar="N", required=True, help="GPUs in all.")
@card_options
def command(settings: tuple[str, ...], gpus: int, **cards: Any) -> None:
    """List the layouts that fit, best first, with the overrides to use. Needs no GPU and no data."""
    from megalith.train import plan

    click.echo(plan(settings, gpus, **{name: value for name, value in cards.items() if value}))
