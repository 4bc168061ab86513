"""Writes JSON Lines files that appear only once they are complete."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from megalith.eval._common.atomic import replacing
from megalith.eval.errors import EvalError


@contextmanager
def json_lines_writer(path: str | os.PathLike[str]) -> Iterator[Callable[[object], object]]:
    """Yields a function that writes one row. Rows are ASCII, so no reader can split one in two."""
    target = Path(os.path.realpath(path))  # A link stays a link.
    if target.exists() and not target.is_file():
        raise EvalError(f"{path} is not a regular file; give the name of a file to write")
    with replacing(target) as draft, draft.open("w", encoding="ascii", newline="\n") as file:
        yield lambda row: file.write(json.dumps(row) + "\n")


def write_rows(path: str | os.PathLike[str], rows: Iterable[Mapping[str, object]]) -> None:
    """Writes JSON Lines atomically, making the folder if need be."""
    with json_lines_writer(path) as write:
        for row in rows:
            write(row)


def write_predictions(
    path: str | os.PathLike[str],
    inputs: Sequence[str],
    predictions: Sequence[str],
    labels: Sequence[str | Sequence[str]],
) -> None:
    """Writes NeMo's `{"input", "pred", "label"}` lines atomically, making the folder if need be."""
    if not len(inputs) == len(predictions) == len(labels):
        raise EvalError(
            f"{path}: there are {len(inputs):,} inputs, {len(predictions):,} predictions and "
            f"{len(labels):,} labels; give one of each for every example"
        )
    with json_lines_writer(path) as write:
        for text, prediction, label in zip(inputs, predictions, labels, strict=True):
            write({"input": text, "pred": prediction, "label": label})
