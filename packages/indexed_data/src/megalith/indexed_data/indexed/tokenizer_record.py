"""The note beside a dataset that says which tokenizer made it."""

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
    """Datasets with equal fingerprints share their ids, unless their `behaviour` differs. Earlier releases had none.

    `append_eod` is None if only some documents end so.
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
        return f"{self.kind} with {self.vocab_size:,} tokens, from {self.source}"


def record_path(prefix: Path) -> Path:
    # Not <prefix>.json, which is often the name of the corpus itself.
    return Path(f"{prefix}.megalith.json")


def write_record(prefix: Path, record: TokenizerRecord) -> None:
    with Path(f"{prefix}.idx").open("rb") as index, Path(f"{prefix}.bin").open("rb") as tokens:
        stamp = stamp_of([index.fileno(), tokens.fileno()])
    content = {"version": _VERSION, "tokenizer": dataclasses.asdict(record), "stamp": stamp}
    with replacing(record_path(prefix)) as draft:
        draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def read_record(prefix: Path, stamp: str) -> TokenizerRecord | None:
    """None if there is no record, or none that describes files with this stamp."""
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
    """For a file that holds its own record."""
    return json.dumps({"version": _VERSION, "tokenizer": dataclasses.asdict(record)})


def parse_record(text: Any) -> TokenizerRecord | None:
    try:
        return _record_in(json.loads(text))
    except (TypeError, ValueError, RecursionError):
        return None


def _record_in(content: object) -> TokenizerRecord | None:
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
    """A digest of open files' sizes and of stretches spread over them. Unlike a time, it survives copying."""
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
