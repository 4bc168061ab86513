"""Reads a file of preferences into tokenized pairs, through the cache, and counts those that teach nothing."""

import hashlib
import itertools
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from megalith.indexed_data import Records, RecordWriter
from megalith.train.errors import TrainError
from megalith.train.tasks.shared.chats.encoder import writes_date
from megalith.train.tasks.shared.cutting import warn_of_cuts
from megalith.train.tasks.shared.preferences.encoder import ComparisonEncoder, Tokens
from megalith.train.tasks.shared.preferences.settings import ComparisonFormat
from megalith.train.tasks.shared.preferences.table import Comparison, ComparisonTable
from megalith.train.tasks.shared.streaming import cached
from megalith.train.tasks.shared.tokenizer_checks import refuse_special_tokens

logger = logging.getLogger("megalith.train")

_SAMPLE_ROWS = 256
_PLACES_SHOWN = 3
# Why a pair is left out, and what to do about it. {length} and {setting} stand for the limit on tokens.
_REASONS = {
    "empty": ("an answer is empty", "Fill it in"),
    "equal": ("the two answers have the same tokens", "Check the columns"),
    "long": ("they have over {length:,} tokens", "Raise {setting}"),
    "cut": ("cutting to {length:,} tokens makes the two answers equal", "Raise {setting}"),
}


class ComparisonSet:
    """The tokenized pairs of one file."""

    def __init__(self, file: str, records: Records) -> None:
        self.file, self._records = file, records
        self.facts = records.facts
        self.digest: str = records.facts["digest"]
        """It changes with any token of any pair."""

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, number: int) -> tuple[Tokens, Tokens]:
        """Returns a pair's chosen sequence and its rejected one."""
        record = self._records[number]
        return Tokens(*record[0:2]), Tokens(*record[2:4])

    def margins(self, numbers: np.ndarray) -> np.ndarray:
        """Returns the margins that the file gives these pairs."""
        return np.concatenate([self._records[number][4] for number in numbers]).view(np.float32)

    def place(self, number: int) -> str:
        """Returns the file and the row that a pair comes from."""
        return f"{self.file}, {self._records[number][5].astype(np.uint8).tobytes().decode()}"

    def lengths(self) -> list[int]:
        """Returns the tokens of each pair's two sequences together."""
        return [sum(len(one.ids) for one in self[number]) for number in range(len(self))]


def read_pairs(
    file: str, encoder: ComparisonEncoder, *, is_training: bool, cache_dir: str | None = None
) -> ComparisonSet:
    """Returns a file's pairs, and warns of those that are cut or left out. Raises if most of them are left out."""
    form, model = encoder.form.model_dump(include=set(ComparisonFormat.model_fields)), encoder.model
    date = encoder.now.date() if writes_date(encoder.tokenizer) else None
    # The model decides the special tokens around a text, and whether it has token types.
    reads = model.has_encoder, getattr(model, "token_types", 0), getattr(model, "end_ids", ())
    records = cached(
        partial(_write_pairs, file, encoder, is_training),
        [file],
        cache_dir=cache_dir,
        tokenizer=encoder.tokenizer,
        settings=(type(encoder), form, encoder.max_length, reads, date, is_training),
    )
    facts, setting = records.facts, "`data.max_length`" if is_training else "--max-length"
    for reason, places in facts["places"].items():
        why, fix = (text.format(length=encoder.max_length, setting=setting) for text in _REASONS[reason])
        count = facts["skipped"][reason]
        shown = ", ".join([places[0], *(place.removeprefix(f"{file}, ") for place in places[1:])])
        report = f"{count:,} of the {facts['rows']:,} pairs are left out, since {why}: {shown}"
        report += ", and others" * (count > len(places))
        if 2 * count > facts["rows"] or not len(records):
            raise TrainError(f"{report}. {fix}, or remove those rows.")
        logger.warning(f"{report}.")
    warn_of_cuts(
        facts["cut"], facts["rows"], f"pairs of {file} are cut to {encoder.max_length:,} tokens", setting
    )
    return ComparisonSet(file, records)


def _write_pairs(
    file: str, encoder: ComparisonEncoder, is_training: bool, writer: RecordWriter
) -> dict[str, Any]:
    """Writes a record for each pair that can be learnt from, and returns the facts of the file."""
    table = ComparisonTable(file, encoder.form, is_training=is_training, reads_margin=encoder.reads_margin)
    rows = _checked(iter(table), file, encoder, is_training)
    digest, counts, skipped = hashlib.sha256(), Counter(rows=0, cut=0, tokens=0, plain=0), Counter[str]()
    places: dict[str, list[str]] = {}

    def skip(row: Comparison, reason: str) -> None:
        """Counts a skipped row, and keeps the first few places for each reason."""
        skipped[reason] += 1
        if skipped[reason] <= _PLACES_SHOWN:
            places.setdefault(reason, []).append(row.where)

    def answered() -> Iterator[Comparison]:
        """Counts all rows, and yields those in which neither answer is empty."""
        for row in rows:
            counts["rows"] += 1
            if row.has_empty_answer():
                skip(row, "empty")
            else:
                yield row

    for row, whole in encoder.encode(answered()):
        is_long = max(len(one.ids) for one in whole) > encoder.max_length
        if _are_equal(whole):
            skip(row, "equal")
        elif is_long and encoder.form.cut == "drop":
            skip(row, "long")
        elif _are_equal(pair := encoder.fit(row, whole)):
            skip(row, "cut" if is_long else "equal")
        else:
            record = [*pair[0], *pair[1], np.array([row.margin], np.float32).view(np.int32)]
            writer.add(*record, np.frombuffer(row.where.removeprefix(f"{file}, ").encode(), np.uint8))
            for values in record:
                digest.update(len(values).to_bytes(4) + values.tobytes())
            counts.update(cut=is_long, tokens=sum(len(one.ids) for one in pair), plain=row.is_plain)
    facts = {"digest": digest.hexdigest()[:32], "columns": table.names, "skipped": skipped, "places": places}
    return {**counts, **facts}


def _checked(
    rows: Iterator[Comparison], file: str, encoder: ComparisonEncoder, is_training: bool
) -> Iterator[Comparison]:
    """Returns the rows. Raises if there are none, or if the first ones of a run's file are full of special tokens."""
    first = list(itertools.islice(rows, _SAMPLE_ROWS))
    if not first:
        raise TrainError(f"{file} has no rows. Give a file with examples.")
    if is_training and encoder.form.allow_special is None:
        refuse_special_tokens(encoder.tokenizer, [text for row in first for text in row.texts()], file)
    return itertools.chain(first, rows)


def _are_equal(pair: Sequence[Tokens]) -> bool:
    return np.array_equal(pair[0].ids, pair[1].ids)
