"""`megalith train`."""

import json
import os

import click

from megalith.cli.settings import settings_command


@settings_command
def command(settings: tuple[str, ...]) -> None:
    """Train a model, or resume one. Prints the final loss and scores as one JSON object."""
    from megalith.train import train

    latest = train(settings)
    if os.environ.get("RANK", "0") == "0":
        results = {k: v for k, v in latest.items() if k in ("step", "loss") or k.startswith(("val", "test"))}
        click.echo(json.dumps(results))
