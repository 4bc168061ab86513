"""Reads a command line into its keys and values, and recognises the dialect that they are in."""

import functools
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from megalith.train.config.fields import holds_text
from megalith.train.dialects import hydra
from megalith.train.dialects.megatron import command
from megalith.train.dialects.megatron.programs import PROGRAMS
from megalith.train.dialects.megatron.tasks import TASKS
from megalith.train.dialects.nemo import aligner, embedding, hdf5, heads, pretraining, t5_pairs, tuning
from megalith.train.dialects.option import Dialect
from megalith.train.dialects.shipped import settings_file
from megalith.train.dialects.yaml_file import read_overrides, read_yaml
from megalith.train.errors import TrainError

NATIVE_PREFIX = "megalith."
"""The prefix with which any dialect sets a native field."""

DIALECTS = (
    pretraining.BERT,
    hdf5.HDF5,
    t5_pairs.T5,
    pretraining.GPT,
    pretraining.T5,
    t5_pairs.GLUE,
    tuning.GPT,
    aligner.DPO,
    aligner.REWARD,
    embedding.BERT,
    heads.GLUE,
    heads.TEXT,
    heads.TOKENS,
    heads.ANSWERS,
    *PROGRAMS.values(),
    TASKS,
)

# The starts of keys that tell NeMo's files apart. The first match wins.
_SIGNS = (
    (aligner.DPO, "trainer.dpo. model.dpo."),
    (aligner.REWARD, "trainer.rm. model.reward_model_type"),
    (embedding.BERT, "model.data.data_train model.softmax_temp"),
    (heads.GLUE, "model.task_name"),
    (heads.TEXT, "model.classifier_head. model.dataset.num_classes"),
    (heads.TOKENS, "model.train_ds.labels_file model.dataset.pad_label"),
    (heads.ANSWERS, "model.dataset.doc_stride model.dataset.version_2_with_negative"),
    (hdf5.HDF5, "model.language_model. model.train_ds."),
    (t5_pairs.T5, "model.data.train_ds.src_file_name model.data.train_ds.tgt_file_name"),
    (t5_pairs.GLUE, "model.data.train_ds.task_name"),
    (tuning.GPT, "model.data.train_ds.file_names model.peft."),
    (pretraining.T5, "model.encoder. model.data.seq_length_dec"),
    (pretraining.BERT, "model.bert_binary_head model.data.masked_lm_prob"),
    (pretraining.GPT, "trainer. model.optim. model.data."),
)
_OVERRIDE = re.compile(r"\+*[\w.]+=")


class CommandLine(NamedTuple):
    """Holds the settings of a command line, as the user spelt them."""

    given: dict[str, Any]
    """The value of each dotted key or flag, with references resolved."""
    dialect: Dialect | None
    """None for the native dialect."""
    overridden: set[str]
    """The keys that the command line sets after its file."""
    folder: Path = Path()
    """The folder of the YAML file."""
    problems: tuple[str, ...] = ()
    is_program_assumed: bool = False
    """Whether these are Megatron's flags without a program's name, which are taken for a GPT's."""


def read_command_line(words: list[str]) -> CommandLine:
    """Reads Megatron's flags, native overrides alone, or a YAML file that overrides may follow."""
    # torch.distributed.launch puts this first, whatever follows.
    if words and re.fullmatch(r"--local[-_]rank=\d+", words[0]):
        words = words[1:]
    if not words:
        raise TrainError("no settings: give a YAML file and key=value overrides, or Megatron's flags.")
    words = hydra.file_and_overrides(words) or words
    first = words[0]
    overridden = {word.lstrip("+").removeprefix(NATIVE_PREFIX).partition("=")[0] for word in words[1:]}
    is_script = first.endswith(".py") and not _OVERRIDE.match(first)
    if is_script or first.startswith("--"):
        family = command.named_program(first) if is_script else None
        has_task = family is None and any(word.partition("=")[0] == "--task" for word in words)
        dialect = TASKS if has_task else PROGRAMS[family or "gpt"]
        given, problems = _read_flags(words[1:] if is_script else words, dialect)
        return CommandLine(
            given, dialect, overridden, problems=tuple(problems), is_program_assumed=not (family or has_task)
        )
    if _OVERRIDE.match(first) and not os.path.exists(first):  # noqa: PTH110  Never raises.
        return CommandLine(read_overrides(words, _is_text), None, overridden)
    file = settings_file(first)
    given = read_yaml(file, words[1:], _is_text)
    # A user's plug-ins cannot lie beside a shipped config.
    return CommandLine(given, _nemo_dialect(given), overridden, Path(first).parent)


def _read_flags(words: list[str], dialect: Dialect) -> tuple[dict[str, Any], list[str]]:
    """Returns the values of Megatron's flags and of any native overrides among them, and any problems."""
    overrides = [word for word in words if word.lstrip("+").startswith(NATIVE_PREFIX) and "=" in word]
    flags, problems = command.parse([word for word in words if word not in overrides], dialect)
    return {**flags, **read_overrides(overrides, _is_text)}, problems


def _nemo_dialect(given: Mapping[str, Any]) -> Dialect | None:
    """Returns the kind of NeMo file that has these keys, or None if they are native."""

    def has(*prefixes: str) -> bool:
        return any(key.startswith(prefixes) for key in given)

    if has("model.family", "batch.", "optimizer.") and not has("model.optim."):
        return None
    return next((dialect for dialect, signs in _SIGNS if has(*signs.split())), None)


@functools.cache
def _foreign_text_keys() -> set[str]:
    rows = (row for dialect in DIALECTS for row in dialect.options if row.arity != "none")
    return {"name", *(row.key for row in rows if any(map(holds_text, row.fields)))}


def _is_text(key: str) -> bool:
    """Returns whether a key, in any dialect, holds a name or a path, which YAML must not read as a number."""
    return holds_text(key.removeprefix(NATIVE_PREFIX)) or key in _foreign_text_keys()
