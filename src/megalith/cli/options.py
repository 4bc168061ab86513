"""Options that several commands share: where the text is, and which tokenizer to use."""

import functools
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from megalith.tokenize import Tokenizer

logger = logging.getLogger(__name__)

_Command = Callable[..., Any]

COUNT = click.IntRange(1, 10**15)
_IDS = click.IntRange(0, 1 << 24)
_TYPE_SPECIFIC_OPTIONS = ("vocab_size", "extra_ids", "eod_id", "pattern", "reserved_ids")
SEED = click.IntRange(-(2**63), 2**63 - 1)


def local_path(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    """Refuses a URL as an output, which would be taken for a folder named like its protocol."""
    if value and "://" in value:
        raise click.BadParameter(
            "it is a URL. Name a local path, and copy the result to the store afterwards."
        )
    return value


class ListCommand(click.Command):
    """Lets a repeatable option take several values after one flag, as in `--input a b c`."""

    def _expand_abbreviation(self, argument: str) -> str:
        """Returns the whole flag for an abbreviation that fits only one, as argparse does for Megatron's scripts."""
        start, equals, value = argument.partition("=")
        flags = [flag for param in self.params for flag in (*param.opts, *param.secondary_opts)]
        meant = [flag for flag in flags if flag.startswith(start) and start[2:]]
        return meant[0] + equals + value if len(meant) == 1 and start.startswith("--") else argument

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Repeats a list option's flag before each of its values, and then parses as usual."""
        list_flags = {flag for param in self.params if param.multiple for flag in param.opts}
        spread: list[str] = []
        flag = ""
        for argument in map(self._expand_abbreviation, args):
            if argument.startswith("-"):
                flag = argument.partition("=")[0]
            elif flag in list_flags and spread[-1] != flag:
                spread.append(flag)
            spread.append(argument)
        return super().parse_args(ctx, spread)


def corpus_options(command: _Command) -> _Command:
    """Adds the options that name a corpus, which the command gets as `inputs`, `json_keys` and `input_format`."""
    return _add_options(
        command,
        click.option(
            "--input",
            "inputs",
            metavar="FILE...",
            multiple=True,
            required=True,
            help="JSON Lines, JSON, CSV, TSV, Parquet or plain text files, or glob patterns. They may be compressed.",
        ),
        click.option(
            "--json-keys",
            metavar="KEY...",
            multiple=True,
            default=["text"],
            show_default=True,
            help="The keys or columns that hold text.",
        ),
        click.option(
            "--input-format",
            type=click.Choice(
                ["auto", "jsonl", "json", "csv", "tsv", "parquet", "lines", "paragraphs", "files"]
            ),
            default="auto",
            help="A table, or plain text whose documents are lines, paragraphs (parted by blank lines) "
            "or whole files. By default each file is taken as a table or lines, and refused if it may be paragraphs.",
        ),
    )


def tokenizer_options(command: _Command) -> _Command:
    """Adds the options that name a tokenizer, and passes the command a `tokenizer`."""

    @functools.wraps(command)
    def with_tokenizer(
        source: str | None,
        tokenizer_type: str | None,
        tokenizer_library: str,
        vocab_file: str | None,
        merge_file: str | None,
        model: str | None,
        **others: Any,
    ) -> Any:
        """Builds the tokenizer that these options name, and calls the command with it."""
        files = {"vocab_file": vocab_file, "merge_file": merge_file, "model": model}
        files |= {name: value for name in _TYPE_SPECIFIC_OPTIONS if (value := others.pop(name)) is not None}
        return command(tokenizer=_tokenizer(source, tokenizer_type, tokenizer_library, files), **others)

    return _add_options(
        with_tokenizer,
        click.option(
            "--tokenizer",
            "source",
            metavar="SOURCE",
            help="A tokenizer's folder, hub name or file. Use this or --tokenizer-type.",
        ),
        click.option(
            "--tokenizer-type",
            metavar="TYPE",
            help="BertWordPieceLowerCase, BertWordPieceCase, GPT2BPETokenizer, JiebaBPETokenizer, "
            "SentencePieceTokenizer, HuggingFaceTokenizer, or another of Megatron's. The first three need no files.",
        ),
        click.option(
            "--vocab-file",
            "--vocab",
            metavar="FILE",
            help="vocab.txt, vocab.json, or Jieba's tokenizer.json.",
        ),
        click.option("--merge-file", metavar="FILE", help="GPT-2's merges.txt."),
        click.option(
            "--tokenizer-model",
            "--tokenizer-name-or-path",
            "model",
            metavar="FILE",
            help="A SentencePiece model, or a tokenizer.json.",
        ),
        click.option("--vocab-size", type=_IDS, help="The size of a NullTokenizer or a TikTokenizer."),
        click.option("--vocab-extra-ids", "extra_ids", type=_IDS, help="Sentinels to add."),
        click.option("--null-tokenizer-eod-id", "eod_id", type=_IDS, hidden=True),
        click.option(
            "--tiktoken-pattern",
            "pattern",
            type=click.Choice(["v1", "v2"]),
            help="How a TikTokenizer cuts words.",
        ),
        click.option("--tiktoken-num-special-tokens", "reserved_ids", type=_IDS, hidden=True),
        click.option(
            "--tokenizer-library",
            type=click.Choice(["megatron", "sentencepiece", "huggingface"]),
            default="megatron",
            help="As in NeMo: sentencepiece needs no type, and with huggingface the type is a hub name.",
        ),
    )


allow_special_option = click.option(
    "--allow-special/--no-allow-special",
    default=None,
    help="Read spellings such as [MASK] or <|endoftext|> in the text as special tokens, or as text. "
    "By default they are text, and a corpus that is full of them is refused.",
)


def _tokenizer(source: str | None, type: str | None, library: str, files: dict[str, Any]) -> "Tokenizer":
    """Returns the tokenizer that the options name. `files` are the keywords of `build_tokenizer`."""
    from megalith import tokenize

    if source:
        if type or library != "megatron" or any(files.values()):
            raise click.UsageError("--tokenizer names the whole tokenizer. Drop the other tokenizer options.")
        return tokenize.load_tokenizer(source)
    if library == "sentencepiece":
        type = "SentencePieceTokenizer"
    elif library == "huggingface" and type not in tokenize.TOKENIZER_TYPES:
        type, files = "HuggingFaceTokenizer", {**files, "model": files["model"] or type}
    if not type:
        raise click.UsageError("Name a tokenizer with --tokenizer SOURCE or --tokenizer-type TYPE.")
    if "vocab_size" in files and type not in ("NullTokenizer", "TikTokenizer"):
        logger.warning("--vocab-size has no effect: a %s has the size of its vocabulary.", type)
        del files["vocab_size"]
    return tokenize.build_tokenizer(type, **files)


def _add_options(command: _Command, *options: Callable[[_Command], _Command]) -> _Command:
    for option in reversed(options):
        command = option(command)
    return command
