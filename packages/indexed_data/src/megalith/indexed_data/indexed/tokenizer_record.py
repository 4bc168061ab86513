"""Reads and writes the file beside a dataset that says which tokenizer made it."""

import dataclasses
import hashlib
import json
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from megalith.indexed_data._common.atomic import replacing
from megalith.indexed_data.errors import DataError

logger = logging.getLogger(__name__)

_VERSION = 1
_MOST_BYTES = 1 << 20
_STAMP_WINDOWS, _STAMP_WINDOW_BYTES = 16, 1 << 16


@dataclasses.dataclass(frozen=True)
class TokenizerRecord:
    """Identifies the tokenizer that made a dataset.

    `fingerprint` is a digest of its vocabulary and of the ids of a few texts. `behaviour` is one of the ids of many
    more texts, which older datasets lack. Two datasets share their ids unless either differs. `append_eod` says
    whether documents end in an end-of-document token, and is None if only some do.
    """

    fingerprint: str
    kind: str
    vocab_size: int
    source: str
    append_eod: bool | None
    behaviour: str | None = None

    def difference(self, fingerprint: str, behaviour: str | None) -> str | None:
        """Describes the recorded tokenizer, if it is known to give other ids than the one with these digests."""
        if fingerprint != self.fingerprint:
            return self.description
        if len({behaviour, self.behaviour} - {None}) > 1:
            return (
                f"{self.description}, which has the same vocabulary but splits some texts otherwise (a model or a "
                "dataset from an earlier release keeps the rules by which that release read a tokenizer)"
            )
        return None

    @property
    def description(self) -> str:
        """Returns the tokenizer's kind, size and source, in words for a message."""
        return f"{self.kind} with {self.vocab_size:,} tokens, from {self.source}"


def record_path(prefix: Path) -> Path:
    """Returns the path of the record that belongs to a dataset."""
    # Not <prefix>.json, which is often the name of the corpus itself.
    return Path(f"{prefix}.megalith.json")


def write_record(prefix: Path, record: TokenizerRecord) -> None:
    """Writes a dataset's record, with a stamp by which later changes to the dataset are noticed."""
    with Path(f"{prefix}.idx").open("rb") as index, Path(f"{prefix}.bin").open("rb") as tokens:
        stamp = stamp_of([index.fileno(), tokens.fileno()])
    content = {"version": _VERSION, "tokenizer": dataclasses.asdict(record), "stamp": stamp}
    with replacing(record_path(prefix)) as draft:
        draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def read_record(prefix: Path, stamp: str) -> TokenizerRecord | None:
    """Returns a dataset's record, or None if it has none, or none that describes files with this stamp."""
    path = record_path(prefix)
    try:
        with path.open("rb") as file:
            content = json.loads(file.read(_MOST_BYTES))
    except FileNotFoundError:
        return None
    except (OSError, ValueError, RecursionError):
        content = None
    match content:
        case {"version": int(version)} if version > _VERSION:
            raise DataError(f"{path} was written by a newer Megalith. Upgrade, or delete that file.")
        case {"stamp": recorded} if recorded != stamp:
            problem = "is from before the dataset last changed"
        case {"stamp": _} if record := _record_in(content):
            return record
        case _:
            problem = "is damaged or cannot be read"
    logger.warning("%s %s, so the data's tokenizer is unknown. Delete that file.", path, problem)
    return None


def format_record(record: TokenizerRecord) -> str:
    """Returns the record as JSON, for a file that holds its own record, as an HDF5 shard does."""
    return json.dumps({"version": _VERSION, "tokenizer": dataclasses.asdict(record)})


def parse_record(text: Any) -> TokenizerRecord | None:
    """Returns the record in a text from `format_record`, or None if the text holds none."""
    try:
        return _record_in(json.loads(text))
    except (TypeError, ValueError, RecursionError):
        return None


def _record_in(content: object) -> TokenizerRecord | None:
    """Returns the record in parsed JSON, or None if it is not in the current form."""
    match content:
        case {
            "version": version,
            "tokenizer": {
                "fingerprint": str(fingerprint),
                "kind": str(kind),
                "vocab_size": int(vocab_size),
                "source": str(source),
                "append_eod": bool() | None as append_eod,
                **others,
            },
        } if version == _VERSION and isinstance(behaviour := others.get("behaviour"), str | None):
            return TokenizerRecord(fingerprint, kind, vocab_size, source, append_eod, behaviour)
    return None


def stamp_of(descriptors: Iterable[int]) -> str:
    """Returns a digest of open files' sizes and of samples of their bytes. Unlike a time, it survives copying."""
    digest = hashlib.sha256()
    for descriptor in descriptors:
        size = os.fstat(descriptor).st_size
        digest.update(size.to_bytes(8, "little"))
        last_start = max(0, size - _STAMP_WINDOW_BYTES)
        for window in range(_STAMP_WINDOWS):
            digest.update(
                os.pread(descriptor, _STAMP_WINDOW_BYTES, last_start * window // (_STAMP_WINDOWS - 1))
            )
    return digest.hexdigest()
