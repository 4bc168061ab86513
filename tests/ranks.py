"""Ranks that outlive a test. A fresh process spends most of a tiny run warming up."""

import atexit
import multiprocessing
import os
import pickle
import time
import traceback
from multiprocessing.connection import wait

from torch.distributed import TCPStore

from megalith.parallel import RankError
from megalith.parallel.cluster import launcher

launcher._PRELOADED.append("tests.preloaded")
multiprocessing.set_forkserver_preload(launcher._PRELOADED)

_DEADLINE_SECONDS = 240
_workers = []


def on_ranks(function, ranks, *arguments, node=None, wait_seconds=None):
    """Like `launch`, but reuses processes until one fails. `function` must leave its process as it found it."""
    assert node is None
    context = multiprocessing.get_context("forkserver")
    while len(_workers) < ranks:
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(theirs,))
        process.start()
        _workers.append((ours, process))
    store = TCPStore("localhost", 0, is_master=True, wait_for_workers=False)
    common = {
        **os.environ,
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": str(store.port),
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(ranks),
        "LOCAL_WORLD_SIZE": str(ranks),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    pipes = [pipe for pipe, _ in _workers[:ranks]]
    try:
        for rank, pipe in enumerate(pipes):
            environment = {**common, "RANK": str(rank), "LOCAL_RANK": str(rank)}
            pipe.send_bytes(pickle.dumps((function, arguments, environment, os.path.realpath("."))))
        return _collect(pipes)
    except BaseException:
        _end_workers()
        raise


def _collect(pipes):
    results, deadline = {}, time.monotonic() + _DEADLINE_SECONDS
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        ready = wait(waiting, deadline - time.monotonic())
        assert ready, "the ranks hang"
        for pipe in ready:
            results[pipe] = pickle.loads(pipe.recv_bytes())
            if isinstance(results[pipe], Exception):
                raise results[pipe]
    return [results[pipe] for pipe in pipes]


def _serve(pipe):
    while True:
        try:
            request = pipe.recv_bytes()
        except EOFError:
            return
        try:
            function, arguments, environment, folder = pickle.loads(request)
            os.environ.clear()
            os.environ.update(environment)
            os.chdir(folder)
            result = function(*arguments)
        except BaseException as error:
            result = error if getattr(error, "is_user_error", False) else RankError(traceback.format_exc())
        pipe.send_bytes(pickle.dumps(result))


@atexit.register
def _end_workers():
    while _workers:
        _, process = _workers.pop()
        process.kill()
        process.join()
