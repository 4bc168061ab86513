"""Turns text files into indexed datasets, on several processes."""

import contextlib
import itertools
import logging
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.files import StrPath
from megalith.indexed_data.indexed.tokenizer_record import TokenizerRecord
from megalith.indexed_data.indexed.writer import IndexedDatasetWriter
from megalith.indexed_data.text.corpus import Chunk, Document, Progress, key_list, read_chunks
from megalith.indexed_data.text.markers import MarkerTally
from megalith.indexed_data.text.sentence_parts import with_spaces, with_white_space

logger = logging.getLogger(__name__)

_EncodeBatch = Callable[[list[str]], Sequence[Sequence[int]]]


class WrittenDataset(NamedTuple):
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

    `markers` are special tokens of which nobody has said whether the text means them. A file full of them is refused.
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
        results = _encode_in_order(encoder, read_chunks(inputs, keys, input_format, progress), workers)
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
    """One key's documents of one chunk, as flat arrays."""

    tokens: np.ndarray
    lengths: np.ndarray
    sequences_per_document: np.ndarray
    dropped: int
    path: Path
    markers: MarkerTally


@dataclass(frozen=True)
class _Encoder:
    encode_batch: _EncodeBatch
    split_sentences: Callable[[str], list[str]] | None
    eod_id: int | None
    markers: list[str]

    def __call__(self, chunk: Chunk) -> list[_Encoded]:
        return [self._encode(chunk.path, texts) for texts in chunk.documents()]

    def _encode(self, path: Path, texts: list[Document]) -> _Encoded:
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
        dropped, markers = (
            len(texts) - len(counts),
            MarkerTally.of(["".join(parts) for parts in documents], self.markers),
        )
        return _Encoded(
            tokens, np.array(lengths, np.int64), np.array(counts, np.int64), dropped, path, markers
        )

    def _split_and_encode(self, texts: list[Document]) -> tuple[list[list[str]], Sequence[Sequence[int]]]:
        """Returns each document's parts, and the ids of all the parts."""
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


def _encode_in_order(
    encoder: _Encoder, chunks: Iterator[Chunk], workers: int
) -> Generator[list[_Encoded], None, None]:
    first = list(itertools.islice(chunks, workers))
    count = len(first)  # A small input needs fewer workers, or none.
    chunks = itertools.chain(first, chunks)
    if count < 2:
        yield from map(encoder, chunks)
        return
    with _started_workers(count) as idle:
        for pipe in idle:
            with _worker_alive():
                pipe.send(encoder)
        busy: dict[Connection, int] = {}
        finished: dict[int, list[_Encoded] | Exception] = {}
        sent = written = 0
        upcoming = next(chunks, None)
        while upcoming or written < sent:
            # The limit keeps results from piling up behind one slow chunk.
            if upcoming and idle and sent < written + 4 * count:
                pipe = idle.pop()
                with _worker_alive():
                    pipe.send(upcoming)
                busy[pipe] = sent
                sent += 1
                upcoming = next(chunks, None)
            elif written in finished:
                result = finished.pop(written)
                if isinstance(result, Exception):
                    raise result
                yield result
                written += 1
            else:
                ready = wait(list(busy))
                for pipe in [pipe for pipe in busy if pipe in ready]:
                    with _worker_alive():
                        finished[busy.pop(pipe)] = pipe.recv()
                    idle.append(pipe)


@contextlib.contextmanager
def _started_workers(count: int) -> Iterator[list[Connection]]:
    """A pipe to each worker. Unlike a pool's shared queue, a pipe tells either end when the other dies."""
    context = multiprocessing.get_context("spawn")  # Forking is unsafe once a tokenizer has started threads.
    with contextlib.ExitStack() as stack:
        pipes = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            pipes.append(stack.enter_context(ours))
            with theirs:
                process = context.Process(target=_serve, args=(theirs,), daemon=True)
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield pipes


@contextlib.contextmanager
def _worker_alive() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        raise DataError(
            "A worker process died, so nothing was written. If it ran out of memory, lower --workers "
            "or use shorter documents."
        ) from error


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and ends its workers.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers already fill the cores.
    with contextlib.suppress(EOFError, OSError):  # The parent is gone.
        encoder = pipe.recv()
        while True:
            chunk = pipe.recv()
            try:
                result = encoder(chunk)
            except Exception as error:
                error.add_note(traceback.format_exc())
                result = error
            pipe.send(result)
