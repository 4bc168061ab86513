"""A run's model/ folder: how new it is, and how it is replaced without harm to what a user put there."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import yaml

from megalith import models
from megalith.train._common.atomic import replacing
from megalith.train.checkpoint import files
from megalith.train.checkpoint.checkpoints import Checkpoint, checksum, list_checkpoints
from megalith.train.checkpoint.ranking import best_first

EXPORT = "model"

_RECORD = "export.json"
_FORMAT_VERSION = 1
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


@dataclass(frozen=True)
class ExportRecord:
    step: int
    """Where the run stood."""
    weights_step: int
    """Earlier, if the best checkpoint was exported."""
    identity: dict[str, str | None]
    """As `Task.identity` gives it."""
    checksums: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> "ExportRecord | None":
        """None for any other model folder, and for an export of the first release."""
        with suppress(files.DamagedError, TypeError, NotADirectoryError):
            return cls(**files.read_json(folder / _RECORD, _FORMAT_VERSION))
        return None


def has_export(run_dir: Path) -> bool:
    return (run_dir / EXPORT / _CONFIG).is_file()


def is_exported(run_dir: Path, step: int, weights_step: int) -> bool:
    record = ExportRecord.read(run_dir / EXPORT)
    if record is None or (record.step, record.weights_step) != (step, weights_step):
        return False
    folder = run_dir / EXPORT
    is_whole = all((folder / name).exists() for name in record.checksums)
    return is_whole and checksum(folder / _WEIGHTS) == record.checksums[_WEIGHTS]


def export_step(run_dir: Path) -> int:
    """Where the run stood when it wrote model/, or 0 if there is none."""
    if not has_export(run_dir):
        return 0
    if record := ExportRecord.read(run_dir / EXPORT):
        return record.step
    checkpoints = list_checkpoints(run_dir)
    if not checkpoints[-1].is_from_first_release:
        return 0
    # The first release recorded no step. It exported its newest or its best checkpoint, unless they were off.
    newest, settings = checkpoints[-1], checkpoints[-1].config["checkpoint"]
    chosen = (
        best_first(checkpoints, settings["monitor"], settings["mode"])[0]
        if settings["export_best"]
        else newest
    )
    if _may_hold(run_dir / EXPORT, chosen):
        return newest.progress.step
    with suppress(OSError, ValueError, LookupError, TypeError, yaml.YAMLError):
        if not yaml.safe_load((run_dir / "config.yaml").read_bytes())["checkpoint"]["enabled"]:
            return int(json.loads((run_dir / "metrics.jsonl").read_bytes().splitlines()[-1])["step"])
    return 0


def _may_hold(export: Path, checkpoint: Checkpoint) -> bool:
    from megalith.parallel import CheckpointError
    from megalith.train.checkpoint.tensors import read_checkpoint_weights

    try:
        exported, saved = models.read_weights(export), read_checkpoint_weights(checkpoint.path, verify=False)
        # A norm is small, and every update moves it.
        name = next(name for name in saved if name.endswith("norm.weight"))
        return name in exported and exported[name].equal(saved[name])
    except CheckpointError:
        return True
    except models.ModelError:
        return False


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Around the writing of a model's draft: a full disk's error names `path`, which is what the user knows."""
    try:
        yield
    except (models.ModelError, OSError) as error:
        if isinstance(cause := error if isinstance(error, OSError) else error.__cause__, OSError):
            raise OSError(cause.errno, cause.strerror, str(path)) from None
        raise


def write_record(
    folder: Path, identity: dict[str, str | None], step: int = 0, weights_step: int = 0
) -> dict[str, str]:
    """Returns the checksums of the folder's other files."""
    sums = {path.name: checksum(path) for path in folder.iterdir()}
    files.write_json(
        folder / _RECORD, _FORMAT_VERSION, asdict(ExportRecord(step, weights_step, identity, sums))
    )
    return sums


def install(
    draft: Path, run_dir: Path, step: int, weights_step: int, identity: dict[str, str | None]
) -> Path | None:
    """Moves a finished export into model/. Returns where any files went that a user had put in its way."""
    folder, sums = run_dir / EXPORT, write_record(draft, identity, step, weights_step)
    moves, archive = {draft: folder}, None
    if folder.exists():
        # A run's exports share their architecture, so the folder is whole at every moment.
        moves = {draft / name: folder / name for name in (*sorted(sums, key=_CONFIG.__eq__), _RECORD)}
        earlier = ExportRecord.read(folder)
        written = earlier.checksums if earlier else {}
        names = [name for name in sums if (folder / name).exists()]
        theirs = [name for name in names if checksum(folder / name) not in (written.get(name), sums[name])]
        archive = files.set_aside(run_dir, [folder / name for name in theirs])
    for source, target in moves.items():
        with replacing(target) as new:
            shutil.move(source, new)
    return archive
