"""Finds the settings, and the files that they name, that differ from those of a checkpoint."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.data_files import DataFile, bounded_checksum
from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig

_KINDS = ("data.kind", "optimizer.kind")
LIMITS = ("duration.steps", "duration.epochs", "duration.samples", "duration.tokens")
TRAINING_FILES = (
    "data.prefixes",
    "data.path",
    "data.train.files",
    "data.train.sources",
    "data.train.targets",
)
# These say how the data is fetched, and change no sample.
FETCHING = (
    *("data.workers", "data.mmap", "data.warmup", "data.cache_dir", "data.format", "data.restart"),
    *("data.object_cache", "data.trust_tokenizer", "data.allow_overlap", "data.allow_lossy_targets"),
)
# Any other setting of fine-tuning data may change what a training file's rows become.
_NOT_READING = (
    *FETCHING,
    *TRAINING_FILES,
    *("data.validation", "data.test", "data.head.", "data.shuffle", "data.drop_last"),
    *(
        "data.probabilities",
        "data.temperature",
        "data.class_weights",
        "data.label_smoothing",
        "data.threshold",
    ),
)
# No task fills in a field of these sections, so one that is not at its default was set by the user.
_SET_BY_USER_ONLY = ("model.", "lora.", "teacher.", "optimizer.", "schedule.", "batch.")
_CHECKED_BYTES = 1 << 26


def input_checksums(config: RunConfig) -> dict[str, list[str]]:
    """Returns the checksums of the files that each setting of the tokenizer and the data names.

    Data that is already tokenized is left out, since no change of a setting can be mistaken for a change in it.
    """
    sections = {"tokenizer"} if config.data.is_tokenized else {"tokenizer", "data"}
    found = {}
    for field, value in flatten(config.model_dump(mode="json", include=sections)).items():
        paths = [os.path.expanduser(name) for name in _names(value)]  # noqa: PTH111  Never raises.
        if paths and all(os.path.isfile(path) and os.access(path, os.R_OK) for path in paths):  # noqa: PTH113
            found[field] = [bounded_checksum(Path(path), _CHECKED_BYTES // len(paths)) for path in paths]
    return found


def joined(clauses: Sequence[str]) -> str:
    """Joins the clauses of a message with commas, and leaves out repeats."""
    return ", ".join(dict.fromkeys(clauses))


def _names(value: Any) -> list[str]:
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]


class Changes:
    """Compares a config with a checkpoint's. Its methods return clauses for a message, each naming a setting.

    `before` and `now` have the two configs as dotted fields, and `fields` has a clause for each field that differs.
    """

    def __init__(self, config: RunConfig, checkpoint: Checkpoint, inputs: Mapping[str, list[str]]) -> None:
        """Compares the fields. `inputs` is what `input_checksums` returns for the config."""
        self.config, self.checkpoint, self._inputs = config, checkpoint, inputs
        before, now = flatten(checkpoint.config), flatten(config.model_dump(mode="json"))
        for field in _KINDS:  # A plug-in's class may move to another module.
            if before[field].partition(":")[2] == now[field].partition(":")[2] != "":
                before[field] = now[field]
        if now.get("lora.embeddings") is False and "lora.rank" in before:  # A stored null means false too.
            before["lora.embeddings"] = bool(before.get("lora.embeddings"))
        # A field that the checkpoint lacks had its default, so it has changed only if the user has set it since, or if
        # its whole section was null.
        chosen = flatten(config.model_dump(mode="json", exclude_defaults=True))
        added = [
            field
            for field in now
            if field not in before
            and (
                _was_null_section(field, before) or (field in chosen and field.startswith(_SET_BY_USER_ONLY))
            )
        ]
        self.before, self.now = before, now
        self.fields = {
            field: f"`{field}` was {before.get(field)} and is {now.get(field)}"
            for field in (*before, *added)
            if before.get(field) != now.get(field)
        }

    def among(self, *starts: str, but: tuple[str, ...] = ()) -> list[str]:
        """Returns the clauses of the changed fields that start with one of `starts`, and with none of `but`."""
        return [
            text
            for field, text in self.fields.items()
            if field.startswith(starts) and not field.startswith(but)
        ]

    def in_files(self, *starts: str, but: tuple[str, ...] = (), verb: str = "trained on") -> list[str]:
        """Returns a clause for each file of such fields that is known to have other content now."""
        found = []
        for field, checksums in self._inputs.items():
            earlier = self.checkpoint.inputs.get(field, checksums)
            if earlier == checksums or not field.startswith(starts) or field.startswith(but):
                continue
            if len(earlier) != len(checksums):
                found.append(self.fields[field])
                continue
            names = zip(_names(self.before[field]), _names(self.now[field]), earlier, checksums, strict=True)
            found += [
                f"{name} in `{field}` is not what the run {verb}" + f" ({old_name})" * (old_name != name)
                for old_name, name, old, new in names
                if old != new
            ]
        return found

    def in_reading(self) -> list[str]:
        """Returns the changes that can turn the same training files into other examples, such as a new template."""
        if self.config.data.is_tokenized:
            return []
        settings = self.among("data.", but=_NOT_READING) + self.among("data.validation_share")
        return settings + self.in_files("data.", but=(*_NOT_READING, *self.fields), verb="began with")

    def in_training_data(self, files: Sequence[DataFile]) -> list[str]:
        """Returns the reasons why these training files are not the checkpoint's, or none if they are."""
        earlier, reading = self.checkpoint.data, self.in_reading()
        if len(files) == len(earlier) and all(map(DataFile.is_same, files, earlier)):
            return []
        fields = [field for field in TRAINING_FILES if self.now.get(field)]
        if fields and all(field in self._inputs and field in self.checkpoint.inputs for field in fields):
            return [*self.in_files(*fields), *reading] or [
                f"this release reads `{fields[0]}` otherwise than the one that began the run"
            ]
        if fields and reading and not self.among(*fields):
            return reading  # The files have no checksums to compare, and the settings are the likelier cause.
        by_name = {file.name: file for file in earlier}
        pairs = [
            (by_name[file.name], file)
            for file in files
            if file.name in by_name and not any(map(file.is_same, earlier))
        ]
        if not pairs and len(files) == len(earlier):
            pairs = [(old, new) for old, new in zip(earlier, files, strict=True) if not old.is_same(new)]
        place = f" in {' and '.join(f'`{field}`' for field in fields)}" * bool(fields)
        found = [
            f"{new.name} ({new.size}){place} is not what the run trained on ({old.name}, {old.size})"
            for old, new in pairs
        ]
        names = (", ".join(file.name for file in side) for side in (earlier, files))
        listed = self.among(*TRAINING_FILES, "data.weights", "data.mock")
        return [*(found or listed or ["the training data was {} and is {}".format(*names)]), *reading]

    def in_tokenizer(self) -> list[str]:
        """Returns the changes that explain why the tokenizer that the settings name gives other ids."""
        fields = [field for field in self.now if field.startswith("tokenizer.")]
        # A section that was null differs in every field.
        changed = [self.fields[f] for f in fields if f in self.fields and (self.before.get(f) or self.now[f])]
        named = [field for field in fields if isinstance(self.now[field], str) and field != "tokenizer.type"]
        return (
            changed
            or self.in_files("tokenizer.", verb="began with")
            or [f"{self.now[f]} in `{f}` is not what the run began with" for f in named or ["tokenizer.type"]]
        )


def _was_null_section(field: str, values: Mapping[str, Any]) -> bool:
    return values.get(field.rpartition(".")[0], 0) is None
