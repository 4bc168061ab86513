"""`megalith train`: trains a model, or each combination of a sweep."""

import json

import click

from megalith.cli.settings import settings_command


@settings_command
@click.option(
    "--multirun",
    is_flag=True,
    help="Train each combination of overrides like optimizer.lr=1e-3,3e-3 in a folder inside run_dir; print a table.",
)
def command(settings: tuple[str, ...], multirun: bool) -> None:
    """Train a model, or resume one. Prints the exported model's loss and scores as one JSON object."""
    # Hydra's short form is not declared, since click would then look for it inside every word with one dash.
    if multirun or "-m" in settings:
        _sweep([word for word in settings if word != "-m"])
    else:
        _train(settings)


def _train(settings: tuple[str, ...]) -> None:
    """Trains one run, and prints its results as JSON. A run that a signal stopped exits with 128 + its number."""
    from megalith.train import train

    try:
        latest = train(settings, owns_process=True)
    except RuntimeError as error:
        from megalith.parallel import RankError

        if isinstance(error, RankError):
            # It has the rank's own traceback, and the launcher's would bury that.
            raise click.ClickException(str(error)) from error
        raise
    from megalith.parallel import is_first_process

    if is_first_process():
        shown = ("step", "last_step", "loss")
        results = {k: v for k, v in latest.items() if k in shown or k.startswith(("val", "test"))}
        click.echo(json.dumps(results))
    if "signal" in latest:
        raise SystemExit(128 + latest["signal"])


def _sweep(settings: list[str]) -> None:
    """Trains every run of a sweep and prints their results. Raises if none has finished."""
    from megalith.train import TrainError, sweep

    result = sweep(settings, owns_process=True)
    click.echo(str(result))
    if result.signal:
        raise SystemExit(128 + result.signal)
    if all(outcome.problem for outcome in result.outcomes.values()):
        raise TrainError("no run of the sweep has finished; the warnings above say why.")
