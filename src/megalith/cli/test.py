"""`megalith test`: runs a model on data, and prints its scores."""

import json
import sys
from typing import Any

import click

from megalith.cli.options import ListCommand, local_path
from megalith.cli.progress import show_progress
from megalith.cli.task_options import with_task_options

_LENGTH = click.IntRange(1, 1 << 24)


def _columns_by_role(entries: tuple[str, ...]) -> dict[str, str]:
    """Parses --column's entries of the form role=name."""
    if odd := [entry for entry in entries if not all(entry.partition("="))]:
        raise click.UsageError(f"--column {odd[0]} does not say what it holds; write it like label=category.")
    return dict(entry.split("=", 1) for entry in entries)


@click.command(cls=ListCommand)
@click.argument("model")
@click.option("--input", "inputs", metavar="FILE...", multiple=True, help="The files, scored as one set.")
@click.option(
    "--references",
    metavar="FILE...",
    multiple=True,
    help="Targets or tags, line for line, if the inputs lack them.",
)
@click.option(
    "--column",
    metavar="ROLE=NAME",
    multiple=True,
    help="Names a column, as in label=category, label=-1 or ignore=A,B.",
)
@click.option("--header/--no-header", default=None, help="Whether CSV and TSV files name their columns.")
@click.option(
    "--metric", metavar="NAME", help="A metric of `megalith eval`; for a GPT, perplexity or last_word."
)
@click.option(
    "--average",
    type=click.Choice(["micro", "macro", "weighted", "binary"]),
    help="How a metric averages over classes.",
)
@click.option(
    "--positive-class", metavar="LABEL", help="The class that binary_f1 scores.  [default: the second of two]"
)
@click.option(
    "--language", metavar="CODE", help="The answers' language, for squad.  [default: by each answer's script]"
)
@click.option(
    "--predictions", metavar="FILE", callback=local_path, help="Write a JSON line for each example, in order."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
@click.option("--max-length", type=_LENGTH, help="The most tokens of an example.  [default: as in training]")
@click.option("--max-new-tokens", type=_LENGTH, help="Where decoding stops.  [default: as in training]")
@click.option("--stride", type=_LENGTH, help="Tokens from one window's start to the next.")
@with_task_options("test")
@click.option("--tokenizer", metavar="SOURCE", help="The tokenizer of a model that has none.")
@click.option(
    "--hparams", metavar="FILE", help="The hparams.yaml of a checkpoint, in place of its own settings."
)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="[default: a GPU if there is one]")
@click.option(
    "--devices", type=click.IntRange(1, 4096), default=1, help="GPUs or CPU ranks that share the work."
)
@click.option("--dtype", type=click.Choice(["fp32", "bf16", "fp16"]), default="fp32", show_default=True)
@click.option("--batch-size", type=_LENGTH, help="Rows at once.  [default: what suits their length]")
def command(
    model: str, inputs: tuple[str, ...], column: tuple[str, ...], as_json: bool, **options: Any
) -> None:
    """Run a model on data and score it, without training.

    The model's head decides the job: classes or numbers, tags, or answers to questions. A T5 is scored on pairs.
    A GPT gets its perplexity on text or an indexed dataset, its loss on the answers of chats, and its accuracy on
    multiple choice.

    \b
      megalith test runs/classifier --input test.csv --column label=category
      megalith test distilbert/distilgpt2 --input book.txt --window 1024 --stride 512
      megalith test distilbert/distilgpt2 --input lambada.jsonl --metric last_word
      megalith test runs/gpt --input arc.jsonl --shots 5 --examples arc_train.jsonl
      megalith test runs/gpt --lm-eval piqa hellaswag
    """
    from megalith.train import evaluate

    columns = _columns_by_role(column)
    with show_progress("Testing", "rows") as report:
        scores = evaluate(model, inputs, columns=columns, progress=report, owns_process=True, **options)
    if not _is_first_process():
        return
    if as_json:
        click.echo(json.dumps(scores))
        return
    per_class: Any = scores.pop("per_class", None)
    width = max(map(len, scores))
    for name, value in scores.items():
        click.echo(
            f"{name:<{width}}  {value:,}" if isinstance(value, int) else f"{name:<{width}}  {value:.4f}"
        )
    if per_class:
        from megalith.eval import render_classes

        click.echo(f"\n{render_classes(per_class)}")


def _is_first_process() -> bool:
    """Returns whether this process should print. It avoids a slow import, which any job of several ranks has made."""
    parallel = sys.modules.get("megalith.parallel")
    return parallel is None or parallel.is_first_process()
