"""Starts local ranks through torchrun's agent, and brings back their results or the first error."""

import logging
import math
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from megalith.parallel.cluster.environment import RANK_VARIABLES, Node
from megalith.parallel.cluster.rendezvous import no_meeting
from megalith.parallel.cluster.side_channel import ABANDONED
from megalith.parallel.errors import PeerError, RankError
from megalith.parallel.torch_internals import COMPILER_MODULE

T = TypeVar("T")

# Ranks fork from a server that has imported these once, and has not touched a GPU.
_PRELOADED = [COMPILER_MODULE, "megalith.parallel.cluster._fork_server"]
_AGENT_LOGGERS = ("torch.distributed.elastic", "torch.distributed.launcher", "torch.multiprocessing.spawn")
_AGENT_VARIABLES = (*RANK_VARIABLES, "TORCHELASTIC_", "ROLE_", "GROUP_", "TORCH_NCCL_ASYNC_ERROR_HANDLING")
_PEER_DEATH_SECONDS = 0.5
_GRACE_SECONDS = 2


def launch(
    function: Callable[..., T],
    ranks: int,
    *arguments: Any,
    node: Node | None = None,
    wait_seconds: float = 600,
) -> list[T]:
    """Calls `function(*arguments)` in `ranks` new processes, where `join_world` connects them.

    Returns the results in rank order. Function, arguments and results must be picklable, and a script must
    call this under `if __name__ == "__main__"`. When a rank fails, all are stopped and the first error is
    raised: as itself if it is an OSError or has a true `is_user_error`, otherwise as a RankError.
    The ranks never outlive the caller, even if it is killed. With `node`, they join those of the other nodes,
    which have `wait_seconds` to appear.
    SIGTERM and Ctrl-C reach the ranks as SIGTERM, and they may take their time over it.
    A process's first launch imports the function's module once for all ranks.
    """
    multiprocessing.set_forkserver_preload([*_PRELOADED, function.__module__])
    on_loopback = {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" and not node else {}
    with (
        tempfile.TemporaryDirectory(prefix="megalith-ranks-") as folder,
        _quiet_agent(),
        _Supervisor(Path(folder)) as supervisor,
    ):
        config = LaunchConfig(
            min_nodes=node.total if node else 1,
            max_nodes=node.total if node else 1,
            nproc_per_node=ranks,
            run_id="megalith",
            rdzv_backend="static" if node else "c10d",
            rdzv_endpoint=node.address if node else "localhost:0",
            rdzv_configs={"rank": node.number, "timeout": math.ceil(wait_seconds)} if node else {},
            local_addr=None if node else "localhost",
            max_restarts=0,
            signals_to_handle="SIGHUP,SIGQUIT",
            start_method="forkserver",
            logs_specs=DefaultLogsSpecs(log_dir=folder),
        )
        environment = {**on_loopback, **os.environ}
        try:
            results = elastic_launch(config, _run_rank)(function, arguments, environment, Path(folder))
        except ChildFailedError as failure:
            raise supervisor.explain(failure) from None
        except SignalException as stop:
            raise SystemExit(128 + stop.sigval) from None
        except (dist.DistNetworkError, dist.DistStoreError) as error:
            if node is None:
                raise
            raise no_meeting(f"{node.total} nodes", node.address, error) from error
    return [results[rank] for rank in sorted(results)]


class _Supervisor:
    """Passes signals on to the ranks, and ends those that are left soon after one has reported an error."""

    def __init__(self, reports: Path) -> None:
        self._reports = reports
        self._strangers = set(multiprocessing.active_children())
        self._signal: int | None = None
        self._ended: set[int | None] = set()
        self._finished = threading.Event()

    def __enter__(self) -> "_Supervisor":
        """Starts passing signals on to the ranks, and starts the thread that ends stragglers."""
        is_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT) if is_main else ()
        self._handlers = {number: signal.signal(number, self._pass_on) for number in numbers}
        threading.Thread(target=self._end_stragglers, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def explain(self, failure: ChildFailedError) -> BaseException:
        """Returns the error that caused the failure, in preference to those of ranks that only lost a peer."""
        rank, process = failure.get_first_failure()
        errors = [pickle.loads(path.read_bytes()) for path in sorted(self._reports.glob("*.error"))]
        if process.exitcode == -signal.SIGKILL and process.pid not in self._ended:
            return RankError(f"rank {rank} was killed, which often means that the machine ran out of memory")
        if causes := [error for error in errors if not isinstance(error, PeerError)]:
            return causes[0]
        if self._signal:
            return SystemExit(128 + self._signal)
        if errors and process.exitcode in (1, ABANDONED, -signal.SIGKILL):
            return errors[0]
        if process.exitcode == ABANDONED:
            return PeerError(f"rank {rank} gave up on another, which is named above.")
        if process.exitcode == -signal.SIGABRT:
            return RankError(
                f"rank {rank} aborted, as NCCL does after a timeout or a GPU's fault; see above."
            )
        return RankError(f"rank {rank} ended with status {process.exitcode}: {process.message}")

    def _ranks(self) -> set[BaseProcess]:
        return set(multiprocessing.active_children()) - self._strangers

    def _pass_on(self, number: int, _: object) -> None:
        """Handles a signal by sending SIGTERM to the ranks, or exits if there are none."""
        self._signal = self._signal or number
        if not (ranks := self._ranks()):
            raise SystemExit(128 + number)
        for rank in ranks:
            rank.terminate()

    def _end_stragglers(self) -> None:
        """Kills the ranks soon after one has reported an error. Torch's agent would wait half a minute."""
        while not self._finished.wait(0.25):
            if any(self._reports.glob("*.error")) and not self._finished.wait(_GRACE_SECONDS):
                for rank in self._ranks():
                    self._ended.add(rank.pid)
                    rank.kill()


def _run_rank(
    function: Callable[..., T], arguments: tuple[Any, ...], environment: dict[str, str], reports: Path
) -> T:
    """Sets up a rank's process and calls the function. On an error it leaves a report and exits at once."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches every rank; one report is enough.
    # The fork server has the environment of the first launch, with the agent's variables on top.
    wanted = environment | {k: v for k, v in os.environ.items() if k.startswith(_AGENT_VARIABLES)}
    os.environ.clear()
    os.environ.update(wanted)
    if "OMP_NUM_THREADS" not in environment:
        torch.set_num_threads(max(1, torch.get_num_threads() // int(os.environ["LOCAL_WORLD_SIZE"])))
    try:
        return function(*arguments)
    except Exception as error:
        try:
            _report(error, reports)
        finally:
            os._exit(1)  # An orderly exit could wait for peers that are waiting for this rank.


def _report(error: Exception, reports: Path) -> None:
    """Writes a rank's error into a file for the launcher."""
    rank = os.environ["RANK"]
    if not (isinstance(error, OSError) or getattr(error, "is_user_error", False)):
        error = RankError(f"rank {rank} failed:\n{traceback.format_exc()}")
    draft = reports / f"{time.monotonic_ns():020}-{rank}"
    try:
        draft.write_bytes(pickle.dumps(error))
        draft.rename(draft.with_suffix(".error"))
    except Exception:  # The disk that is full may be this one.
        print(error, file=sys.stderr, flush=True)
    if isinstance(error, PeerError | RankError):
        time.sleep(
            _PEER_DEATH_SECONDS
        )  # If a peer's death caused this error, let the agent notice that first.


def _exit_with_parent() -> None:
    """Waits for the parent process to end, and then ends this one."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


@contextmanager
def _quiet_agent() -> Iterator[None]:
    """Keeps the agent's own failure reports off the screen."""
    loggers = [
        logger
        for name, logger in logging.root.manager.loggerDict.items()
        if name.startswith(_AGENT_LOGGERS) and isinstance(logger, logging.Logger) and not logger.disabled
    ]
    for logger in loggers:
        logger.disabled = True
    try:
        yield
    finally:
        for logger in loggers:
            logger.disabled = False
