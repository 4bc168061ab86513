"""`megalith preprocess`: turns text into a .bin/.idx dataset."""

import functools
import logging
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from megalith.cli.options import ListCommand, allow_special_option, corpus_options, tokenizer_options
from megalith.cli.progress import show_progress

if TYPE_CHECKING:
    from megalith.tokenize import Tokenizer

logger = logging.getLogger(__name__)


def _foreign(*flags: str, reason: str, refused: bool = False, **settings: Any) -> Callable[[Any], Any]:
    """Returns a hidden option of Megatron's or NeMo's script, which gives a warning or an error with the reason."""

    def answer(ctx: click.Context, param: click.Parameter, value: object) -> None:
        """Refuses the flag, or warns that it has no effect, if it is given."""
        if value and refused:
            raise click.UsageError(f"{flags[0]} is not supported: {reason}.")
        if value:
            logger.warning("%s has no effect: %s.", flags[0], reason)

    return click.option(*flags, hidden=True, expose_value=False, callback=answer, **settings)


@click.command(cls=ListCommand)
@corpus_options
@click.option(
    "--output-prefix",
    metavar="PREFIX",
    required=True,
    help="Writes PREFIX_KEY_document.bin and .idx for each key, or PREFIX_KEY_sentence.bin and .idx.",
)
@tokenizer_options
@click.option(
    "--append-eod", is_flag=True, help="End each document with the end-of-document token (for GPT)."
)
@click.option("--split-sentences", is_flag=True, help="Store each sentence as a sequence (for BERT and T5).")
@click.option(
    "--language",
    "--lang",
    metavar="LANGUAGE",
    help="The language of the sentences: a code such as de, or a name such as german.  [default: en]",
)
@click.option(
    "--keep-newlines",
    is_flag=True,
    help="Store line breaks with the sentence before them, not the one after.",
)
@allow_special_option
@click.option("--dedup", is_flag=True, help="Keep only the first of documents with the same text.")
@click.option(
    "--workers",
    type=click.IntRange(1, 1024),
    help="Processes to use on each rank.  [default: one a core, up to 16]",
)
@click.option(
    "--alone", is_flag=True, help="Do all the work in this process, although a launcher started several."
)
@click.option(
    "--progress-interval",
    type=click.FloatRange(min=0),
    default=10,
    metavar="SECONDS",
    help="Time between progress lines when standard error is not a terminal.  [default: 10]",
)
@click.option(
    "--dataset-impl",
    type=click.Choice(["mmap", "lazy", "cached"]),
    default="mmap",
    help="mmap is always written; training reads it whichever is named.",
)
@_foreign("--find-optimal-num-workers", is_flag=True, reason="--workers defaults to one a core")
@_foreign("--workers-to-check", multiple=True, reason="--workers defaults to one a core")
@_foreign("--max-documents", reason="it only limits Megatron's search for a number of workers")
@_foreign("--delimiter", "--chunk_stride_size", reason="only NeMo's tabular and retrieval formats read it")
@_foreign("--retrieval-db", is_flag=True, refused=True, reason="there is no retrieval model")
@_foreign("--trust-remote-code", is_flag=True, reason="a tokenizer's own code is never run")
@_foreign(
    "--use-gigatoken",
    "--legacy-tokenizer",
    "--tokenizer-hf-no-use-fast",
    "--use-fast",
    is_flag=True,
    reason="the fastest exact encoder is always used",
)
@_foreign(
    "--tokenizer-hf-no-include-special-tokens",
    is_flag=True,
    reason="only --append-eod adds a token to a text",
)
@_foreign("--log-interval", reason="progress is reported by time; see --progress-interval")
@_foreign("--chunk-size", "--chunk_size", reason="work is shared out by the length of the text")
@_foreign("--partitions", reason="the workers share one stream of documents")
@_foreign("--keep-sequential-samples", is_flag=True, reason="documents always keep their order")
@_foreign("--need-pad-id", is_flag=True, reason="padding is never stored")
@_foreign("--text_file", is_flag=True, reason="plain text is recognised; see --input-format")
@_foreign(
    "--preproc-folder", is_flag=True, refused=True, reason="give a pattern, as in --input 'data/**/*.json*'"
)
@_foreign("--files-filter", refused=True, reason="give the pattern to --input")
@_foreign("--apply-ftfy", is_flag=True, refused=True, reason="run ftfy over the text first")
def command(
    inputs: tuple[str, ...],
    json_keys: tuple[str, ...],
    input_format: str,
    output_prefix: str,
    tokenizer: "Tokenizer",
    append_eod: bool,
    split_sentences: bool,
    language: str | None,
    keep_newlines: bool,
    allow_special: bool | None,
    dedup: bool,
    workers: int | None,
    alone: bool,
    progress_interval: float,
    dataset_impl: str,
) -> None:
    """Turn text into a .bin/.idx dataset, with Megatron's flags and file names.

    \b
    For BERT:  megalith preprocess --input wiki.jsonl --output-prefix wiki \\
                   --tokenizer-type BertWordPieceLowerCase --split-sentences
    For GPT:   megalith preprocess --input 'web/*.jsonl.zst' --output-prefix web \\
                   --tokenizer-type GPT2BPETokenizer --append-eod

    Under torchrun, srun or mpirun, the ranks share the work. After a failure, the same command goes on from the parts
    that were finished.
    """
    from megalith import indexed_data, tokenize

    if append_eod and tokenizer.eod_id is None:
        raise click.UsageError(
            "This tokenizer has no end-of-document token. Drop --append-eod, or use another."
        )
    if dataset_impl != "mmap":
        logger.warning("--dataset-impl has no effect: the mmap format is written, and is read in its place.")
    if (language or keep_newlines) and not split_sentences:
        logger.warning("--language and --keep-newlines have no effect without --split-sentences.")
    splitter = functools.partial(
        tokenize.split_sentences, language=language or "en", keep_whitespace=keep_newlines
    )
    record = indexed_data.TokenizerRecord(
        tokenizer.fingerprint,
        tokenizer.algorithm,
        tokenizer.vocab_size,
        _tokenizer_source(),
        append_eod,
        tokenizer.behaviour,
    )
    rank, ranks, _, ranks_here, _ = (0, 1, 0, 1, False) if alone else indexed_data.launched_process()
    # A launcher may have given this rank cores of its own, or left it all of the machine's.
    cores = max(1, min(_usable_cores(), (os.cpu_count() or 1) // ranks_here))
    with show_progress("Preprocessing", "bytes", progress_interval) as progress:
        written = indexed_data.preprocess(
            inputs,
            output_prefix,
            tokenizer.bulk_encoder(allow_special=bool(allow_special)),
            vocab_size=tokenizer.vocab_size,
            json_keys=json_keys,
            input_format=input_format,
            eod_id=tokenizer.eod_id if append_eod else None,
            split_sentences=splitter if split_sentences else None,
            tokenizer_record=record,
            markers=tokenizer.special_spellings if allow_special is None else (),
            dedup=dedup,
            workers=workers or min(cores, 16),
            rank=rank,
            ranks=ranks,
            resume_key=repr((allow_special, language, keep_newlines)),
            progress=progress if rank == 0 else None,
        )
    for prefix, documents, sequences, tokens in written if rank == 0 else ():
        click.echo(
            f"Wrote {prefix}.bin and .idx: "
            f"{documents:,} documents, {sequences:,} sequences, {tokens:,} tokens"
        )


def _tokenizer_source() -> str:
    """Returns the words by which the command named its tokenizer, which the dataset records."""
    given = click.get_current_context().params
    names = ("source", "tokenizer_type", "vocab_file", "merge_file", "model")
    return " ".join(given[name] for name in names if given[name])


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
