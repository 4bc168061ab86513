"""What the commands do. Each imports torch only once its settings are known to be sound, since that takes seconds."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from megalith.indexed_data import DataError
from megalith.train.dialects.settings import (
    Arguments,
    Settings,
    load_settings,
    load_settings_with,
    load_settings_without_data,
)
from megalith.train.errors import TrainError

if TYPE_CHECKING:
    from megalith.train.interfaces.callback import Callback
    from megalith.train.interfaces.optimizer import Optimizer
    from megalith.train.interfaces.task import Task
    from megalith.train.preflight.plugins import Given
    from megalith.train.tools.doctor.report import Diagnosis

logger = logging.getLogger("megalith.train")


def train(
    settings: Settings | Arguments,
    *,
    task: "Task | None" = None,
    optimizer: "Optimizer | None" = None,
    callbacks: "Sequence[Callback]" = (),
    owns_process: bool = False,
) -> dict[str, Any]:
    """Runs what `megalith train` would, and returns what was logged for the model that it exports.

    If that model is the best checkpoint's, `step` and the scores are its own, and `last_step` is where training ended.
    One device runs in this process, as does a rank that torchrun started. For more it starts local ranks,
    so a script must call this under `if __name__ == "__main__"`. After SIGTERM or Ctrl-C it saves, and
    returns with the signal's number under `signal`.

    `task` and `optimizer` take the place of those that the settings name, and `callbacks` follow theirs. Ranks that
    it starts get copies. It leaves the global generators and torch's settings as they were. Only with
    `owns_process` does it tune this process's memory and products, which speeds a CPU up and cannot be undone.
    """
    settings, given = _with_objects(settings, task, optimizer, callbacks)
    from megalith.train.checkpoint.run_folder import refuse_if_in_use
    from megalith.train.engine.rank import run_job
    from megalith.train.preflight.job import prepare_job

    with _in_users_dialect(settings), _with_plugins(settings):
        refuse_if_in_use(settings.config)
        for note in settings.notes:
            logger.warning(note)
        job = prepare_job(settings.config, given=given)
        if settings.without_effect:
            keys = ", ".join(settings.without_effect)
            logger.info(f"These settings have no effect here (`megalith check` says why): {keys}.")
        return run_job(job, owns_process)


def evaluate(
    model: str | Path,
    inputs: str | Path | Sequence[str | Path],
    *,
    references: str | Path | Sequence[str | Path] = (),
    columns: Mapping[str, str | int] | None = None,
    header: bool | None = None,
    metric: str | None = None,
    average: str | None = None,
    positive_class: str | None = None,
    language: str | None = None,
    predictions: str | Path | None = None,
    max_length: int | None = None,
    max_new_tokens: int | None = None,
    window: int | None = None,
    stride: int | None = None,
    no_answer_threshold: float | None = None,
    tokenizer: str | Path | None = None,
    hparams: str | Path | None = None,
    device: str | None = None,
    devices: int = 1,
    dtype: str = "fp32",
    batch_size: int | None = None,
    progress: Callable[[int, int], object] | None = None,
    owns_process: bool = False,
) -> dict[str, float]:
    """The scores that `megalith test` prints; the arguments are its options. `columns` are names by role.

    For several `devices` it starts ranks, as `train` does, and each holds the whole model. `progress` is told how
    many rows are done, and their total.
    """
    counts = {"max_length": max_length, "max_new_tokens": max_new_tokens, "window": window, "stride": stride}
    for name, count in (counts | {"devices": devices, "batch_size": batch_size}).items():
        if count is not None and count < 1:
            raise TrainError(f"{name} is {count}; give 1 or more.")
    from megalith.train.inference.opening import OpenedModel
    from megalith.train.inference.testing import Hardware, run_test
    from megalith.train.inference.trial import Request

    request = Request(
        references=tuple(_names(references)),
        columns={role: str(name) for role, name in (columns or {}).items()},
        header=header,
        metric=metric,
        average=average,
        positive_class=positive_class,
        language=language,
        predictions=None if predictions is None else str(predictions),
        no_answer_threshold=no_answer_threshold,
        **counts,
    )
    hardware = Hardware(device, devices, batch_size, dtype, owns_process)
    return run_test(OpenedModel(model, hparams, tokenizer), _names(inputs), request, hardware, progress)


def check(
    settings: Settings | Arguments,
    *,
    gpus: int | None = None,
    gpu_memory: float | None = None,
    gpus_per_node: int | None = None,
    build_indices: bool = False,
    task: "Task | None" = None,
    optimizer: "Optimizer | None" = None,
    callbacks: "Sequence[Callback]" = (),
) -> str:
    """Raises the problems that `train` would, without needing its devices, or else describes the run.

    Given `gpus` or `gpu_memory`, a run that cannot fit is one. A card has this machine's GiB, or else 80.
    """
    settings, given = _with_objects(settings, task, optimizer, callbacks)
    from megalith.train.tools.check.remote import Cards
    from megalith.train.tools.check.summary import summarise

    with _in_users_dialect(settings), _with_plugins(settings):
        return summarise(settings, Cards(gpus, gpu_memory, gpus_per_node), build_indices, given)


def show_batch(
    settings: Settings | Arguments, step: int, *, rows: int | None = None, gpus: int | None = None
) -> str:
    """The samples that a step trains on, or the first `rows` of them, as text. Steps count from 1."""
    settings = _loaded(settings)
    from megalith.train.tools.check.batches import describe_batch

    with _in_users_dialect(settings):
        return describe_batch(settings.config, step, rows, gpus)


def plan(settings: Settings | Arguments, gpus: int, *, gpu_memory: float = 80, gpus_per_node: int = 8) -> str:
    """The layouts that fit so many GPUs of `gpu_memory` GiB, best first. The data need not exist yet."""
    if not isinstance(settings, Settings):
        settings = load_settings_without_data(settings)
    from megalith.train.tools.plan.listing import list_layouts

    with _in_users_dialect(settings):
        return list_layouts(settings, gpus, gpu_memory, gpus_per_node)


def doctor(
    folder: str | Path | None = None, *, devices: int | None = None, nodes: int = 1, timeout: float = 40
) -> "Diagnosis":
    """Examines this machine or, called in each of a launcher's processes, the whole job.

    `devices` and `nodes` are as in `hardware`. The ranks have `timeout` seconds to meet. They must share `folder`.
    """
    from megalith.train.tools.doctor.report import diagnose

    return diagnose(Path(folder).expanduser() if folder else None, devices, nodes, timeout)


def report(runs: str | Path | Sequence[str | Path]) -> str:
    """One self-contained HTML page with the curves and the settings of these run folders."""
    if not runs:
        raise TrainError("there is nothing to report on; name at least one run folder.")
    from megalith.train.tools.report.page import render

    return render([Path(run).expanduser() for run in ([runs] if isinstance(runs, str | Path) else runs)])


def _names(files: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(file) for file in ([files] if isinstance(files, str | Path) else files)]


def _loaded(settings: Settings | Arguments) -> Settings:
    return settings if isinstance(settings, Settings) else load_settings(settings)


def _with_objects(
    settings: Settings | Arguments,
    task: "Task | None",
    optimizer: "Optimizer | None",
    callbacks: "Sequence[Callback]",
) -> "tuple[Settings, Given]":
    if task is None and optimizer is None:
        settings = _loaded(settings)
    from megalith.train.preflight.plugins import Given

    given = Given(task, optimizer, tuple(callbacks))
    kinds = given.kinds()
    if not isinstance(settings, Settings):
        return load_settings_with(settings, kinds), given
    if built_in := [field for field in kinds if field.partition(".")[0] not in settings.config.plugins]:
        raise TrainError(
            f"these Settings have a built-in {built_in[0]}; beside an object, pass the arguments themselves."
        )
    return settings, given


@contextmanager
def _with_plugins(settings: Settings) -> Iterator[None]:
    from megalith.train.interfaces.importing import importable
    from megalith.train.interfaces.randomness import keeping_random_state

    with keeping_random_state(), importable(settings.config):
        yield


@contextmanager
def _in_users_dialect(settings: Settings) -> Iterator[None]:
    from megalith.parallel import is_first_process

    def respell(record: logging.LogRecord) -> bool:
        record.msg, record.args = settings.respell(record.getMessage()), None
        return is_first_process()

    logger.addFilter(respell)
    try:
        yield
    except TrainError as error:
        raise error.spelled(settings.spellings) from error.__cause__
    except DataError as error:
        raise DataError(settings.respell(str(error))) from error.__cause__
    finally:
        logger.removeFilter(respell)
