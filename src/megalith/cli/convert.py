"""`megalith convert`: writes a model in another format."""

from typing import Any

import click


@click.command()
@click.argument("source")
@click.argument("destination")
@click.option(
    "--to",
    type=click.Choice(["megalith", "hf", "nemo", "peft"]),
    help="hf is a folder that transformers loads, and peft a LoRA run's adapter alone.  "
    "[default: nemo for a .nemo name, or else megalith]",
)
@click.option(
    "--dtype", type=click.Choice(["fp32", "bf16", "fp16"]), help="The weights' type.  [default: the source's]"
)
@click.option(
    "--hparams", metavar="FILE", help="The hparams.yaml of a checkpoint, in place of its own settings."
)
@click.option(
    "--tokenizer", metavar="SOURCE", help="A folder, file or Hugging Face name, in place of the model's own."
)
@click.option(
    "--base",
    metavar="MODEL",
    help="With --to peft: where the model that the run started from is now.  [default: the run's init_from]",
)
def command(source: str, destination: str, **options: Any) -> None:
    """Write a model, with its tokenizer, in another format.

    SOURCE is a run folder, a checkpoint or an export; a Hugging Face name, folder or adapter; a .nemo archive;
    a Lightning .ckpt; or a Megatron-LM checkpoint folder. It may be split over any number of ranks.
    DESTINATION must be new. Any weight that is left out is named. Optimizer state and data position are not
    carried over.
    """
    from megalith.train import convert

    convert(source, destination, **options)
    click.echo(f"Wrote {destination}.", err=True)
