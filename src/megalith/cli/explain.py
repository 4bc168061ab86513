"""`megalith explain`: says what a setting does."""

import click


@click.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("key", required=False)
@click.option("--all", "everything", is_flag=True, help="Print every option, as Markdown.")
def command(key: str | None, everything: bool) -> None:
    """Say what KEY does here, and how else it is spelt.

    KEY is a native field, a NeMo key (whole, or only its last part) or a Megatron flag.
    """
    from megalith.train import explain, options_page

    if everything == bool(key):
        raise click.UsageError("Give one KEY, such as reset_lr or --split, or else --all.")
    click.echo(explain(key) if key else options_page().rstrip())
