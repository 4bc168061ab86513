"""`megalith doctor`: checks the machines that a job would run on."""

from pathlib import Path

import click

from megalith.cli.terminal import visible


@click.command()
@click.argument("folder", required=False, type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--devices", type=click.IntRange(1, 4096), metavar="N", help="Ranks on each node.  [default: every GPU]"
)
@click.option(
    "--nodes", type=click.IntRange(1, 1 << 16), default=1, metavar="N", help="Machines, if no launcher says."
)
@click.option(
    "--timeout",
    type=click.IntRange(1, 86400),
    default=40,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for the other ranks.",
)
def command(folder: Path | None, devices: int | None, nodes: int, timeout: int) -> None:
    """Check the cards, the compiler, the ranks' links, and that all ranks share FOLDER.

    Start it as you would start `megalith train`: alone, or under srun, mpirun or torchrun. Exits 2 on a failure.
    """
    from megalith.train import doctor

    diagnosis = doctor(folder, devices=devices, nodes=nodes, timeout=timeout)
    if diagnosis.is_mine_to_show:
        click.echo(visible(diagnosis.text))
    if diagnosis.failures:
        raise SystemExit(2)
