"""Writes the resolved config into the run folder, without ever replacing a file that a user wrote or edited."""

import zlib
from pathlib import Path

from megalith.train.checkpoint import files
from megalith.train.checkpoint.checkpoints import list_checkpoints
from megalith.train.config.run import RunConfig
from megalith.train.config.writing import dump_yaml
from megalith.train.migrations.run_folder import is_unedited_without_header

_USUAL, _BESIDE = "config.yaml", "config.resolved.yaml"


def find_config(run_dir: Path) -> Path:
    """Returns the path of the run's resolved config, which may not exist."""
    return run_dir / (_BESIDE if (run_dir / _BESIDE).exists() else _USUAL)


def written_configs(run_dir: Path) -> list[Path]:
    """Returns the config files that a run wrote in this folder, and that nobody has edited since."""
    return [path for name in (_USUAL, _BESIDE) if (path := run_dir / name).is_file() and _is_untouched(path)]


def write_config(config: RunConfig, ours: list[Path]) -> None:
    """Writes config.yaml or, if that is the user's file, config.resolved.yaml.

    `ours` is what `written_configs` returned before any checkpoint was moved.
    """
    run_dir, body = Path(config.run_dir), dump_yaml(config.model_dump(mode="json"))
    usual, beside = run_dir / _USUAL, run_dir / _BESIDE
    path = beside if usual.exists() and usual not in ours else usual
    if beside.exists() and beside not in ours:
        files.set_aside(run_dir, [beside])
    files.write_text(path, _header(body) + body)
    if path != beside:
        beside.unlink(missing_ok=True)


def _header(body: str) -> str:
    """Returns the first line of the file, which has a checksum of the rest."""
    return f"# Written by Megalith, which never replaces it once it is edited ({zlib.crc32(body.encode()):08x}).\n"


def _is_untouched(path: Path) -> bool:
    """Returns whether a config file is as a run wrote it, without a user's edits."""
    text = path.read_text(encoding="utf-8", errors="replace")
    body = text.partition("\n")[2]
    if text == _header(body) + body:
        return True
    return is_unedited_without_header(text, [checkpoint.path for checkpoint in list_checkpoints(path.parent)])
