"""A run's exported model, in model/: which step it holds, and how it is replaced without harm to a user's files."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from megalith import models
from megalith.train._common.atomic import replacing
from megalith.train.checkpoint import files
from megalith.train.checkpoint.checkpoints import checksum, list_checkpoints
from megalith.train.migrations.run_folder import recover_export_record

EXPORT = "model"

_RECORD = "export.json"
_FORMAT_VERSION = 1
_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


@dataclass(frozen=True)
class ExportRecord:
    """Holds the content of export.json, which says which step a model folder is from."""

    step: int
    """The step that the run had reached."""
    weights_step: int
    """The step of the weights, which is earlier if the best checkpoint was exported."""
    identity: dict[str, str | None]
    """What the model's ids and labels mean, as `Task.identity` gives it."""
    checksums: dict[str, str]

    @classmethod
    def read(cls, folder: Path) -> "ExportRecord | None":
        """Returns the record in a model folder, or None if it has no readable one."""
        with suppress(files.DamagedError, TypeError, NotADirectoryError):
            return cls(**files.read_json(folder / _RECORD, _FORMAT_VERSION))
        return None


def has_export(run_dir: Path) -> bool:
    """Returns whether the run folder has a model in model/."""
    return (run_dir / EXPORT / _CONFIG).is_file()


def _record_of_run(run_dir: Path) -> ExportRecord | None:
    """Returns the record of a run's model/, or None if it has no export that it is known to have written."""
    if not has_export(run_dir):
        return None
    if record := ExportRecord.read(run_dir / EXPORT):
        return record
    content = recover_export_record(
        run_dir, [checkpoint.path for checkpoint in list_checkpoints(run_dir)], checksum
    )
    return ExportRecord(**content) if content else None


def is_exported(run_dir: Path, step: int, weights_step: int) -> bool:
    """Returns whether model/ is the complete and unchanged export of these steps, which are as in `ExportRecord`."""
    folder = run_dir / EXPORT
    record = ExportRecord.read(folder)
    if record is None or (record.step, record.weights_step) != (step, weights_step):
        return False
    is_whole = all((folder / name).exists() for name in record.checksums)
    return is_whole and checksum(folder / _WEIGHTS) == record.checksums[_WEIGHTS]


def export_step(run_dir: Path) -> int:
    """Returns the step at which the run wrote model/, or 0 if it has written none."""
    record = _record_of_run(run_dir)
    return record.step if record else 0


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Makes a full disk's error in the block name `path`, which the user knows, and not the hidden draft."""
    try:
        yield
    except (models.ModelError, OSError) as error:
        if isinstance(cause := error if isinstance(error, OSError) else error.__cause__, OSError):
            raise OSError(cause.errno, cause.strerror, str(path)) from None
        raise


def write_record(
    folder: Path, identity: dict[str, str | None], step: int = 0, weights_step: int = 0
) -> dict[str, str]:
    """Writes export.json into a finished model folder, and returns the checksums of the folder's other files."""
    sums = {path.name: checksum(path) for path in folder.iterdir()}
    files.write_json(
        folder / _RECORD, _FORMAT_VERSION, asdict(ExportRecord(step, weights_step, identity, sums))
    )
    return sums


def install(
    draft: Path, run_dir: Path, step: int, weights_step: int, identity: dict[str, str | None]
) -> Path | None:
    """Moves a finished export into model/. Returns the folder to which a user's files were moved, if any."""
    folder, sums = run_dir / EXPORT, write_record(draft, identity, step, weights_step)
    moves, archive = {draft: folder}, None
    if folder.exists():
        # Files are replaced one by one. All of a run's exports have one architecture, so the folder always loads.
        moves = {draft / name: folder / name for name in (*sorted(sums, key=_CONFIG.__eq__), _RECORD)}
        earlier = ExportRecord.read(folder) or _record_of_run(run_dir)
        written = earlier.checksums if earlier else {}
        names = [name for name in sums if (folder / name).exists()]
        edited = [name for name in names if checksum(folder / name) not in (written.get(name), sums[name])]
        archive = files.set_aside(run_dir, [folder / name for name in edited])
    for source, target in moves.items():
        with replacing(target) as new:
            shutil.move(source, new)
    return archive
