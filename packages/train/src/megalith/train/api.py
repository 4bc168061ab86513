"""The Python functions behind `train` and `test`, and what every command does around a run's settings.

Each imports torch only once its arguments are known to be valid, since that takes seconds.
"""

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
)
from megalith.train.errors import TrainError

if TYPE_CHECKING:
    from megalith.train.interfaces.callback import Callback
    from megalith.train.interfaces.optimizer import Optimizer
    from megalith.train.interfaces.task import Task
    from megalith.train.preflight.plugins import Given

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
    One device runs in this process, as does a rank that torchrun started. For more devices it starts local ranks,
    so a script must call it under `if __name__ == "__main__"`. After SIGTERM or Ctrl-C it saves a checkpoint, and
    returns with the signal's number under `signal`.

    `task` and `optimizer` replace those that the settings name, and `callbacks` are added to the settings' own. Ranks
    that it starts get copies of them. It leaves the global random generators and torch's settings as they were. With
    `owns_process`, it also tunes this process's memory allocator and matrix kernels, which speeds up a CPU and cannot
    be undone.
    """
    arguments = settings
    settings, given = settings_with_objects(arguments, task, optimizer, callbacks)
    from megalith.train.checkpoint.mirror import restore_from_mirror
    from megalith.train.checkpoint.run_folder import refuse_if_in_use
    from megalith.train.engine.rank import run_job
    from megalith.train.preflight.job import prepare_job

    with in_users_dialect(settings), importing_plugins(settings):
        refuse_if_in_use(settings.config)
        if settings.config.checkpoint.mirror:
            restore_from_mirror(settings.config)
            # Some settings are completed from the checkpoint that a run resumes, which any rank may have restored.
            settings, given = settings_with_objects(arguments, task, optimizer, callbacks)
        for note in settings.notes:
            logger.warning(note)
        job = prepare_job(settings.config, given=given)
        if settings.without_effect:
            keys = ", ".join(settings.without_effect)
            logger.info(f"These settings have no effect here (`megalith check` says why): {keys}.")
        return run_job(job, owns_process)


def evaluate(
    model: str | Path,
    inputs: str | Path | Sequence[str | Path] = (),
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
    stride: int | None = None,
    tokenizer: str | Path | None = None,
    hparams: str | Path | None = None,
    device: str | None = None,
    devices: int = 1,
    dtype: str = "fp32",
    batch_size: int | None = None,
    progress: Callable[[int, int], object] | None = None,
    owns_process: bool = False,
    **options: Any,
) -> dict[str, float]:
    """Returns the scores that `megalith test` prints. The arguments are its options, and `columns` are names by role.

    `options` are those that the tasks add, such as `window` and `no_answer_threshold`. For several `devices` it
    starts ranks, as `train` does, and each holds the whole model. `progress` is called with the number of rows done,
    and their total.
    """
    lengths = {"max_length": max_length, "max_new_tokens": max_new_tokens, "stride": stride}
    for name, count in (lengths | {"devices": devices, "batch_size": batch_size}).items():
        if count is not None and count < 1:
            raise TrainError(f"{name} is {count}; give 1 or more.")
    from megalith.train.inference.testing import RunOptions, run_test
    from megalith.train.interfaces.dispatch import given_task_options
    from megalith.train.interfaces.opened_model import OpenedModel
    from megalith.train.interfaces.test_job import TestRequest

    request = TestRequest(
        files=_as_names(inputs),
        references=_as_names(references) or None,
        columns={role: str(name) for role, name in (columns or {}).items()},
        header=header,
        metric=metric,
        average=average,
        positive_class=positive_class,
        language=language,
        predictions=None if predictions is None else str(predictions),
        max_length=max_length,
        max_new_tokens=max_new_tokens,
        stride=stride,
        options=given_task_options("test", options),
    )
    run_options = RunOptions(device, devices, batch_size, dtype, owns_process, progress)
    return run_test(OpenedModel(model, hparams, tokenizer), request, run_options)


def _as_names(files: str | Path | Sequence[str | Path]) -> list[str]:
    return [str(file) for file in ([files] if isinstance(files, str | Path) else files)]


def settings_with_objects(
    settings: Settings | Arguments,
    task: "Task | None",
    optimizer: "Optimizer | None",
    callbacks: "Sequence[Callback]",
) -> "tuple[Settings, Given]":
    """Returns the loaded settings, and the plug-in objects that were passed beside them."""
    if task is None and optimizer is None and not isinstance(settings, Settings):
        settings = load_settings(settings)  # Any mistake in them is then reported before torch is imported.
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
def importing_plugins(settings: Settings) -> Iterator[None]:
    """Makes the settings' plug-ins importable inside the block, and restores the random generators after it."""
    from megalith.train.interfaces.importing import importable
    from megalith.train.interfaces.randomness import keeping_random_state

    with keeping_random_state(), importable(settings.config):
        yield


@contextmanager
def in_users_dialect(settings: Settings) -> Iterator[None]:
    """Makes the block's errors and log messages spell settings as the user did. Only the first process logs."""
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
