"""Builds the tokenizers whose vocabulary is only a list: tiktoken's ranked byte strings, and Megatron's bare ids."""

import base64
import binascii
import json
from collections.abc import Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from megalith.tokenize.backends.pipeline import PipelineTokenizer
from megalith.tokenize.errors import TokenizerError
from megalith.tokenize.files import formats

_UPPER, _LOWER, _LEAD = (
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
    r"[^\r\n\p{L}\p{N}]?",
)
_SPACES, _SIGNS = r"\s+(?!\S)|\s+", r" ?[^\s\p{L}\p{N}]+"
_PATTERNS = {
    "v1": rf"{_LEAD}+\p{{L}}+|\p{{N}}|{_SIGNS}+[\r\n]*|\s*[\r\n]|{_SPACES}",
    "v2": rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|\p{{N}}|{_SIGNS}[\r\n/]*|\s*[\r\n]+|{_SPACES}",
    "llama3": rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|\s*[\r\n]+|{_SPACES}",
}
_HIDDEN_BYTES = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + place for place, byte in enumerate(_HIDDEN_BYTES)}


def null_tokenizer(size: int | None, eod_id: int | None) -> PipelineTokenizer:
    """Builds Megatron's NullTokenizer, whose texts are ids with spaces between them.

    Without `eod_id`, the end-of-document token is one more id after the `size` others.
    """
    if not size:
        raise TokenizerError("NullTokenizer needs the size of its vocabulary (--vocab-size).")
    eod_id = size if eod_id is None else eod_id
    if (size := max(size, eod_id + 1)) > formats.MOST_TOKENS:
        raise TokenizerError(f"NullTokenizer's size is {size:,}, above the limit of {formats.MOST_TOKENS:,}.")
    ids = {str(number): number for number in range(size)}
    ids[formats.END_OF_TEXT] = ids.pop(str(eod_id))
    engine = tokenizers.Tokenizer(models.WordLevel(ids, unk_token=formats.END_OF_TEXT))
    engine.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PipelineTokenizer(engine, roles={"eod": formats.END_OF_TEXT, "eos": formats.END_OF_TEXT})


def tik_tokenizer(
    path: Path, pattern: str | None, size: int | None, reserved: int | None
) -> PipelineTokenizer:
    """Builds Megatron's TikTokenizer from a JSON list of ranks. `reserved` special tokens come before them."""
    if pattern not in ("v1", "v2"):
        raise TokenizerError("TikTokenizer needs its pattern, v1 or v2 (--tiktoken-pattern).")
    size, reserved = size or 2**17, reserved or 1000
    if not 3 <= reserved < min(size, formats.MOST_TOKENS):
        raise TokenizerError(
            f"TikTokenizer has {reserved:,} special tokens; give from 3 to below its size, {size:,}."
        )
    try:
        entries = json.loads(formats.read_bytes(path))[: size - reserved]
        tokens = [base64.b64decode(entry["token_bytes"], validate=True) for entry in entries]
    except (ValueError, TypeError, LookupError) as error:
        raise TokenizerError(
            f"{path} is not a JSON list of ranks with their token_bytes ({error})."
        ) from error
    specials = ["<unk>", "<s>", "</s>", *(f"<SPECIAL_{number}>" for number in range(3, reserved))]
    return _ranked(tokens, _PATTERNS[pattern], specials, ())


def llama3_tokenizer(path: Path) -> PipelineTokenizer:
    """Builds Llama 3's tokenizer from Meta's tokenizer.model, which has a line for each rank."""
    try:
        tokens = [
            base64.b64decode(line.split()[0], validate=True)
            for line in formats.read_bytes(path, formats.TIKTOKEN_START).splitlines()
            if line
        ]
    except (binascii.Error, IndexError) as error:
        raise TokenizerError(
            f"{path} is not Llama 3's tokenizer.model, which has a rank on each line."
        ) from error
    spare = (f"<|reserved_special_token_{number}|>" for number in range(256))
    named = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
    return _ranked(
        tokens,
        _PATTERNS["llama3"],
        (),
        [f"<|{named[n]}|>" if n in named else next(spare) for n in range(256)],
    )


def _ranked(
    tokens: list[bytes], pattern: str, before: Sequence[str], after: Sequence[str]
) -> PipelineTokenizer:
    """Builds a byte-level BPE from ranked tokens, with special tokens `before` and `after` them.

    Tiktoken joins the two neighbours that make the lowest rank, so every way to cut a token in two is a merge.
    """
    spelt = [token.decode("latin-1").translate(_SPELLING) for token in tokens]
    ids = {token: place for place, token in enumerate([*before, *spelt, *after])}
    known = set(spelt)
    merges = [
        (token[:cut], token[cut:])
        for token in spelt
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    engine = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    engine.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    engine.decoder = decoders.ByteLevel()
    engine.add_special_tokens([*before, *after])
    return PipelineTokenizer(engine)
