"""The Python functions behind `check`, `data batch`, `plan`, `doctor` and `report`.

Each imports torch only once its settings are known to be valid, since that takes seconds.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from megalith.train.api import importing_plugins, in_users_dialect, settings_with_objects
from megalith.train.dialects.settings import Arguments, Settings, load_settings, load_settings_without_data
from megalith.train.errors import TrainError

if TYPE_CHECKING:
    from megalith.train.interfaces.callback import Callback
    from megalith.train.interfaces.optimizer import Optimizer
    from megalith.train.interfaces.task import Task
    from megalith.train.tools.doctor.report import Diagnosis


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
    """Returns a description of the run, or raises the problems that `train` would. It needs none of the run's devices.

    With `gpus` or `gpu_memory`, it also raises if the run cannot fit. `gpu_memory` is in GiB, and defaults to that of
    this machine's GPU, or else to 80.
    """
    settings, given = settings_with_objects(settings, task, optimizer, callbacks)
    from megalith.train.tools.check.remote import Cards
    from megalith.train.tools.check.summary import summarise

    with in_users_dialect(settings), importing_plugins(settings):
        return summarise(settings, Cards(gpus, gpu_memory, gpus_per_node), build_indices, given)


def show_batch(
    settings: Settings | Arguments, step: int, *, rows: int | None = None, gpus: int | None = None
) -> str:
    """Returns the samples that a step trains on, or the first `rows` of them, as text. Steps count from 1."""
    if not isinstance(settings, Settings):
        settings = load_settings(settings)
    from megalith.train.tools.check.batches import describe_batch

    with in_users_dialect(settings):
        return describe_batch(settings.config, step, rows, gpus)


def plan(settings: Settings | Arguments, gpus: int, *, gpu_memory: float = 80, gpus_per_node: int = 8) -> str:
    """Returns the layouts that fit this many GPUs of `gpu_memory` GiB, best first. The data need not exist yet."""
    if not isinstance(settings, Settings):
        settings = load_settings_without_data(settings)
    from megalith.train.tools.plan.listing import list_layouts

    with in_users_dialect(settings):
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
    """Returns one self-contained HTML page with the curves and the settings of these run folders."""
    if not runs:
        raise TrainError("there is nothing to report on; name at least one run folder.")
    from megalith.train.tools.report.page import render

    return render([Path(run).expanduser() for run in ([runs] if isinstance(runs, str | Path) else runs)])
