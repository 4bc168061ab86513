"""Turns a chunk of a corpus into token ids. It runs in the worker processes."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from megalith.indexed_data.preprocessing.markers import MarkerTally
from megalith.indexed_data.preprocessing.sentence_spacing import with_spaces, with_white_space
from megalith.indexed_data.reading.corpus import Chunk, Document

EncodeBatch = Callable[[list[str]], Sequence[Sequence[int]]]


class Encoded(NamedTuple):
    """The token ids of one column of one chunk, as the flat arrays that the writer takes."""

    tokens: np.ndarray
    lengths: np.ndarray
    sequences_per_document: np.ndarray
    hashes: np.ndarray
    """128 bits for the text of each document, as uint64 [documents, 2]. It is empty unless hashes were asked for."""
    dropped: int
    """How many documents gave no tokens."""
    file: str
    markers: MarkerTally


@dataclass(frozen=True)
class Encoder:
    """Tokenizes a chunk. It is pickled and sent to each worker process."""

    encode_batch: EncodeBatch
    split_sentences: Callable[[str], list[str]] | None
    eod_id: int | None
    markers: list[str]
    with_hashes: bool

    def __call__(self, chunk: Chunk) -> list[Encoded]:
        return [self._encode(chunk.file, texts) for texts in chunk.documents()]

    def _encode(self, file: str, texts: list[Document]) -> Encoded:
        """Tokenizes one column's documents, and drops the sentences and documents that give no tokens."""
        documents, ids_of_parts = self._split_and_encode(texts)
        encoded = iter(ids_of_parts)
        ending = [] if self.eod_id is None else [np.array([self.eod_id], np.int32)]
        pieces: list[Sequence[int] | np.ndarray] = []
        lengths, counts, digests = [], [], []
        for text, document in zip(texts, documents, strict=True):
            if kept := [ids for ids in itertools.islice(encoded, len(document)) if len(ids)]:
                pieces += [*kept, *ending]
                lengths += [len(ids) for ids in kept]
                lengths[-1] += len(ending)
                counts.append(len(kept))
                if self.with_hashes:
                    digests.append(_digest(text))
        return Encoded(
            tokens=np.concatenate(pieces, dtype=np.int32) if pieces else np.zeros(0, np.int32),
            lengths=np.array(lengths, np.int64),
            sequences_per_document=np.array(counts, np.int64),
            hashes=np.frombuffer(b"".join(digests), "<u8").reshape(-1, 2),
            dropped=len(texts) - len(counts),
            file=file,
            markers=MarkerTally.of(["".join(parts) for parts in documents], self.markers),
        )

    def _split_and_encode(self, texts: list[Document]) -> tuple[list[list[str]], Sequence[Sequence[int]]]:
        """Returns each document's sentences, or its whole text, and the ids of all of those in order."""
        split = self.split_sentences or (lambda text: [text])
        documents = [split(text) if isinstance(text, str) else text for text in texts]
        encode_parts = getattr(self.encode_batch, "encode_parts", None)
        if not (self.split_sentences and encode_parts):
            return documents, self.encode_batch(list(itertools.chain.from_iterable(documents)))
        documents = [
            (isinstance(text, str) and with_white_space(text, sentences)) or with_spaces(sentences)
            for text, sentences in zip(texts, documents, strict=True)
        ]
        return documents, encode_parts(documents)


def _digest(document: Document) -> bytes:
    text = document if isinstance(document, str) else "\0".join(document)
    return hashlib.sha256(text.encode(errors="surrogatepass")).digest()[:16]
