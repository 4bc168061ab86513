"""Reads and writes the file beside a dataset that says which tokenizer made it."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from megalith.indexed_data._common.atomic import replacing
from megalith.indexed_data.errors import DataError

logger = logging.getLogger(__name__)

_VERSION = 1
_MOST_BYTES = 1 << 20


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


def record_path(prefix: Path | str) -> str:
    """Returns the path of the record that belongs to a dataset."""
    # Not <prefix>.json, which is often the name of the corpus itself.
    return f"{prefix}.megalith.json"


def write_record(prefix: Path, record: TokenizerRecord, stamp: str) -> None:
    """Writes a dataset's record, with the stamp by which later changes to the dataset are noticed."""
    content = {"version": _VERSION, "tokenizer": dataclasses.asdict(record), "stamp": stamp}
    with replacing(Path(record_path(prefix))) as draft:
        draft.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")


def read_record(path: str, copy: Path, stamp: str) -> TokenizerRecord | None:
    """Returns the record in a local `copy` of the file at `path`, if it describes a dataset with this stamp."""
    try:
        with copy.open("rb") as file:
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
