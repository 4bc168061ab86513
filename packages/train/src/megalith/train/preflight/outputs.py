"""Checks that a run can write where its settings say, and would overwrite nothing of value there."""

import importlib.util
import itertools
import os
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from megalith.train.checkpoint.checkpoints import Checkpoint, checkpoint_name
from megalith.train.checkpoint.exports import EXPORT
from megalith.train.checkpoint.outputs import OutputKind, check_output, check_writable
from megalith.train.checkpoint.run_folder import LOCK, METRICS, RUN_FILES, is_in
from megalith.train.config.fields import flatten
from megalith.train.config.run import RunConfig
from megalith.train.errors import Problem, TrainError, raise_all

_WIDE_NUMBER = 10 / 3  # No logged value makes a checkpoint's name much longer than this one does.


class _Output(NamedTuple):
    """A file or a folder that a run will write."""

    setting: str
    """The name by which a message calls this output."""
    path: Path
    kind: OutputKind


def check_run_outputs(config: RunConfig, resumed: Checkpoint | None) -> None:
    """Raises for every output that cannot be written.

    Tasks check their own prediction files, whose names they choose.
    """
    folder, problems = Path(config.run_dir), list[Problem]()
    outputs = [_Output("`run_dir`", folder, "folder"), *_in_run_folder(config), *_named_by_user(config)]
    is_fresh = not (resumed and is_in(folder, resumed))
    set_aside = [folder / name for name in RUN_FILES if is_fresh and os.path.exists(folder / name)]  # noqa: PTH110
    refused: list[Path] = []
    for setting, path, kind in outputs:
        if any(_lies_in(path, place) for place in refused):
            continue  # It has the same obstacle.
        # A fresh start moves an earlier run's files away, so they are no obstacle.
        is_cleared = any(_lies_in(path, place) for place in set_aside)
        try:
            check_writable(folder / ".new" / path.name if is_cleared else path, setting, kind)
        except TrainError as error:
            refused.append(path)
            problems += error.problems
    raise_all(problems)
    _check_log(config)
    _check_apart([*outputs, *_prediction_folders(config)])
    _check_start_is_safe(config)


def check_cache_folder(config: RunConfig) -> None:
    """Raises if `data.cache_dir` cannot be made. One that exists may be read-only, if it already has the indices."""
    folder = getattr(config.data, "cache_dir", None)
    if folder and not os.path.isdir(path := Path(folder).expanduser()):  # noqa: PTH112  Never raises.
        check_writable(path, "`data.cache_dir`", "folder")


def _in_run_folder(config: RunConfig) -> Iterator[_Output]:
    """Yields the outputs that these settings make the run write in its own folder."""
    folder, checkpoint, log = Path(config.run_dir), config.checkpoint, config.log
    yield _Output("the lock of `run_dir`", folder / LOCK, "log")
    yield _Output("the metrics file of `run_dir`", folder / METRICS, "log")
    yield _Output("the model folder of `run_dir`", folder / EXPORT, "folder")
    if checkpoint.enabled:
        yield _Output("the checkpoint folder of `run_dir`", folder / "checkpoints", "folder")
        values = dict.fromkeys(["step", *re.findall(r"\w+", checkpoint.name)], _WIDE_NUMBER)
        name = checkpoint_name(checkpoint.name, values)
        yield _Output("a folder named by `checkpoint.name`", folder / "checkpoints" / name, "folder")
    if checkpoint.save_nemo != "never":
        archive = folder / "checkpoints" / f"{checkpoint.nemo_name}.nemo"
        yield _Output("the archive named by `checkpoint.nemo_name`", archive, "file")
    if log.tensorboard and not log.tensorboard_dir:
        yield _Output("the folder of `log.tensorboard`", folder / "tensorboard", "folder")
    if log.profile_steps:
        yield _Output("the folder of `log.profile_steps`", folder / "profile", "folder")
    if log.wandb:
        yield _Output("the folder of `log.wandb`", folder / "wandb", "folder")


def _named_by_user(config: RunConfig) -> Iterator[_Output]:
    """Yields the outputs whose paths the user has chosen."""
    log = config.log
    if log.file:
        yield _Output("`log.file`", Path(log.file), "log")
    if log.tensorboard and log.tensorboard_dir:
        yield _Output("`log.tensorboard_dir`", Path(log.tensorboard_dir), "folder")
    if config.checkpoint.nemo_path:
        yield _Output("`checkpoint.nemo_path`", Path(config.checkpoint.nemo_path).expanduser(), "file")


def _prediction_folders(config: RunConfig) -> Iterator[_Output]:
    """Yields the folders into which validation and the test will write predictions."""
    values = flatten(config.data.model_dump(), "data.")
    for field in ("data.validation.predictions_prefix", "data.test.predictions_prefix"):
        if values.get(field):
            yield _Output(f"the folder of `{field}`", Path(f"{values[field]}_").parent, "folder")


def _lies_in(path: Path, place: Path) -> bool:
    return Path(os.path.abspath(path)).is_relative_to(os.path.abspath(place))  # noqa: PTH100  Keeps links.


def _check_apart(outputs: list[_Output]) -> None:
    """Raises if an output file has the path of another output, or of a folder above it."""
    for file, other in itertools.permutations(outputs, 2):
        if file.kind != "folder" and _lies_in(other.path, file.path):
            raise TrainError(
                f"{file.setting} is the file {file.path}, and {other.setting} is {other.path}. Give each a place "
                "of its own."
            )


def _check_log(config: RunConfig) -> None:
    """Raises if `log.file` would harm another file, or if `log.wandb` lacks its package."""
    if config.log.file:
        texts = [value for value in flatten(config.data.model_dump()).values() if isinstance(value, list)]
        inputs = [config.init_hparams, *(name for names in texts for name in names if isinstance(name, str))]
        path = Path(config.log.file)
        check_output(path, inputs, partial(_is_log, path), "`log.file`", "log")
    if config.log.wandb and not importlib.util.find_spec("wandb"):
        raise TrainError("`log.wandb` needs the wandb package: run `pip install wandb`.")


def _is_log(path: Path, head: bytes) -> bool:
    """Returns whether a file that starts with these bytes is a log, which appending rows does not harm."""
    return path.suffix in (".log", ".out") or bool(re.search(rb"(?m)^[\d-]{10} [\d:]{8} step ", head))


def _check_start_is_safe(config: RunConfig) -> None:
    """Raises if `init_from` lies where the run would move it aside or write over it."""
    folder = Path(config.run_dir).absolute()
    if config.init_from and not (folder / METRICS).exists():
        source = Path(config.init_from).expanduser().resolve()
        if any(source.is_relative_to((folder / name).resolve()) for name in RUN_FILES):
            raise TrainError(
                f"`init_from` is {config.init_from}, where the run keeps its own files; choose another `run_dir`."
            )
