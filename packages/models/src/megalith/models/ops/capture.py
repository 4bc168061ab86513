"""Records CUDA graphs in such a way that a failed recording leaves the process able to go on without them."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from . import torch_internals


@contextmanager
def capturing(graph: Any, pool: Any, stream: Any, *, draws: bool = True) -> Iterator[None]:
    """Records the block's work on the current GPU into `graph`, on that stream and with memory from that pool.

    `draws` says whether the work takes random numbers. If such a recording fails, the caller must drop all its graphs,
    since seeding no longer reaches them.
    """
    collects = gc.isenabled()
    gc.disable()  # If the collector freed an earlier graph now, CUDA would reject this one.
    try:
        with (
            torch.cuda.stream(stream),  # Torch stays on the recording's stream if that fails.
            torch_internals.guarding_capture(pool, draws),
            # With "thread_local", a loader's thread may go on pinning memory meanwhile.
            torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"),
        ):
            yield
    finally:
        if collects:
            gc.enable()
