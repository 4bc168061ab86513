"""`megalith data`: inspects, verifies, merges and converts datasets, and shows a run's batches."""

import json
import sys
import tempfile
from typing import TYPE_CHECKING

import click

from megalith.cli.options import COUNT, SEED, local_path, tokenizer_options
from megalith.cli.settings import gpus_option, settings_command
from megalith.cli.terminal import visible

if TYPE_CHECKING:
    from megalith.tokenize import Tokenizer

_LENGTH = click.IntRange(1, 1 << 16)
_PROBABILITY = click.FloatRange(0, 1)


def _load_tokenizer(source: str, data: str) -> "Tokenizer":
    from megalith.tokenize import load_tokenizer

    return _as_recorded(load_tokenizer(source), data)


def _as_recorded(tokenizer: "Tokenizer", data: str) -> "Tokenizer":
    """Returns the tokenizer set to behave as it did when it made this dataset, if the dataset records that."""
    from megalith.indexed_data import tokenizer_records

    record = next(filter(None, tokenizer_records(data)), None)
    return tokenizer.as_recorded(record.fingerprint, record.behaviour) if record else tokenizer


@click.group(context_settings={"show_default": True})
def command() -> None:
    """Inspect, verify, merge and convert datasets, or show a batch."""


@command.command()
@click.argument("path")
@click.option(
    "--samples", type=click.IntRange(0, 10**6), help="Show the first N sequences or rows.", metavar="N"
)
@click.option(
    "--tokenizer", metavar="SOURCE", help="Show samples as text: a tokenizer's folder, hub name or file."
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
def inspect(path: str, samples: int | None, tokenizer: str | None, as_json: bool) -> None:
    """Describe PATH: a .bin/.idx prefix, an HDF5 shard or a folder of shards.

    The unigram entropy is the loss, in nats, of a model that knows only how common each token is.
    """
    from megalith.indexed_data import inspect_dataset

    decoder = _load_tokenizer(tokenizer, path) if tokenizer else None
    if samples is None:
        samples = 3 if decoder else 0
    facts = inspect_dataset(path, samples=samples, vocab_size=decoder.vocab_size if decoder else None)
    if decoder:
        facts["samples"] = [decoder.decode(ids) for ids in facts["samples"]]
    if as_json:
        click.echo(visible(json.dumps(facts, indent=2, ensure_ascii=False)))
        return
    shown = facts.pop("samples")
    for name, value in facts.items():
        style = {int: ",", float: ",.3f"}.get(type(value), "")
        click.echo(visible(f"{name.replace('_', ' '):<22}{'unknown' if value is None else value:{style}}"))
    for number, sample in enumerate(shown):
        click.echo(visible(f"\n[{number}] {sample}"))


@command.command()
@click.argument("path")
@click.option("--vocab-size", type=COUNT, help="Every id must be below this.")
@click.option(
    "--tokenizer",
    metavar="SOURCE",
    help="A tokenizer's folder, hub name or file, which must be the one that made the data.",
)
def verify(path: str, vocab_size: int | None, tokenizer: str | None) -> None:
    """Read all of PATH, a .bin/.idx prefix or HDF5 shards, and name the first fault."""
    from megalith.indexed_data import verify_dataset

    if tokenizer and vocab_size:
        raise click.UsageError("Give --vocab-size or --tokenizer, not both.")
    fingerprint = behaviour = None
    if tokenizer:
        loaded = _load_tokenizer(tokenizer, path)
        vocab_size, fingerprint, behaviour = loaded.vocab_size, loaded.fingerprint, loaded.behaviour
    count = verify_dataset(
        path, vocab_size=vocab_size, tokenizer_fingerprint=fingerprint, tokenizer_behaviour=behaviour
    )
    ids = (
        f", all below {vocab_size:,}."
        if vocab_size
        else ". To check the ids, add --vocab-size or --tokenizer."
    )
    click.echo(f"{path} is sound: {count:,} tokens{ids}")


@command.command()
@click.argument("prefixes", metavar="PREFIX...", nargs=-1, required=True)
@click.option("--output-prefix", metavar="PREFIX", required=True, help="Write PREFIX.bin and PREFIX.idx.")
def merge(prefixes: tuple[str, ...], output_prefix: str) -> None:
    """Join .bin/.idx datasets that were made with the same tokenizer, in the order given."""
    from megalith.indexed_data import merge_datasets

    merged = merge_datasets(prefixes, output_prefix)
    click.echo(f"{output_prefix}: {merged.num_documents:,} documents, {merged.num_tokens:,} tokens")


@settings_command
@click.option("--step", type=COUNT, metavar="N", required=True, help="The step, counting from 1.")
@click.option("--rows", type=COUNT, metavar="N", help="Show only the first N samples.")
@gpus_option
def batch(settings: tuple[str, ...], step: int, rows: int | None, gpus: int | None) -> None:
    """Show, decoded, the samples that one step of a run trains on."""
    from megalith.train import show_batch

    click.echo(show_batch(settings, step, rows=rows, gpus=gpus))


command.add_command(batch)


@command.command("to-hdf5")
@click.argument("prefix")
@click.option(
    "--output",
    metavar="FOLDER",
    callback=local_path,
    required=True,
    help="A new or empty folder for the shards.",
)
@tokenizer_options
@click.option("--seq-length", type=_LENGTH, default=512, help="Tokens in a row.")
@click.option("--max-predictions", type=_LENGTH, default=80, help="The most masked tokens in a row.")
@click.option("--masked-lm-prob", type=_PROBABILITY, default=0.15, help="The share of tokens to mask.")
@click.option("--short-seq-prob", type=_PROBABILITY, default=0.1, help="The share of rows made shorter.")
@click.option("--rows-per-shard", type=COUNT, default=100_000, help="Training holds two shards in memory.")
@click.option(
    "--passes", type=click.IntRange(1, 1000), default=1, help="Passes over the text, each masked differently."
)
@click.option("--seed", type=SEED, default=1234, help="Decides the order and the masks.")
def to_hdf5(
    prefix: str,
    output: str,
    tokenizer: "Tokenizer",
    seq_length: int,
    max_predictions: int,
    masked_lm_prob: float,
    short_seq_prob: float,
    rows_per_shard: int,
    passes: int,
    seed: int,
) -> None:
    """Turn the sentence-level dataset PREFIX into masked BERT rows in NVIDIA's HDF5 format.

    The sentence labels are for sentence order: both parts come from one document, and 1 means swapped.
    """
    from megalith import indexed_data

    dataset, tokenizer = indexed_data.IndexedDataset(prefix), _as_recorded(tokenizer, prefix)
    dataset.check_tokenizer(tokenizer.fingerprint, tokenizer.behaviour)
    vocabulary = indexed_data.Vocabulary(
        size=tokenizer.vocab_size,
        pad_id=0,  # The format's padding, whatever the tokenizer's.
        cls_id=tokenizer.cls_id,
        sep_id=tokenizer.sep_id,
        mask_id=tokenizer.mask_id,
        word_starts=tokenizer.word_starts(),
    )
    with tempfile.TemporaryDirectory() as cache_dir:
        rows = indexed_data.Concatenation(
            [
                indexed_data.BertSamples(
                    dataset,
                    range(dataset.num_documents),
                    num_samples=None,
                    seq_length=seq_length,
                    vocabulary=vocabulary,
                    masked_lm_prob=masked_lm_prob,
                    short_seq_prob=short_seq_prob,
                    max_predictions=max_predictions,
                    seed=seed + number,
                    cache_dir=cache_dir,
                )
                for number in range(passes)
            ]
        )
        with click.progressbar(length=len(rows), label="Writing rows", file=sys.stderr) as bar:
            shards = indexed_data.write_hdf5(
                rows,
                output,
                max_predictions=max_predictions,
                rows_per_shard=rows_per_shard,
                tokenizer_record=dataset.tokenizer_record,
                progress=bar.update,
            )
    click.echo(f"{output}: {len(rows):,} rows in {len(shards):,} shard{'s' if len(shards) > 1 else ''}")
