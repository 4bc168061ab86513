"""pretrain_gpt.py, pretrain_bert.py and pretrain_t5.py: the flags that each reads, and its defaults."""

from dataclasses import replace
from typing import Any

from megalith.train.dialects.megatron import (
    data,
    elsewhere,
    engine,
    experts,
    model,
    optimization,
    optimizers,
    run,
)
from megalith.train.dialects.megatron.rows import (
    idle,
    unbuilt,
)
from megalith.train.dialects.option import (
    Dialect,
    Given,
    replacing,
)

_DEFAULTS = {
    "data.kind": "indexed",
    "schedule.kind": "linear",
    "schedule.warmup_from_zero": True,
    "precision.dtype": "fp32",
    "precision.initial_scale": 2**32,
    "validation.every": 1000,
    "validation.batches": 100,
    "validation.test_batches": 100,
    "validation.drop_last": True,
    "checkpoint.on_validation": False,
    "checkpoint.keep": -1,
    "checkpoint.resume": "never",
    "log.every": 100,
    "log.tensorboard": False,
}
# The flags that only some programs read, with those programs.
_OWN = [
    ([*model.GPT, *data.GPT, *experts.OPTIONS], ("gpt",)),
    (model.BERT, ("bert",)),
    (data.MASKING, ("bert", "t5")),
    ([*model.T5, *data.T5, *engine.T5], ("t5",)),
]
_TOKENIZERS = {"gpt": "GPT2BPETokenizer", "bert": "BertWordPieceLowerCase", "t5": "BertWordPieceLowerCase"}


def _t5_tokenizer(value: Any, given: Given) -> dict[str, Any]:
    is_wordpiece = "WordPiece" in data.tokenizer_type(given, _TOKENIZERS["t5"])
    return {"tokenizer.extra_ids": value, "tokenizer.own_ends": is_wordpiece}


def _t5_positions(value: Any, given: Given) -> dict[str, Any]:
    is_learned = model.position_kind(given) == "learned_absolute"
    return {"model.max_positions": value, "model.share_positions": is_learned}


def _program(family: str) -> Dialect:
    """Returns the dialect of the program that pretrains this model family."""
    options = [*model.OPTIONS, *data.tokenizer(_TOKENIZERS[family]), *data.OPTIONS]
    options += [*optimization.OPTIONS, *optimizers.OPTIONS, *run.OPTIONS, *engine.OPTIONS, *elsewhere.OPTIONS]
    for rows, readers in _OWN:
        names = " ".join(row.key.removeprefix("--") for row in rows)
        options += (
            rows
            if family in readers
            else idle(names, f"Only {' and '.join(map(script, readers))} can use it.")
        )
    if family != "gpt":
        options = replacing(options, *unbuilt("num-experts window-size", f"Only {script('gpt')} can use it."))
    if family == "t5":
        rules = {"--vocab-extra-ids": _t5_tokenizer, "--max-position-embeddings": _t5_positions}
        options = [replace(row, rule=rules[row.key]) if row.key in rules else row for row in options]
    own = {"run_dir": f"runs/{family}", "model.family": family, "tokenizer.type": _TOKENIZERS[family]}
    return Dialect(f"Megatron's {script(family)}", options, own | _DEFAULTS)


def script(family: str) -> str:
    """Returns the file name of the program that pretrains this model family."""
    return f"pretrain_{family}.py"


PROGRAMS = {family: _program(family) for family in _TOKENIZERS}
