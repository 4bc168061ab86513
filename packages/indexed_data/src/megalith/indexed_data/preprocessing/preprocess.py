"""Turns text files into indexed datasets, on several processes."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.indexed.tokenizer_record import TokenizerRecord
from megalith.indexed_data.indexed.writer import IndexedDatasetWriter
from megalith.indexed_data.paths import StrPath
from megalith.indexed_data.preprocessing.markers import MarkerTally
from megalith.indexed_data.preprocessing.sentence_spacing import with_spaces, with_white_space
from megalith.indexed_data.preprocessing.workers import map_in_order
from megalith.indexed_data.reading.corpus import Chunk, Document, Progress, key_list, read_chunks

logger = logging.getLogger(__name__)

_EncodeBatch = Callable[[list[str]], Sequence[Sequence[int]]]


class WrittenDataset(NamedTuple):
    """The prefix of a dataset that `preprocess` wrote, and how many documents, sequences and tokens it has."""

    prefix: Path
    documents: int
    sequences: int
    tokens: int


def preprocess(
    inputs: StrPath | Iterable[StrPath],
    output_prefix: StrPath,
    encode_batch: _EncodeBatch,
    *,
    vocab_size: int,
    json_keys: Sequence[str] = ("text",),
    input_format: str = "auto",
    eod_id: int | None = None,
    split_sentences: Callable[[str], list[str]] | None = None,
    tokenizer_record: TokenizerRecord | None = None,
    markers: Collection[str] = (),
    workers: int = 1,
    progress: Progress | None = None,
) -> list[WrittenDataset]:
    """Writes `<output_prefix>_<key>_document` for each key, or `..._sentence` with `split_sentences`.

    Inputs are read as by `read_documents`, but a list of sentences gives a sequence for each, as it is. `eod_id` ends
    each document. Sentences and documents that give no tokens are dropped. The bytes do not depend on `workers`; with
    more than one, the callables must be picklable and the calling script needs an `if __name__ == "__main__"` guard.

    If `encode_batch` has an `encode_parts` method, as a tokenizer's `bulk_encoder` does, a split document keeps the
    white space between its sentences, and the sentences of a list get a space between them.

    `markers` are spellings of special tokens, given when the user has not said whether the text means those tokens.
    A file that is full of them is refused.
    """
    if workers < 1:
        raise DataError(f"The number of workers is {workers}; it must be at least 1.")
    keys = key_list(json_keys)
    level = "sentence" if split_sentences else "document"
    encoder = _Encoder(encode_batch, split_sentences, eod_id, list(markers))
    tallies: dict[tuple[Path, str], MarkerTally] = {}
    dropped = dict.fromkeys(keys, 0)
    with contextlib.ExitStack() as stack:
        writers = {
            key: stack.enter_context(
                IndexedDatasetWriter(
                    f"{output_prefix}_{key}_{level}", vocab_size=vocab_size, tokenizer_record=tokenizer_record
                )
            )
            for key in keys
        }
        results = map_in_order(encoder, read_chunks(inputs, keys, input_format, progress), workers)
        for result in stack.enter_context(contextlib.closing(results)):
            for key, encoded in zip(keys, result, strict=True):
                writers[key].add_documents(encoded.tokens, encoded.lengths, encoded.sequences_per_document)
                dropped[key] += encoded.dropped
                tally = tallies.setdefault((encoded.path, key), MarkerTally())
                tally.add(encoded.markers)
                if tally.is_full:
                    raise DataError(
                        f"{encoded.path} is full of the tokenizer's special tokens: {tally.describe()}. Add "
                        "--allow-special if they are meant as those tokens, or --no-allow-special if they are text."
                    )
        for key, writer in writers.items():
            if not writer.num_documents:
                raise DataError(
                    f"No document of the input has any {key!r} to encode, so nothing was written."
                )
            if dropped[key]:
                logger.warning("Left out %d document(s) whose %r gives no tokens.", dropped[key], key)
    return [
        WrittenDataset(w.prefix, w.num_documents, w.num_sequences, w.num_tokens) for w in writers.values()
    ]


class _Encoded(NamedTuple):
    """The token ids of one column of one chunk, as the flat arrays that the writer takes."""

    tokens: np.ndarray
    lengths: np.ndarray
    sequences_per_document: np.ndarray
    dropped: int
    path: Path
    markers: MarkerTally


@dataclass(frozen=True)
class _Encoder:
    """Tokenizes a chunk. It is pickled and sent to each worker process."""

    encode_batch: _EncodeBatch
    split_sentences: Callable[[str], list[str]] | None
    eod_id: int | None
    markers: list[str]

    def __call__(self, chunk: Chunk) -> list[_Encoded]:
        return [self._encode(chunk.path, texts) for texts in chunk.documents()]

    def _encode(self, path: Path, texts: list[Document]) -> _Encoded:
        """Tokenizes one column's documents, and drops the sentences and documents that give no tokens."""
        documents, ids_of_parts = self._split_and_encode(texts)
        encoded = iter(ids_of_parts)
        ending = [] if self.eod_id is None else [[self.eod_id]]
        pieces: list[Sequence[int]] = []
        lengths, counts = [], []
        for document in documents:
            if kept := [ids for ids in itertools.islice(encoded, len(document)) if len(ids)]:
                pieces += kept + ending
                lengths += [len(ids) for ids in kept]
                lengths[-1] += len(ending)
                counts.append(len(kept))
        tokens = np.concatenate(pieces, dtype=np.int32) if pieces else np.zeros(0, np.int32)
        dropped = len(texts) - len(counts)
        markers = MarkerTally.of(["".join(parts) for parts in documents], self.markers)
        return _Encoded(
            tokens, np.array(lengths, np.int64), np.array(counts, np.int64), dropped, path, markers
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
