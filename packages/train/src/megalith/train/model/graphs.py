"""Records a function's GPU kernels as CUDA graphs and replays them, so that the GPU does not wait for Python."""

import gc
import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from megalith.models import capturing
from megalith.train.errors import first_line

logger = logging.getLogger("megalith.train")

MOST_GRAPHS = 64
"""For each kind of call. Sizes that turn up later are rare, and run without a graph."""
MEMORY_SHARE = 0.3
"""Of the GPU's free memory, for the graphs' working memory. The last graph may overshoot it, and a call without a
graph needs as much again, so three such shares must fit."""

T = TypeVar("T")


class _Recording(NamedTuple):
    """A CUDA graph, with the tensors that it reads and writes."""

    graph: Any
    arguments: Mapping[str, Any]
    """The tensors on the GPU from which the graph reads."""
    result: Any
    """The tensors to which it writes."""


class Graphs:
    """Keeps a graph for each kind of call and each set of shapes. All graphs share one pool of working memory.

    The first call of a size runs as usual and then is recorded, which executes nothing. So there are no warm-up passes
    whose gradients or random draws would have to be undone. A replay draws the random numbers that the call itself
    would, so the results do not depend on which calls were replayed. No rank needs to know what another records.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_on = True
        """Whether calls are still recorded and replayed."""
        self._on_failure: Callable[[str], object] = _warn
        self._device = device
        # Graphs reuse each other's memory only if they are recorded on the same stream.
        self._stream = torch.cuda.Stream()
        self._recordings: dict[Hashable, _Recording] = {}
        self._counts: Counter[Hashable] = Counter()
        self._largest: dict[Hashable, int] = {}
        self._pool: Any = None
        self._pool_bytes, self._budget = 0, 0.0
        self._has_used_stream = False

    def run(self, kind: Hashable, function: Callable[..., T], **arguments: Any) -> T:
        """Returns `function(**arguments)`, whose tensors are valid only until the next call.

        The arguments are tensors on any device, or mappings of them. With anything else, nothing is recorded. All
        calls of one `kind` and the same shapes must run the same kernels, with no collective and no read on the host.
        """
        leaves = dict(_leaves(arguments))
        if not (self.is_on and all(isinstance(leaf, Tensor) for leaf in leaves.values())):
            return function(**arguments)
        key = kind, tuple((path, leaf.shape, leaf.dtype) for path, leaf in leaves.items())
        if recording := self._recordings.get(key):
            for (_, buffer), leaf in zip(_leaves(recording.arguments), leaves.values(), strict=True):
                buffer.copy_(leaf, non_blocking=True)
            recording.graph.replay()
            return recording.result

        self._make_room(kind, sum(len(leaf) for leaf in leaves.values() if leaf.dim()) or 1)
        buffers = _copied(arguments, self._device)
        with self._own_stream():
            result = function(**buffers)
            if self._counts[kind] < MOST_GRAPHS and self._pool_bytes <= self._budget:
                self._record(key, lambda: function(**buffers), buffers)
        return result

    @contextmanager
    def reporting_to(self, listener: Callable[[str], object]) -> Iterator[None]:
        """Tells the listener why a recording has failed, in place of the usual warning."""
        self._on_failure = listener
        try:
            yield
        finally:
            self._on_failure = _warn

    def clear(self) -> None:
        """Frees every graph and their memory. Each size is recorded again when it is next used."""
        if self._pool is not None:
            torch.cuda.synchronize()
            self._recordings.clear()
            self._counts.clear()
            self._pool, self._pool_bytes = None, 0
            torch.cuda.empty_cache()

    def stop(self) -> None:
        """Frees every graph, and runs all later calls without one."""
        self.is_on = False
        self.clear()

    def leave_stream(self) -> None:
        """Frees the garbage of first calls, before a backward pass that runs on the usual stream.

        Garbage from importing or compiling can keep a pass's autograd graph alive. Each weight's hooks would then stay
        on that pass's stream, and start a reduction without waiting for the kernels that write the gradient.
        """
        if self._has_used_stream:
            self._has_used_stream = False
            gc.collect()

    def _make_room(self, kind: Hashable, size: int) -> None:
        """Starts a new pool if this call is the largest so far, and might not fit beside the present one.

        A small graph fits into the blocks of a larger one, but not the reverse, so the new pool is also tighter.
        """
        largest = self._largest.get(kind, 0)
        if size > largest:
            self._largest[kind] = size
            if self._pool_bytes * (1 + size / (largest or size)) > self._budget:
                self.clear()

    def _record(
        self, key: tuple[Hashable, Hashable], call: Callable[[], Any], buffers: Mapping[str, Any]
    ) -> None:
        """Records a call, or stops all recording if that fails or takes too much memory."""
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        try:
            with capturing(graph, self._pool, self._stream):
                reserved = torch.cuda.memory_reserved()
                result = call()
        except Exception as error:
            self.stop()
            if not isinstance(error, torch.OutOfMemoryError):
                self._on_failure(
                    first_line(error.__context__ or error)
                )  # Ending the capture may have failed too.
            return
        growth = max(torch.cuda.memory_reserved() - reserved, 0)
        self._pool_bytes += growth
        self._budget = MEMORY_SHARE * (torch.cuda.mem_get_info()[0] + self._pool_bytes)
        self._recordings[key] = _Recording(graph, buffers, result)
        self._counts[key[0]] += 1
        if growth > self._budget:  # So large a pass keeps the GPU busy without a graph.
            del graph, result
            self.stop()

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        """Runs a first call on the stream that will record it, since libraries and autograd remember their stream."""
        outer = torch.cuda.current_stream()
        self._stream.wait_stream(outer)
        self._has_used_stream = True
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            outer.wait_stream(self._stream)


def _warn(reason: str) -> None:
    logger.warning(f"A CUDA graph could not be recorded ({reason}), so training goes on without graphs.")


def _leaves(nest: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value of nested mappings with its dotted path."""
    for name, value in nest.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{path}{name}.")
        else:
            yield path + name, value


def _copied(nest: Any, device: torch.device) -> Any:
    """Returns nested mappings of tensors, copied to the device."""
    if isinstance(nest, Mapping):
        return {name: _copied(value, device) for name, value in nest.items()}
    return nest.to(device, non_blocking=True, copy=True)
