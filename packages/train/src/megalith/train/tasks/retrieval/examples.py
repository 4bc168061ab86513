"""Reads queries with their documents, and scored pairs of texts."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from megalith.indexed_data import Column, read_cell, read_squad, read_table, table_format
from megalith.train.errors import TrainError
from megalith.train.tasks.retrieval.columns import ColumnChoice, Layout
from megalith.train.tasks.shared.cells import label_name, number_in, text_of
from megalith.train.tasks.shared.columns import ignore_setting


class Query(NamedTuple):
    """A query, its relevant documents, and any that are known to be irrelevant."""

    text: str
    positives: tuple[str, ...]
    negatives: tuple[str, ...] = ()

    @property
    def texts(self) -> tuple[str, ...]:
        """Returns the query and all its documents."""
        return self.text, *self.positives, *self.negatives


class ScoredPair(NamedTuple):
    """A pair of texts, with how similar they are."""

    texts: tuple[str, str]
    score: float
    place: str
    """Its file and row, for error messages."""


def read_examples(file: str, layout: Layout, choice: ColumnChoice) -> Iterator[Any]:
    """Yields a `ScoredPair` for each row if the layout is scored, and otherwise a `Query`. Raises for a bad row."""
    is_empty = True
    for place, (first, second, *others) in _rows(file, layout):
        is_empty = False
        if layout.is_scored:
            texts = _text(first, place, "text"), _text(second, place, "text_pair")
            yield ScoredPair(texts, _score(others[0], place, layout, choice), place)
            continue
        query, positives = _text(first, place, "query"), documents_in([second], place, file)
        if not positives:
            problem = "the positive is empty, so the query has no relevant document"
            raise TrainError(f"{place}: {problem}. Fill it in, or remove the row.")
        negatives = tuple(text for text in documents_in(others, place, file) if text not in positives)
        yield Query(query, positives, negatives)
    if is_empty:
        raise TrainError(f"{file} has no examples. Give a file that has some.")


def merge_queries(rows: Iterable[Query]) -> list[Query]:
    """Returns each distinct query once, in the order of first rows, with the documents of all its rows."""
    merged: dict[str, tuple[dict[str, None], dict[str, None]]] = {}
    for row in rows:
        positives, negatives = merged.setdefault(row.text, ({}, {}))
        positives.update(dict.fromkeys(row.positives))
        negatives.update(dict.fromkeys(row.negatives))
    return [
        Query(text, tuple(positives), tuple(other for other in negatives if other not in positives))
        for text, (positives, negatives) in merged.items()
    ]


def documents_in(cells: Sequence[Any], place: str, file: str) -> tuple[str, ...]:
    """Returns the distinct texts, other than blank ones, of cells that each hold a document or a list of them.

    A document is a text, or an object with a `text`.
    """
    found: dict[str, None] = {}
    for cell in cells:
        # Where the format has lists of its own, a text that looks like one is only a text.
        if isinstance(cell, str) and cell.startswith("[") and table_format(file) in ("csv", "tsv", None):
            cell = read_cell(cell, place)
        for item in cell if isinstance(cell, list) else [cell]:
            text = text_of(item.get("text", item) if isinstance(item, dict) else item, place, "document")
            if text.strip() and item == item:  # pandas writes NaN for a missing text.
                found[text] = None
    return tuple(found)


def _rows(file: str, layout: Layout) -> Iterator[tuple[str, list[Any]]]:
    """Yields each row's place, and its cells in the order of the layout's roles."""
    if layout.is_squad:  # A question that its context does not answer is no query for that context.
        yield from (
            (f"{file}, {row.place}", row.values[:2]) for row in read_squad(file) if row.values[2] != []
        )
        return
    columns = [Column([name], role, optional=True) for role, names in layout.names.items() for name in names]
    for row in read_table(file, columns, header=layout.has_header):
        yield f"{file}, {row.place}", row.values


def _text(cell: Any, place: str, role: str) -> str:
    """Returns a cell as text, and raises if it is empty or NaN."""
    text = text_of(cell, place, role)
    if not text.strip() or cell != cell:
        raise TrainError(f"{place}: the {role} is empty. Fill it in, or remove the row.")
    return text


def _score(cell: Any, place: str, layout: Layout, choice: ColumnChoice) -> float:
    """Returns a cell as a number, where true is 1 and false is 0. Raises on anything else."""
    label = label_name(cell)
    score = {"true": 1.0, "false": 0.0}.get(label.casefold(), number_in(label))
    if score is None:
        raise TrainError(
            f"{place}: the score is {repr(label[:60]) if label else 'empty'}, and must be a number. Correct it; or, if "
            f"every pair belongs together, add {ignore_setting(layout.names['label'][0], choice.is_training)}."
        )
    return score
