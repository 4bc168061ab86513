"""Finds each query's most similar documents, in a corpus that need not fit in memory."""

import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, compress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from megalith.eval import RETRIEVAL_DEPTH
from megalith.indexed_data import Column, column_names, read_squad, read_table, stream_lines, table_format
from megalith.train.errors import TrainError
from megalith.train.interfaces.batch_runner import BatchRunner
from megalith.train.interfaces.predict_job import Prediction
from megalith.train.tasks.embedding.encoder import TextEncoder
from megalith.train.tasks.retrieval.columns import DOCUMENT, POSITIVE
from megalith.train.tasks.retrieval.examples import documents_in
from megalith.train.tasks.retrieval.scoring import ranking_row

_CORPUS_COLUMNS = ("text", "contents", "content", *DOCUMENT, *POSITIVE, "body", "sentence")
_QUERIES_AT_ONCE = _DOCUMENTS_AT_ONCE = 2048


class Corpus:
    """Iterates over the `known` documents, which are distinct, and then those of files, read anew at each pass.

    A document is left out if an earlier one has the same text. `column` names that of the files' tables.
    """

    def __init__(self, known: Sequence[str], files: Sequence[str] = (), column: str | None = None) -> None:
        self._known, self._files = known, files
        self._is_named, self._column = (
            bool(column),
            Column([column] if column else _CORPUS_COLUMNS, "--corpus-column"),
        )
        if column and not files:
            raise TrainError("--corpus-column names a column of --corpus, which is not given; leave it out.")
        hashes = array.array("q", map(hash, self._with_repeats()))
        self._is_first = np.zeros(len(hashes), bool)
        self._is_first[np.unique(hashes, return_index=True)[1]] = True

    def __len__(self) -> int:
        return int(self._is_first.sum())

    def __iter__(self) -> Iterator[str]:
        return compress(self._with_repeats(), self._is_first)

    def _with_repeats(self) -> Iterator[str]:
        """Yields every document, duplicates included. Raises for a pipe or an empty file."""
        yield from self._known
        for file in self._files:
            if file == "-" or Path(file).is_fifo():
                raise TrainError(f"{file} is a pipe, and --corpus is read more than once. Save it as a file.")
            documents = self._documents(file)
            if (first := next(documents, None)) is None:
                raise TrainError(f"{file} has no documents. Give --corpus a file that has some.")
            yield from chain([first], documents)

    def _documents(self, file: str) -> Iterator[str]:
        """Yields the lines of a text file, the paragraphs of SQuAD's JSON, or one column of a table."""
        column = self._column
        if not (table_format(file) or self._is_named):
            yield from filter(str.strip, stream_lines(file))
        elif not self._is_named and "paragraphs" in column_names(file, [column]):
            yield from (str(row.values[1]) for row in read_squad(file))
        else:
            for row in read_table(file, [column], header=not column.is_numbered):
                yield from documents_in(row.values, f"{file}, {row.place}", file)


def search(
    runner: BatchRunner, encoder: TextEncoder, queries: Sequence[str], corpus: Corpus
) -> list[Prediction]:
    """Returns a row for each query with its best documents, each side under its own prompt. All ranks must call it."""
    prompt_for = encoder.settings.prompt_for
    vectors = encoder.all_vectors(runner.without_progress(), queries, prompt_for("query")).to(runner.device)
    documents = encoder.vectors(runner, corpus, prompt_for("document"))
    return rank(queries, encoder.for_comparing(vectors), corpus, map(encoder.for_comparing, documents))


def rank(
    queries: Sequence[str],
    query_vectors: Tensor,
    documents: Iterable[str],
    document_vectors: Iterable[Tensor],
) -> list[Prediction]:
    """Returns a row for each query with the documents whose vectors have the greatest dot products with its own.

    `document_vectors` gives [some documents, width] at a time.
    """
    shape = len(queries), 0
    scores, numbers, seen = (
        query_vectors.new_empty(shape),
        query_vectors.new_empty(shape, dtype=torch.int64),
        0,
    )
    for vectors in (part for chunk in document_vectors for part in chunk.split(_DOCUMENTS_AT_ONCE)):
        vectors, depth = vectors.to(query_vectors.device), min(RETRIEVAL_DEPTH, len(vectors))
        best = [
            (part @ vectors.T).nan_to_num_(-torch.inf).topk(depth)
            for part in query_vectors.split(_QUERIES_AT_ONCE)
        ]
        scores = torch.cat([scores, torch.cat([found.values for found in best])], 1)
        numbers = torch.cat([numbers, torch.cat([found.indices for found in best]) + seen], 1)
        kept = scores.argsort(dim=1, descending=True, stable=True)[:, :RETRIEVAL_DEPTH]
        scores, numbers, seen = scores.gather(1, kept), numbers.gather(1, kept), seen + len(vectors)
    wanted = set(numbers.flatten().tolist())
    texts = {number: text for number, text in enumerate(documents) if number in wanted}
    return [
        ranking_row(query, [texts[number] for number in own], own_scores)
        for query, own, own_scores in zip(queries, numbers.tolist(), scores.tolist(), strict=True)
    ]
