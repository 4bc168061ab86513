"""Names and recognises the files that validation and `test` write their predictions to."""

from collections.abc import Iterable
from pathlib import Path

from megalith.train.checkpoint.outputs import check_output


def predictions_file(prefix: str, part: str, name: str, inputs: Iterable[str | None]) -> Path:
    """Returns the file for one set's predictions. Raises unless it can be written without losing anything."""
    path = Path(f"{prefix}_{part}_{name}_inputs_preds_labels.jsonl")
    check_output(path, inputs, is_predictions_file, f"the file of `data.{part}.predictions_prefix`")
    return path


def is_predictions_file(head: bytes) -> bool:
    """Returns whether a file that starts with these bytes holds earlier predictions, which may be replaced."""
    return head.startswith(b'{"input": ')
