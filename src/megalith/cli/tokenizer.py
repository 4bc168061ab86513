"""`megalith tokenizer`: trains a tokenizer, or tries one on some text."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from megalith.cli.options import (
    ListCommand,
    allow_special_option,
    corpus_options,
    local_path,
    tokenizer_options,
)
from megalith.cli.progress import show_progress
from megalith.cli.terminal import echo_text, visible

if TYPE_CHECKING:
    from megalith.tokenize import Tokenizer


@click.group()
def command() -> None:
    """Train a tokenizer, or try one on some text."""


@command.command(cls=ListCommand)
@corpus_options
@click.option(
    "--tokenizer-type",
    metavar="TYPE",
    required=True,
    help="BertWordPieceLowerCase, BertWordPieceCase, GPT2BPETokenizer, JiebaBPETokenizer, SentencePieceTokenizer, "
    "GPTSentencePieceTokenizer, Llama2Tokenizer or MistralTokenizer.",
)
@click.option("--vocab-size", type=int, required=True, help="How many tokens, special ones included.")
@click.option(
    "--output",
    type=click.Path(file_okay=False, writable=True),
    callback=local_path,
    required=True,
    help="Where to save it.",
)
def train(
    inputs: tuple[str, ...],
    json_keys: tuple[str, ...],
    input_format: str,
    tokenizer_type: str,
    vocab_size: int,
    output: str,
) -> None:
    """Learn a vocabulary from text files.

    \b
    megalith tokenizer train --input corpus.jsonl --output vocabulary \\
        --tokenizer-type BertWordPieceLowerCase --vocab-size 30000
    """
    from megalith.indexed_data import find_files, is_url, read_documents
    from megalith.tokenize import check_destination, train_tokenizer

    check_destination(output, find_files(name for name in inputs if not is_url(name)))
    with show_progress("Reading", "bytes") as progress:
        texts = read_documents(
            inputs, json_keys=json_keys, input_format=input_format, progress=progress, whole=False
        )
        tokenizer = train_tokenizer(tokenizer_type, texts, vocab_size)
    tokenizer.save(output)
    click.echo(f"Wrote a {tokenizer_type} of {tokenizer.vocab_size:,} tokens to {output}")


@command.command()
@click.argument("texts", metavar="[TEXT]...", nargs=-1)
@tokenizer_options
@allow_special_option
@click.option("--template", is_flag=True, help="Add what the model expects around a text, such as [CLS].")
@click.option("--tokens", is_flag=True, help="Print the tokens as a JSON list, in place of their ids.")
def encode(
    texts: tuple[str, ...], tokenizer: "Tokenizer", allow_special: bool | None, template: bool, tokens: bool
) -> None:
    """Print the ids of each TEXT, or of each line of standard input.

    \b
    megalith tokenizer encode --tokenizer vocabulary "Hello, world!"
    """
    for number, text in enumerate(texts or _input_lines(), 1):
        if re.search("[\ud800-\udfff]", text):
            raise click.UsageError(f"Text {number} is not valid UTF-8. Convert it first.")
        ids = tokenizer.encode(text, allow_special=bool(allow_special))
        if template:
            ids = tokenizer.template(ids)
        if tokens:
            click.echo(visible(json.dumps(tokenizer.readable_tokens(ids), ensure_ascii=False)))
        else:
            click.echo(" ".join(map(str, ids)))


@command.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@tokenizer_options
@click.option("--keep-special", is_flag=True, help="Show special tokens too.")
def decode(ids: tuple[str, ...], tokenizer: "Tokenizer", keep_special: bool) -> None:
    """Print the text of the IDs, or of each line of ids on standard input.

    \b
    megalith tokenizer decode --tokenizer vocabulary 7592 1010 2088
    """
    for line in [" ".join(ids)] if ids else _input_lines():
        words = re.findall(r"[^\s,\[\]]+", line)
        for word in words:
            if not word.isdecimal() or int(word) >= tokenizer.vocab_size:
                raise click.UsageError(f"{word!r} is not a token id from 0 to {tokenizer.vocab_size - 1}.")
        echo_text(tokenizer.decode(map(int, words), skip_special=not keep_special))


def _input_lines() -> Iterator[str]:
    from megalith.indexed_data import stream_lines

    return stream_lines("-")
