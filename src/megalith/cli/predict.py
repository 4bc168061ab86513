"""`megalith predict`: writes a trained model's prediction for each input."""

import io
import re
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import fields
from itertools import cycle
from pathlib import Path
from typing import Any

import click

from megalith.cli.options import COUNT, SEED, local_path
from megalith.cli.progress import show_progress
from megalith.cli.task_options import with_task_options
from megalith.cli.terminal import echo_text

# A row that this command wrote. One with a label comes from a validation or a test, and must not be replaced.
_OWN_ROW = re.compile(
    rb'\{"input": ("([^"\\]|\\.)*+"|\[.*\]), "(pred|input_pair|embedding)": (?!.*, "label": ).*\}\n'
)


@click.command()
@click.argument("model")
@click.option(
    "--input", "input_file", metavar="FILE", help="One input a line, or a table; - is standard input."
)
@click.option(
    "--column",
    metavar="[ROLE=]NAME",
    multiple=True,
    help="The table's column of inputs, or such as text_pair=answer or ignore=A,B.  [default: as in training]",
)
@click.option("--header/--no-header", default=None, help="Whether a CSV or TSV file names its columns.")
@click.option(
    "--text", "texts", multiple=True, help="One input, whose prediction is printed as plain text. Repeatable."
)
@click.option(
    "--pair",
    "--context",
    "pairs",
    multiple=True,
    help="The second text, or a question's context: one, or one for each.",
)
@with_task_options("predict")
@click.option(
    "--output",
    callback=local_path,
    metavar="FILE",
    default="-",
    help="Where the JSON lines go; for vectors also a .npy or .parquet file.  [default: standard output]",
)
@click.option(
    "--tokenizer",
    metavar="SOURCE",
    help="The tokenizer of a model that has none, such as one trained on HDF5 shards.",
)
@click.option(
    "--hparams", metavar="FILE", help="The hparams.yaml of a checkpoint, in place of its own settings."
)
@click.option(
    "--max-new-tokens",
    type=click.IntRange(1, 1 << 20),
    help="The most tokens to write.  [default: fine-tuning's length; else 2048 for a chat, 512 for a T5, 128]",
)
@click.option(
    "--beams", type=click.IntRange(1, 1024), default=1, help="Above 1, use beam search with this many beams."
)
@click.option(
    "--temperature", type=click.FloatRange(0), default=0.0, help="Above 0, sample at this temperature."
)
@click.option(
    "--top-k",
    type=click.IntRange(0, 1 << 24),
    default=0,
    help="Sample from the likeliest K tokens; or give the probabilities of the K likeliest classes.",
)
@click.option(
    "--top-p",
    type=click.FloatRange(0, 1, min_open=True),
    default=1.0,
    help="Sample from the likeliest tokens that add up to this probability.",
)
@click.option("--seed", type=SEED, default=0, help="The seed for sampling.")
@click.option(
    "--stop", metavar="TEXT", multiple=True, help="End each prediction before this text. Repeatable."
)
@click.option("--logprobs", is_flag=True, help="Add each new token's log-probability, and their sum.")
@click.option(
    "--batch-size", type=COUNT, help="Rows at once.  [default: what suits the device and their length]"
)
@click.option("--dtype", type=click.Choice(["fp32", "bf16", "fp16"]), default="fp32", show_default=True)
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="[default: a GPU if there is one]")
def command(
    model: str,
    input_file: str | None,
    column: tuple[str, ...],
    header: bool | None,
    texts: tuple[str, ...],
    pairs: tuple[str, ...],
    output: str,
    tokenizer: str | None,
    hparams: str | None,
    batch_size: int | None,
    device: str | None,
    dtype: str,
    **options: Any,
) -> None:
    """Answer inputs with T5, continue them or chat with GPT, fill their [MASK]s with BERT, or label them with a head.

    MODEL is a run folder, a checkpoint or an export; a Hugging Face name or folder; a .nemo archive;
    a Lightning .ckpt; or a Megatron-LM checkpoint folder.
    Writes one JSON line, with `input` and `pred`, for each input, in order. One that a limit cut short also
    has `truncated`, unless you set that limit. A chat's `reasoning` is kept apart from its answer.
    """
    from megalith.train import Decoding, Predictor, input_files, open_output

    if bool(texts) == (input_file is not None):
        raise click.UsageError("Give either --input FILE or --text TEXT.")
    if input_file is None and (column or header is not None):
        raise click.UsageError(f"--{'column' if column else 'header'} needs a table as --input.")
    if pairs and (not texts or len(pairs) not in (1, len(texts))):
        raise click.UsageError("--pair goes with --text: give one for all, or one for each.")
    columns = {role: name for role, _, name in (entry.rpartition("=") for entry in column)}
    # The options that remain after these are the tasks' own.
    decoding = Decoding(**{field.name: options.pop(field.name) for field in fields(Decoding)})
    sources = ["/dev/stdin" if input_file == "-" else input_file, model, tokenizer, hparams]
    sources += input_files("predict", options)
    # The output is opened first, so that a bad path fails before the work.
    with nullcontext() if output == "-" else open_output(output, sources, _is_earlier_output) as file:
        predictor = Predictor(
            model, hparams=hparams, tokenizer=tokenizer, device=device, dtype=dtype, owns_process=True
        )
        inputs: Sequence[Any] = list(zip(texts, cycle(pairs))) if pairs else texts
        if input_file is not None:
            inputs = predictor.read(input_file, columns=columns, header=header, **options)
        if texts and file is None and not decoding.logprobs:
            with show_progress("Predicting", "rows") as report:
                rows = predictor.rows(inputs, decoding, batch_size=batch_size, progress=report, **options)
            for line in predictor.lines(rows, **options):
                echo_text(line)
            return
        # On a terminal, the rows wait until the progress bar has gone.
        stdout, held = sys.stdout.buffer, io.BytesIO()
        target = file or (held if stdout.isatty() else stdout)
        with show_progress("Predicting", "rows") as report:
            predictor.write(
                inputs,
                target,
                decoding,
                suffix=Path(output).suffix,
                batch_size=batch_size,
                progress=report,
                **options,
            )
        click.echo(held.getvalue(), stdout, nl=False)


def _is_earlier_output(head: bytes) -> bool:
    return bool(_OWN_ROW.match(head))
