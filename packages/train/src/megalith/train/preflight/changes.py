"""Which settings, and which of the files that they name, differ from those of a checkpoint."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.checkpoint.data_files import DataFile, bounded_checksum
from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig
from megalith.train.migrations.config import upgrade

_KINDS = ("data.kind", "optimizer.kind")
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
    *("data.trust_tokenizer", "data.allow_overlap", "data.allow_lossy_targets"),
)
# Any other setting of fine-tuning data may change what a training file's rows become.
_NOT_READING = (
    *FETCHING,
    *TRAINING_FILES,
    *("data.validation", "data.test", "data.head.", "data.shuffle", "data.drop_last"),
    *("data.probabilities", "data.temperature"),
)
_TOKENIZED_KINDS = ("indexed", "hdf5")
# Sections whose later fields only the user sets.
_NEVER_FILLED_IN = ("model.", "lora.", "optimizer.", "schedule.", "batch.")
_CHECKED_BYTES = 1 << 26


def input_checksums(config: RunConfig) -> dict[str, list[str]]:
    """As in a checkpoint. Tokenized data is left out, since no setting can be mistaken for a change in it."""
    sections = {"tokenizer"} if config.data.kind in _TOKENIZED_KINDS else {"tokenizer", "data"}
    found = {}
    for field, value in flatten(config.model_dump(mode="json", include=sections)).items():
        paths = [os.path.expanduser(name) for name in _names(value)]  # noqa: PTH111  Never raises.
        if paths and all(os.path.isfile(path) and os.access(path, os.R_OK) for path in paths):  # noqa: PTH113
            found[field] = [bounded_checksum(Path(path), _CHECKED_BYTES // len(paths)) for path in paths]
    return found


def _names(value: Any) -> list[str]:
    return [name for name in (value if isinstance(value, list) else [value]) if isinstance(name, str)]


class Changes:
    """Its methods give clauses for a message, each of which names a setting."""

    def __init__(self, config: RunConfig, checkpoint: Checkpoint, inputs: Mapping[str, list[str]]) -> None:
        """A field that the checkpoint lacks is newer than it, and had its default, unless its section was null."""
        self.config, self.checkpoint, self._inputs = config, checkpoint, inputs
        first: dict[str, Any] = {"optimizer.kind": "adamw", "callbacks": []}  # Before there was a choice.
        before, now = first | upgrade(flatten(checkpoint.config)), flatten(config.model_dump(mode="json"))
        for field in _KINDS:  # A class may move to another module.
            if before[field].partition(":")[2] == now[field].partition(":")[2] != "":
                before[field] = now[field]
        if now.get("lora.embeddings") is False and "lora.rank" in before:  # A stored null froze them too.
            before["lora.embeddings"] = bool(before.get("lora.embeddings"))
        usual = flatten(config.model_dump(mode="json", exclude_defaults=True))
        grown = [
            field
            for field in now
            if field not in before
            and (_lies_in_null(field, before) or (field in usual and field.startswith(_NEVER_FILLED_IN)))
        ]
        self.before, self.now = before, now
        self.fields = {
            field: f"`{field}` was {before.get(field)} and is {now.get(field)}"
            for field in (*before, *grown)
            if before.get(field) != now.get(field)
        }

    def among(self, *starts: str, but: tuple[str, ...] = ()) -> list[str]:
        """The changed fields that begin in one of these ways."""
        return [
            text
            for field, text in self.fields.items()
            if field.startswith(starts) and not field.startswith(but)
        ]

    def in_files(self, *starts: str, but: tuple[str, ...] = (), verb: str = "trained on") -> list[str]:
        """The files of such fields that are known to have other content."""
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
        """What can make other examples of the same training files, such as a length, a column or a template."""
        if self.config.data.kind in _TOKENIZED_KINDS:
            return []
        settings = self.among("data.", but=_NOT_READING)
        return settings + self.in_files("data.", but=(*_NOT_READING, *self.fields), verb="began with")

    def in_training_data(self, files: Sequence[DataFile]) -> list[str]:
        """Why these are not the checkpoint's files. It is empty if they are."""
        earlier, reading = self.checkpoint.data, self.in_reading()
        if len(files) == len(earlier) and all(map(DataFile.is_same, files, earlier)):
            return []
        fields = [field for field in TRAINING_FILES if self.now.get(field)]
        if fields and all(field in self._inputs and field in self.checkpoint.inputs for field in fields):
            return [*self.in_files(*fields), *reading] or [
                f"this release reads `{fields[0]}` otherwise than the one that began the run"
            ]
        if fields and reading and not self.among(*fields):
            return reading  # An earlier release's checkpoint cannot tell, and the settings are the likelier cause.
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
        """For a tokenizer that the settings name, and that is known to give other ids."""
        fields = [field for field in self.now if field.startswith("tokenizer.")]
        # A section that was null differs in every field.
        changed = [self.fields[f] for f in fields if f in self.fields and (self.before.get(f) or self.now[f])]
        named = [field for field in fields if isinstance(self.now[field], str) and field != "tokenizer.type"]
        return (
            changed
            or self.in_files("tokenizer.", verb="began with")
            or [f"{self.now[f]} in `{f}` is not what the run began with" for f in named or ["tokenizer.type"]]
        )


def _lies_in_null(field: str, values: Mapping[str, Any]) -> bool:
    return values.get(field.rpartition(".")[0], 0) is None
