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
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.queues import SimpleQueue
from typing import Any, TypeVar

import torch
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from megalith.parallel.cluster import RANK_VARIABLES, Node
from megalith.parallel.errors import PeerError, RankError

T = TypeVar("T")

_TRACEBACK_CHARACTERS = 8000  # A report must fit in the pipe, which nobody reads until the ranks have ended.
_AGENT_LOGGERS = ("torch.distributed.elastic", "torch.distributed.launcher", "torch.multiprocessing.spawn")


def launch(function: Callable[..., T], ranks: int, *arguments: Any, node: Node | None = None) -> list[T]:
    """Calls `function(*arguments)` in `ranks` new processes, where `join_world` connects them.

    Returns the results in rank order. Function, arguments and results must be picklable, and a script must
    call this under `if __name__ == "__main__"`. When a rank fails, all are stopped and the first error is
    raised: as itself if it is an OSError or has a true `is_user_error`, otherwise as a RankError.
    The ranks never outlive the caller, even if it is killed. With `node`, they join those of the other nodes.
    SIGTERM and Ctrl-C reach the ranks as SIGTERM, and they may take their time over it.
    """
    # Ranks fork from a server that has imported torch once, and has not touched a GPU.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__package__, "torch._dynamo", function.__module__])
    errors = context.SimpleQueue()
    with tempfile.TemporaryDirectory(prefix="megalith-ranks-") as log_folder, _contained_agent() as signals:
        config = LaunchConfig(
            min_nodes=node.total if node else 1,
            max_nodes=node.total if node else 1,
            nproc_per_node=ranks,
            run_id="megalith",
            rdzv_backend="static" if node else "c10d",
            rdzv_endpoint=node.address if node else "localhost:0",
            rdzv_configs={"rank": node.number} if node else {},
            local_addr=None if node else "localhost",
            max_restarts=0,
            signals_to_handle="SIGHUP,SIGQUIT",
            start_method="forkserver",
            logs_specs=DefaultLogsSpecs(log_dir=log_folder),
        )
        on_loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" and not node else {}
        if hasattr(config, "shutdown_timeout"):  # Torch 2.11 gives a failed job's other ranks 30 s to end.
            config.shutdown_timeout = 2
        try:
            results = elastic_launch(config, _run_rank)(
                function, arguments, {**on_loopback, **os.environ}, errors
            )
        except ChildFailedError as failure:
            if signals:
                raise SystemExit(128 + signals[0]) from None
            raise _first_error(failure, errors) from None
        except SignalException as stop:
            raise SystemExit(128 + stop.sigval) from None
    return [results[rank] for rank in sorted(results)]


def _first_error(failure: ChildFailedError, errors: SimpleQueue) -> Exception:
    rank, process = failure.get_first_failure()
    # A killed rank reports nothing, and what its peers report is only the broken connection.
    if process.exitcode == -signal.SIGKILL:
        return RankError(f"rank {rank} was killed, which often means that the machine ran out of memory")
    if errors.empty():
        return RankError(f"rank {rank} ended with status {process.exitcode}: {process.message}")
    error = errors.get()
    while isinstance(error, PeerError) and not errors.empty():
        error = errors.get()
    return error


def _run_rank(
    function: Callable[..., T], arguments: tuple[Any, ...], environment: dict[str, str], errors: SimpleQueue
) -> T:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches every rank; one report is enough.
    # The fork server has the environment of the first launch, with the agent's variables on top.
    os.environ.update({name: value for name, value in environment.items() if name not in RANK_VARIABLES})
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"])))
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
def _contained_agent() -> Iterator[list[int]]:
    """Keeps the agent's own failure reports off the screen, and passes signals on. Yields those that came."""
    loggers = [
        logger
        for name, logger in logging.root.manager.loggerDict.items()
        if name.startswith(_AGENT_LOGGERS) and isinstance(logger, logging.Logger) and not logger.disabled
    ]
    received: list[int] = []

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        for rank in multiprocessing.active_children():
            rank.terminate()

    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT) if is_main else ()
    handlers = {number: signal.signal(number, pass_on) for number in numbers}
    for logger in loggers:
        logger.disabled = True
    try:
        yield received
    finally:
        for logger in loggers:
            logger.disabled = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
