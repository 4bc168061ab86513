"""`megalith plan`."""

import click

from megalith.cli.settings import settings_command


@settings_command
@click.option("--gpus", type=click.IntRange(1, 1 << 17), metavar="N", required=True, help="GPUs in all.")
@click.option(
    "--gpu-memory",
    type=click.FloatRange(0, min_open=True),
    default=80,
    show_default=True,
    metavar="GB",
    help="Memory of one GPU, as on its data sheet.",
)
@click.option(
    "--gpus-per-node",
    type=click.IntRange(min=1),
    default=8,
    show_default=True,
    metavar="N",
    help="GPUs in a machine.",
)
def command(settings: tuple[str, ...], gpus: int, gpu_memory: float, gpus_per_node: int) -> None:
    """List the layouts that fit, best first, with the overrides to use. Needs no GPU and no data."""
    from megalith.train import plan

    click.echo(plan(settings, gpus, gpu_memory=gpu_memory, gpus_per_node=gpus_per_node))
