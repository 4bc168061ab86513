"""`megalith report`: writes one HTML page of runs' curves."""

import click

from megalith.cli.options import local_path


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--output",
    "-o",
    callback=local_path,
    type=click.Path(dir_okay=False, allow_dash=True),
    default="report.html",
    show_default=True,
    help="The page to write; - is standard output.",
)
def command(runs: tuple[str, ...], output: str) -> None:
    """Write one HTML page with the curves of these runs or sweeps overlaid, and how their settings differ."""
    from megalith.train import open_output, report

    page = report(runs).encode(errors="backslashreplace")
    if output == "-":
        click.echo(page, nl=False)
        return
    with open_output(output, runs, lambda head: b"<h1>Megalith report</h1>" in head) as file:
        file.write(page)
    click.echo(f"Wrote {output}")
