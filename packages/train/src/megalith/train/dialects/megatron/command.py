"""Reads Megatron's command line: an optional program, then flags."""

from collections.abc import Sequence
from typing import Any

from megalith.indexed_data import DataError, IndexedDataset
from megalith.train.dialects.megatron.programs import PROGRAMS, script
from megalith.train.dialects.option import (
    Dialect,
    Given,
)


def parse(arguments: Sequence[str], dialect: Dialect) -> tuple[dict[str, Any], list[str]]:
    """Returns each flag's value, and any problems. A switch is True, and any other value is text or a list of it.

    A repeated flag's last value wins. Some forks spell Megatron's flags with underscores.
    """
    words: dict[str, list[str]] = {"": []}
    values = words[""]
    for argument in arguments:
        if argument.startswith("--"):
            flag, equals, value = argument.partition("=")
            dashed = flag.replace("_", "-")
            values = words[dashed if dialect.find(dashed) and not dialect.find(flag) else flag] = (
                [value] if equals else []
            )
        else:
            values.append(argument)
    given: dict[str, Any] = {}
    problems = [f"{word} is no flag, and follows none." for word in words.pop("")]
    for flag, values in words.items():
        option = dialect.find(flag)
        if option is None or option.arity == "many":
            given[flag] = values or True
        elif len(values) != (expected := int(option.arity == "one")):
            problems.append(
                f"{flag} takes {('no', 'one')[expected]} value, but got {' '.join(values) or 'none'}."
            )
        else:
            given[flag] = values[0] if values else True
    return given, problems


def named_program(word: str) -> str | None:
    """Returns the model family that a script's name stands for, or None."""
    return next((family for family in PROGRAMS if word.endswith(script(family))), None)


def program_problems(given: Given, prefixes: Sequence[str]) -> list[str]:
    """Returns a problem if flags that name no program, and so would train a GPT, look like BERT's or T5's."""
    t5 = [flag for flag in ("--decoder-seq-length", "--decoder-num-layers") if flag in given]
    bert = [flag for flag in ("--bert-no-binary-head", "--mask-prob", "--short-seq-prob") if flag in given]
    is_wordpiece = "WordPiece" in str(given.get("--tokenizer-type")) or (
        "--tokenizer-type" not in given
        and "--merge-file" not in given
        and str(given.get("--vocab-file")).endswith(".txt")
    )
    if is_wordpiece and (sentences := next(filter(_has_sentences, prefixes), None)):
        bert.append(f"a WordPiece vocabulary with the sentences of {sentences}")
    if not (t5 or bert):
        return []
    family = "t5" if t5 or "--vocab-extra-ids" in given else "bert"
    return [
        f"flags with no program's name train a GPT, but these have {(t5 or bert)[0]}. Put {script(family)} before "
        f"the flags, or {script('gpt')} if a GPT is meant."
    ]


def _has_sentences(prefix: str) -> bool:
    """Returns whether a dataset is split into sentences. If it cannot be opened, its name decides."""
    try:
        dataset = IndexedDataset(prefix)
    except (DataError, OSError):
        return str(prefix).endswith("_sentence")
    return len(dataset) > dataset.num_documents
