"""Recognises the config.yaml and the model/ folder of the first release, which marked neither as its own."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from megalith import models
from megalith.train.config.fields import flatten
from megalith.train.config.writing import dump_yaml
from megalith.train.migrations.config import is_written_by_run

_Record = dict[str, Any]
"""The content of a checkpoint.json, as it is stored."""


def is_unedited_without_header(text: str, checkpoints: Sequence[Path]) -> bool:
    """Returns whether this config.yaml, which has no checksum in a header, is as a run wrote it.

    `checkpoints` are the folders of the run's readable checkpoints, which hold the same settings.
    """
    if not text.startswith("version: 1\nrun_dir: "):
        return False
    if checkpoints:
        return any(text == dump_yaml(record["config"]) for record in _read_records(checkpoints).values())
    try:
        values = yaml.safe_load(text)
    except yaml.YAMLError:
        return False
    return is_written_by_run(flatten(values)) and text == dump_yaml(values)


def recover_export_record(
    run_dir: Path, checkpoints: Sequence[Path], checksum: Callable[[Path], str]
) -> dict[str, Any] | None:
    """Returns the content of the export.json that the run's model/ lacks, or None if its step cannot be told.

    `checkpoints` are the folders of the run's readable checkpoints, oldest first. The record has the checksums of the
    checkpoint's copies of the tokenizer and prompt files, and that of config.json if it is as the run wrote it.
    """
    records = _read_records(checkpoints)
    if not records or "data" in (newest := [*records.values()][-1]):
        return None
    exported = _best(records, newest) if newest["config"]["checkpoint"]["export_best"] else [*records][-1]
    step: int | None
    if _may_have_same_weights(run_dir / "model", exported):
        step, weights_step = newest["progress"]["step"], records[exported]["progress"]["step"]
    elif step := _last_step_without_checkpoints(run_dir):
        weights_step = step
    else:
        return None
    checksums = {
        name: value
        for name, value in newest["checksums"].items()
        if not name.endswith((".distcp", ".metadata"))
    }
    config_file = run_dir / "model" / "config.json"
    as_written = json.dumps({"megalith_format": 1, "model": newest["config"]["model"]}, indent=2) + "\n"
    if config_file.read_bytes() == as_written.encode():
        checksums[config_file.name] = checksum(config_file)
    return {"step": step, "weights_step": weights_step, "identity": {}, "checksums": checksums}


def _read_records(checkpoints: Sequence[Path]) -> dict[Path, _Record]:
    """Returns the checkpoint.json of each of these checkpoints that still exists."""
    records = {}
    for folder in checkpoints:
        with suppress(FileNotFoundError):  # A run that is still training has deleted it.
            records[folder] = json.loads((folder / "checkpoint.json").read_bytes())
    return records


def _best(records: dict[Path, _Record], newest: _Record) -> Path:
    """Returns the checkpoint with the best monitored value, and of equal ones the latest."""
    settings = newest["config"]["checkpoint"]
    sign = 1 if settings["mode"] == "max" else -1

    def merit(folder: Path) -> tuple[bool, float, int]:
        value = records[folder]["metrics"].get(settings["monitor"])
        return value is not None, sign * (value or 0), records[folder]["progress"]["step"]

    return max(records, key=merit)


def _may_have_same_weights(export: Path, checkpoint: Path) -> bool:
    """Compares the scale of one norm, which is small, and which every update changes."""
    from megalith.parallel import CheckpointError, SavedTensors  # This imports torch.

    try:
        exported, saved = models.read_weights(export), SavedTensors(checkpoint, "model.")
        name = next(name for name in saved if name.endswith("norm.weight"))
        return name in exported and exported[name].equal(saved[name])
    except CheckpointError:
        return True
    except models.ModelError:
        return False


def _last_step_without_checkpoints(run_dir: Path) -> int | None:
    """Returns the last logged step, if the run was last trained with checkpoints off."""
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        if not yaml.safe_load((run_dir / "config.yaml").read_bytes())["checkpoint"]["enabled"]:
            return int(json.loads((run_dir / "metrics.jsonl").read_bytes().splitlines()[-1])["step"])
    return None
