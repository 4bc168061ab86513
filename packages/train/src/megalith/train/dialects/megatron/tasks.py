"""tasks/main.py: fine-tuning a BERT on MNLI or QQP."""

import shlex
from typing import Any

from megalith.train.dialects import glue
from megalith.train.dialects.megatron.programs import PROGRAMS
from megalith.train.dialects.megatron.rows import (
    idle,
    many,
    on,
    only_with,
)
from megalith.train.dialects.option import (
    Dialect,
    Given,
    Option,
    replacing,
    sets,
)
from megalith.train.errors import TrainError

_BERT = PROGRAMS["bert"]
_ZERO_SHOT = ("WIKITEXT103", "LAMBADA")
_PRETRAINING = (
    "train-iters train-samples split eval-interval eval-iters eval-global-batch-size full-validation"
)


def _test_command(given: Given) -> str:
    """Returns the `megalith test` command that scores what these flags would."""
    model = given.get("--load", given.get("--pretrained-checkpoint", "MODEL"))
    files = given.get("--valid-data")
    words = ["megalith", "test", model, "--input", *(files if isinstance(files, list) else ["FILE"])]
    if given["--task"] == "LAMBADA":
        words += ["--metric", "last_word"]
    elif given["--task"] == "WIKITEXT103":
        words += [
            "--window",
            given.get("--seq-length", "1024"),
            "--stride",
            given.get("--overlapping-eval", "32"),
        ]
    return shlex.join(words + (["--tokenizer", given["--vocab-file"]] if "--vocab-file" in given else []))


def _task(name: Any, given: Given) -> dict[str, Any]:
    """Translates MNLI or QQP into classification settings, and refuses other tasks with advice."""
    if name in _ZERO_SHOT or given.get("--epochs") == "0":
        raise TrainError(f"these flags train nothing, and score a model. Run: {_test_command(given)}")
    if name not in ("MNLI", "QQP"):
        raise ValueError("no head is built for multiple choice or retrieval; use MNLI or QQP")
    return glue.TASKS[name.lower()].as_classification()


def _is_for_pretraining(row: Option) -> bool:
    """Returns whether an option concerns only pretraining, as those of its data do."""
    return row.key[2:] in _PRETRAINING.split() or any(
        field.startswith("data.") and field != "data.workers" for field in row.fields
    )


TASKS = Dialect(
    "Megatron's tasks/main.py",
    replacing(
        _BERT.options,
        *idle(
            " ".join(row.key[2:] for row in _BERT.options if _is_for_pretraining(row)),
            "It is for pretraining. These tasks score their whole validation sets after each epoch.",
        ),
        sets(
            "--task",
            "data.labels",
            _task,
            f"MNLI or QQP. For {' and '.join(_ZERO_SHOT)} it gives the `megalith test` command.",
        ),
        sets("--epochs", "duration.epochs"),
        *(sets(flag, "data.max_length") for flag in ("--seq-length", "--encoder-seq-length")),
        many(sets("--train-data", "data.train.files")),
        many(sets("--valid-data", "data.validation.files")),
        *only_with("valid-data", [sets("--eval-micro-batch-size", "data.validation.micro_batch_size")]),
        on("--keep-last", {"data.drop_last": False}),
        *idle("overlapping-eval strict-lambada", "Only the tasks that score a GPT read it."),
        *idle(
            "qa-data-dev qa-data-test faiss-use-gpu faiss-match faiss-topk-retrievals train-with-neg "
            "train-hard-neg val-av-rank-hard-neg val-av-rank-other-neg",
            "Only the retrieval tasks read it.",
        ),
    ),
    {
        **{field: value for field, value in _BERT.defaults.items() if not field.startswith("validation.")},
        "run_dir": "runs/task",
        "data.kind": "classification",
        "data.drop_last": True,
        "checkpoint.on_validation": True,
    },
)
