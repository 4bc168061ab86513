"""Tokenizes a file of any size in little memory: in small chunks, and into a cache on disk."""

import hashlib
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar

import megalith.indexed_data
import megalith.models
import megalith.tokenize
from megalith.indexed_data import Records, RecordWriter, cached_records
from megalith.tokenize import Tokenizer, definition_digest

# A tokenizer takes about 100 bytes for each character that it is given at once.
_CHUNK_CHARACTERS = 1 << 18
_CHUNK_ROWS = 1024

T = TypeVar("T")


def chunks(items: Iterable[T], texts_of: Callable[[T], Iterable[str]]) -> Iterator[list[T]]:
    """Yields the items in lists that are small enough to tokenize at once."""
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += sum(map(len, texts_of(item)))
        if size >= _CHUNK_CHARACTERS or len(chunk) >= _CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


class Reservoir(Generic[T]):
    """A seeded, uniform sample of a stream, which has all of the stream if that is short."""

    def __init__(self, size: int) -> None:
        self.items: list[T] = []
        self._size = size
        self._seen = 0
        self._random = random.Random(0)

    def add(self, item: T) -> None:
        """Takes the stream's next item, and keeps it with the right probability."""
        self._seen += 1
        if len(self.items) < self._size:
            self.items.append(item)
        elif (slot := int(self._random.random() * self._seen)) < self._size:
            self.items[slot] = item


def cached(
    build: Callable[[RecordWriter], Mapping[str, Any]],
    files: Sequence[str | None],
    *,
    cache_dir: str | None,
    tokenizer: Tokenizer | None,
    settings: object,
) -> Records:
    """Returns the records that `build` writes, with the dict that it returns as their `facts`.

    Those of large files are kept on disk. The files' content, the tokenizer and the repr of `settings` are the
    cache's key, so `build` must depend on nothing else.
    """

    def key() -> object:
        return code_digest(), tokenizer and definition_digest(tokenizer), settings

    return cached_records(build, [file for file in files if file], key, cache_dir)


@cache
def code_digest() -> str:
    """Returns a digest of the code that makes examples and runs models, so that no upgrade meets a stale cache."""
    packages = megalith.indexed_data, megalith.models, megalith.tokenize
    libraries = [Path(str(package.__file__)).parent for package in packages]
    train = Path(__file__).parents[2]
    digest = hashlib.sha256()
    for folder in (*libraries, train):
        for path in sorted({*folder.rglob("*.py"), *folder.glob("_common/**/*.py")}):
            digest.update(path.read_bytes())
    return digest.hexdigest()
