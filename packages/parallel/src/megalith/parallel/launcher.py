"""Starts local ranks through torchrun's agent, and brings back their results or the first error."""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.queues import SimpleQueue
from typing import Any, TypeVar

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

T = TypeVar("T")

_TRACEBACK_CHARACTERS = 8000  # A report must fit in the pipe, which nobody reads until the ranks have ended.
_AGENT_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_AGENT_LOGGERS = ("torch.distributed.elastic", "torch.distributed.launcher", "torch.multiprocessing.spawn")


class RankError(RuntimeError):
    """A rank crashed or was killed. The message holds its traceback, if it left one."""


def launch(function: Callable[..., T], ranks: int, *arguments: Any) -> list[T]:
    """Calls `function(*arguments)` in `ranks` new processes, where `join_world` connects them.

    Returns the results in rank order. Function, arguments and results must be picklable, and a script must
    call this under `if __name__ == "__main__"`. When a rank fails, all are stopped and the first error is
    raised: as itself if it is an OSError or has a true `is_user_error`, otherwise as a RankError.
    The ranks never outlive the caller, even if it is killed.
    """
    # Ranks fork from a server that has imported torch once, and has not touched a GPU.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__package__, "torch.distributed.checkpoint", function.__module__])
    errors = context.SimpleQueue()
    with tempfile.TemporaryDirectory(prefix="megalith-ranks-") as log_folder, _contained_agent():
        config = LaunchConfig(
            min_nodes=1,
            max_nodes=1,
            nproc_per_node=ranks,
            run_id=uuid.uuid4().hex,
            rdzv_backend="c10d",
            rdzv_endpoint="localhost:0",
            local_addr="localhost",
            max_restarts=0,
            start_method="forkserver",
            logs_specs=DefaultLogsSpecs(log_dir=log_folder),
        )
        try:
            results = elastic_launch(config, _run_rank)(function, arguments, dict(os.environ), errors)
        except ChildFailedError as failure:
            raise _first_error(failure, errors) from None
        except SignalException as stop:
            raise SystemExit(128 + stop.sigval) from None
    return [results[rank] for rank in range(ranks)]


def _first_error(failure: ChildFailedError, errors: SimpleQueue) -> Exception:
    rank, process = failure.get_first_failure()
    # A killed rank reports nothing, and what its peers report is only the broken connection.
    if process.exitcode == -signal.SIGKILL:
        return RankError(f"rank {rank} was killed, which often means that the machine ran out of memory")
    if errors.empty():
        return RankError(f"rank {rank} ended with status {process.exitcode}: {process.message}")
    return errors.get()


def _run_rank(
    function: Callable[..., T], arguments: tuple[Any, ...], environment: dict[str, str], errors: SimpleQueue
) -> T:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches every rank; one report is enough.
    # The fork server has the environment of the first launch, with the agent's variables on top.
    os.environ.update({name: value for name, value in environment.items() if name not in _AGENT_VARIABLES})
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["WORLD_SIZE"])))
    try:
        return function(*arguments)
    except Exception as error:
        if not (isinstance(error, OSError) or getattr(error, "is_user_error", False)):
            trace = traceback.format_exc()[-_TRACEBACK_CHARACTERS:]
            error = RankError(f"rank {os.environ['RANK']} failed:\n{trace}")
        errors.put(error)
        time.sleep(0.5)  # If this error is the echo of a peer's death, let the agent notice that one first.
        os._exit(1)  # An orderly exit could wait for peers that are waiting for this rank.


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@contextmanager
def _contained_agent() -> Iterator[None]:
    """Keeps the agent's own failure reports off the screen, and takes its signal handlers back."""
    loggers = [
        logger
        for name, logger in logging.root.manager.loggerDict.items()
        if name.startswith(_AGENT_LOGGERS) and isinstance(logger, logging.Logger) and not logger.disabled
    ]
    handlers = {
        s: signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
    }
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    finally:
        for logger in loggers:
            logger.disabled = False
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                signal.signal(number, handler)
