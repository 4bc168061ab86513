"""Tokenizes a file of any size in little memory: in small chunks, and into a cache on disk."""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

import megalith.indexed_data
import megalith.tokenize
import megalith.train
from megalith.indexed_data import Records, RecordWriter, cached_records
from megalith.tokenize import Tokenizer, definition_digest

# A tokenizer takes about 100 bytes for each character that it is given at once.
_CHARACTERS_AT_ONCE, _ROWS_AT_ONCE = 1 << 18, 1024
_MOST_CHARACTERS_PER_TOKEN = 64

T = TypeVar("T")
R = TypeVar("R")


def chunks(items: Iterable[T], texts_of: Callable[[T], Iterable[str]]) -> Iterator[list[T]]:
    """Yields the items in lists that are small enough to tokenize at once."""
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += sum(map(len, texts_of(item)))
        if size >= _CHARACTERS_AT_ONCE or len(chunk) >= _ROWS_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class Reservoir(Generic[T]):
    """A seeded random sample of a stream, or all of it if it is short."""

    def __init__(self, size: int) -> None:
        self.items: list[T] = []
        self._size, self._seen, self._random = size, 0, random.Random(0)

    def watch(self, rows: Iterable[R], items_of: Callable[[R], Iterable[T]]) -> Iterator[R]:
        """Yields the rows, and samples their items on the way."""
        for row in rows:
            for item in items_of(row):
                self._seen += 1
                if len(self.items) < self._size:
                    self.items.append(item)
                elif (place := int(self._random.random() * self._seen)) < self._size:
                    self.items[place] = item
            yield row


def within_reach(text: str, max_length: int) -> str:
    """Returns a very long text without its middle, which no cut to `max_length` tokens keeps."""
    reach = max(_CHARACTERS_AT_ONCE, _MOST_CHARACTERS_PER_TOKEN * max_length)
    return text if len(text) <= 2 * reach else text[:reach] + text[-reach:]


def cached(
    build: Callable[[RecordWriter], Mapping[str, Any]],
    files: Sequence[str | None],
    cache_dir: str | None,
    tokenizer: Tokenizer | None,
    *settings: object,
) -> Records:
    """Returns the records that `build` makes of the files. The tokenizer and `settings` must decide the rest."""

    def key() -> object:
        return _code_digest(), tokenizer and definition_digest(tokenizer), settings

    return cached_records(build, [file for file in files if file], key, cache_dir)


@cache
def _code_digest() -> str:
    """Stands for the code that makes examples, so that an upgrade never meets stale ones."""
    digest = hashlib.sha256()
    for package in (megalith.indexed_data, megalith.tokenize, megalith.train):
        folder = Path(str(package.__file__)).parent
        for path in sorted({*folder.rglob("*.py"), *folder.glob("_common/*.py")}):
            digest.update(path.read_bytes())
    return digest.hexdigest()
