"""The run folder's copy of the resolved config, which never takes the place of a file that a user wrote."""

import zlib
from pathlib import Path

import yaml

from megalith.train.checkpoint import files
from megalith.train.checkpoint.checkpoints import list_checkpoints
from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig
from megalith.train.dialects.native import dump_yaml, to_yaml
from megalith.train.migrations.config import is_first_resolved

_USUAL, _BESIDE = "config.yaml", "config.resolved.yaml"


def find_config(run_dir: Path) -> Path:
    """Where the resolved config is, if the run has one."""
    return run_dir / (_BESIDE if (run_dir / _BESIDE).exists() else _USUAL)


def written_configs(run_dir: Path) -> list[Path]:
    """Those that a run wrote, and that nobody has edited since."""
    return [path for name in (_USUAL, _BESIDE) if (path := run_dir / name).is_file() and _is_untouched(path)]


def write_config(config: RunConfig, ours: list[Path]) -> None:
    """`ours` is what `written_configs` gave, while the checkpoints were still in place."""
    run_dir, body = Path(config.run_dir), to_yaml(config)
    usual, beside = run_dir / _USUAL, run_dir / _BESIDE
    path = beside if usual.exists() and usual not in ours else usual
    if beside.exists() and beside not in ours:
        files.set_aside(run_dir, [beside])
    files.write_text(path, _header(body) + body)
    if path != beside:
        beside.unlink(missing_ok=True)


def _header(body: str) -> str:
    return f"# Written by Megalith, which never replaces it once it is edited ({zlib.crc32(body.encode()):08x}).\n"


def _is_untouched(path: Path) -> bool:
    text = path.read_text(encoding="utf-8", errors="replace")
    body = text.partition("\n")[2]
    if text == _header(body) + body:
        return True
    if not text.startswith("version: 1\nrun_dir: "):
        return False
    # The first release wrote no header, but the same settings into its checkpoints.
    if saved := list_checkpoints(path.parent):
        return any(text == dump_yaml(checkpoint.config) for checkpoint in saved)
    try:
        values = yaml.safe_load(text)
    except yaml.YAMLError:
        return False
    return is_first_resolved(flatten(values)) and text == dump_yaml(values)
