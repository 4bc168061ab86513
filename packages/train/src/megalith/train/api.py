"""From settings to a finished run."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megalith.train.dialects.settings import Settings, load_settings
from megalith.train.errors import TrainError

logger = logging.getLogger("megalith.train")


def train(settings: Settings | Sequence[str | Path]) -> dict[str, Any]:
    """Runs what `megalith train` would, and returns the last value of everything that was logged.

    One device runs in this process, as does a rank that torchrun started. For more it starts local ranks,
    so a script must call this under `if __name__ == "__main__"`. After SIGTERM or Ctrl-C it saves, and
    returns with the signal's number under `signal`.
    """
    if not isinstance(settings, Settings):
        settings = load_settings(settings)
    # Imported after the settings are known to be sound, since torch takes seconds.
    from megalith.parallel import launch, launcher_ranks
    from megalith.train.job import prepare_job
    from megalith.train.rank import run_rank

    with _in_users_dialect(settings):
        job = prepare_job(settings.config)
        if settings.without_effect:
            keys = ", ".join(settings.without_effect)
            logger.info(f"These settings have no effect here (`megalith explain KEY` says why): {keys}.")
        if job.devices.ranks == 1 or launcher_ranks():
            return run_rank(job)
        return launch(run_rank, job.devices.per_node, job, node=job.devices.node)[0]


def is_first_process() -> bool:
    """Under a launcher every process would say the same, so only this one speaks."""
    return (
        next((os.environ[name] for name in ("RANK", "NODE_RANK", "SLURM_PROCID") if name in os.environ), "0")
        == "0"
    )


@contextmanager
def _in_users_dialect(settings: Settings) -> Iterator[None]:
    def respell(record: logging.LogRecord) -> bool:
        record.msg, record.args = settings.respell(record.getMessage()), None
        return is_first_process()

    logger.addFilter(respell)
    try:
        yield
    except TrainError as error:
        raise TrainError(settings.respell(str(error))) from error.__cause__
    finally:
        logger.removeFilter(respell)
