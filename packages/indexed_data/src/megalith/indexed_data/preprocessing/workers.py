"""Applies a function to a stream of chunks on several processes, and keeps the results in order."""

import contextlib
import itertools
import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Generator, Iterator
from multiprocessing.connection import Connection, wait
from typing import TypeVar

from megalith.indexed_data.errors import DataError
from megalith.indexed_data.reading.corpus import Chunk

Result = TypeVar("Result")


def map_in_order(
    function: Callable[[Chunk], Result], chunks: Iterator[Chunk], workers: int
) -> Generator[Result, None, None]:
    """Yields `function(chunk)` for each chunk, computed by up to `workers` processes.

    The function must be picklable. An error that it raises is raised here, when its chunk's turn comes.
    """
    first = list(itertools.islice(chunks, workers))
    count = len(first)  # A small input needs fewer workers, or none.
    chunks = itertools.chain(first, chunks)
    if count < 2:
        yield from map(function, chunks)
        return
    with _started_workers(count) as idle:
        for pipe in idle:
            with _reporting_dead_worker():
                pipe.send(function)
        busy: dict[Connection, int] = {}
        finished: dict[int, Result | Exception] = {}
        sent = yielded = 0
        upcoming = next(chunks, None)
        while upcoming or yielded < sent:
            # The limit keeps results from piling up behind one slow chunk.
            if upcoming and idle and sent < yielded + 4 * count:
                pipe = idle.pop()
                with _reporting_dead_worker():
                    pipe.send(upcoming)
                busy[pipe] = sent
                sent += 1
                upcoming = next(chunks, None)
            elif yielded in finished:
                result = finished.pop(yielded)
                if isinstance(result, Exception):
                    raise result
                yield result
                yielded += 1
            else:
                ready = wait(list(busy))
                for pipe in [pipe for pipe in busy if pipe in ready]:
                    with _reporting_dead_worker():
                        finished[busy.pop(pipe)] = pipe.recv()
                    idle.append(pipe)


@contextlib.contextmanager
def _started_workers(count: int) -> Iterator[list[Connection]]:
    """Starts the processes and yields a pipe to each. They are killed when the block ends.

    Unlike a pool's shared queue, a pipe tells either end when the other dies.
    """
    context = multiprocessing.get_context("spawn")  # Forking is unsafe once a tokenizer has started threads.
    with contextlib.ExitStack() as stack:
        pipes = []
        for _ in range(count):
            ours, theirs = context.Pipe()
            pipes.append(stack.enter_context(ours))
            with theirs:
                process = context.Process(target=_serve, args=(theirs,), daemon=True)
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield pipes


@contextlib.contextmanager
def _reporting_dead_worker() -> Iterator[None]:
    """Turns the error of a broken pipe into one that says that a worker died."""
    try:
        yield
    except (EOFError, OSError) as error:
        raise DataError(
            "A worker process died, so nothing was written. If it ran out of memory, lower --workers "
            "or use shorter documents."
        ) from error


def _serve(pipe: Connection) -> None:
    """Runs in a worker: receives the function, and then answers each chunk with its result or its error."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent answers Ctrl-C, and ends its workers.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The workers already fill the cores.
    with contextlib.suppress(EOFError, OSError):  # The parent is gone.
        function = pipe.recv()
        while True:
            chunk = pipe.recv()
            try:
                result = function(chunk)
            except Exception as error:
                error.add_note(traceback.format_exc())
                result = error
            pipe.send(result)
