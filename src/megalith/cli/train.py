"""`megalith train`."""

import json

import click

from megalith.cli.settings import settings_command


@settings_command
def command(settings: tuple[str, ...]) -> None:
    """Train a model, or resume one. Prints the final loss and scores as one JSON object."""
    from megalith.train import train
    from megalith.train.api import is_first_process

    latest = train(settings)
    if is_first_process():
        results = {k: v for k, v in latest.items() if k in ("step", "loss") or k.startswith(("val", "test"))}
        click.echo(json.dumps(results))
    if "signal" in latest:
        raise SystemExit(128 + latest["signal"])
