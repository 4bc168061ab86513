"""Measures, for `check`, how much of each file of `validation.suites` is in the training data."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from megalith import indexed_data
from megalith.indexed_data import Column, count_ngrams_found
from megalith.train.interfaces.test_job import indexed_prefix
from megalith.train.tasks.pretraining.corpora import Corpora

# PaLM's rule, here on tokens: a row is contaminated if 70% of its 8-grams are in the training data.
_NGRAM, _CONTAMINATED = 8, 0.7


def describe_contamination(corpora: Corpora) -> Iterator[str]:
    """Yields a line for each file of the suites. It reads the training data once, for all of them."""
    files = [
        (suite.name, file, _rows(file, corpora))
        for suite in corpora.config.validation.suites
        for name in suite.files or ()
        for file in ([name] if indexed_prefix(name) else map(str, indexed_data.find_files(name)))
    ]
    if not files:
        return
    texts = [ids for _, _, rows in files for ids in rows]
    found = count_ngrams_found(texts, corpora.documents("training"), _NGRAM, corpora.data.cache_dir)
    ends = np.cumsum([len(rows) for _, _, rows in files])
    for (suite, file, rows), own in zip(files, np.split(found, ends[:-1]), strict=True):
        ngrams = np.array([max(0, len(ids) - _NGRAM + 1) for ids in rows])
        contaminated = int(((ngrams > 0) & (own >= _CONTAMINATED * ngrams)).sum())
        short = f" {count:,} rows are too short to tell." if (count := int((ngrams == 0).sum())) else ""
        yield (
            f"Contamination of the suite {suite}: {contaminated:,} of the {len(rows):,} rows of {file} "
            f"({contaminated / max(1, len(rows)):.1%}) are in the training data, as are "
            f"{own.sum() / max(1, ngrams.sum()):.1%} of its {_NGRAM}-grams.{short}"
        )


def _rows(file: str, corpora: Corpora) -> list[list[int]]:
    """Returns the ids of each row: a dataset's sequence, a text's line, or the longest text in a table's row."""
    if prefix := indexed_prefix(file):
        dataset = indexed_data.IndexedDataset(prefix)
        return [dataset[number].tolist() for number in range(len(dataset))]
    if indexed_data.table_format(file):
        names = indexed_data.column_names(file, [], every_row=True)
        table = indexed_data.read_table(file, [Column([name], "--column", optional=True) for name in names])
        texts = [max(_texts_in(row.values), key=len, default="") for row in table]
    else:
        texts = list(filter(str.strip, indexed_data.stream_lines(file)))
    return corpora.tokenizer.encode_batch(map(_without_frame, texts))


def _without_frame(text: str) -> str:
    """Returns a question without the "Question:" and "Answer:" that a benchmark puts around it."""
    return text.removeprefix("Question:").removesuffix("Answer:").strip()


def _texts_in(value: Any) -> Iterator[str]:
    """Yields every text in a value, at any depth of its lists and objects."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
