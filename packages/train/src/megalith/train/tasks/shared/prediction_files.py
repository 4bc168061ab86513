"""The file that a scored set's predictions go to."""

from collections.abc import Iterable
from pathlib import Path

from megalith.train.checkpoint.outputs import check_output
from megalith.train.config.scoring import ScoredSets


def predictions_file(files: ScoredSets, part: str, name: str, inputs: Iterable[str | None]) -> Path | None:
    """Raises unless it can be written without losing anything."""
    if not files.predictions_prefix:
        return None
    path = Path(f"{files.predictions_prefix}_{part}_{name}_inputs_preds_labels.jsonl")
    check_output(path, inputs, is_predictions, f"the file of `data.{part}.predictions_prefix`")
    return path


def is_predictions(head: bytes) -> bool:
    return head.startswith(b'{"input": ')
