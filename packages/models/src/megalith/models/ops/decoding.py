"""What decoding does differently on a CPU and on a GPU: its sizes, its cache's memory, and CUDA graphs."""

import logging
import math
import mmap
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .capture import capturing

logger = logging.getLogger("megalith.models")


class DecodingSizes(NamedTuple):
    """Says how much work suits a device at once. Nothing here depends on free memory, so all ranks choose alike."""

    rows: int
    """The sequences that are decoded together."""
    cache_bytes: int
    """The limit on the key-value cache."""
    pass_tokens: int
    """The prompt tokens in one forward pass."""
    tile_queries: int
    """The prompt tokens in one call of the attention kernel."""
    call_keys: float
    """The number of keys that take as long to read as one more call of that kernel."""


def decoding_sizes(device: torch.device) -> DecodingSizes:
    """Returns the sizes for a device."""
    if device.type == "cuda":
        return DecodingSizes(
            256, torch.cuda.get_device_properties(device).total_memory // 8, 4096, 1024, math.inf
        )
    return DecodingSizes(64, 4 * 2**30, 768, 64, 256)


def lazy_zeros(like: Tensor, *shape: int) -> Tensor:
    """Returns zeros of `like`'s dtype and device. On a CPU, a page takes memory only once it is written."""
    if like.device.type != "cpu":
        return like.new_zeros(shape)
    pages = mmap.mmap(-1, math.prod(shape) * like.element_size(), access=mmap.ACCESS_COPY)
    return torch.frombuffer(pages, dtype=like.dtype).view(shape)


def has_graphs(device: torch.device) -> bool:
    """Returns whether the device can replay recorded work."""
    return device.type == "cuda"


class _Recording(NamedTuple):
    """A CUDA graph of one decoding step, with the tensors that it reads and writes."""

    graph: Any
    inputs: Tensor
    output: Tensor


class StepGraphs:
    """Replays a decoding step as a CUDA graph, with one graph for each shape.

    The step must give the same result when it is run twice. A graph's first replay, which has other inputs than its
    recording, is compared with the plain step. If they differ, or recording fails, the graphs are given up.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.is_on = enabled and has_graphs(device)
        self._device = device
        self._seen: set[Hashable] = set()
        self._checked: set[Hashable] = set()
        self._recordings: dict[Hashable, _Recording] = {}
        self._pool: Any = None
        self._stream: Any = None

    def run(self, step: Callable[[Tensor], Tensor], inputs: Tensor, shape: Hashable) -> Tensor:
        """Returns `step(inputs)` for inputs on the host. `shape` must name all else that the step depends on."""
        if self.is_on and shape in self._recordings:
            graph, buffer, output = self._recordings[shape]
            buffer.copy_(inputs)
            graph.replay()
            replayed = output.clone()  # The graphs share their memory.
            if shape in self._checked:
                return replayed
            self._checked.add(shape)
            plain = step(buffer)
            if not _agree(replayed, plain):
                self._turn_off("its result differs from the plain step's")
            return plain
        inputs = inputs.to(self._device)
        if self.is_on and shape in self._seen:  # A shape that comes only once would not repay its recording.
            try:
                with torch.cuda.device(inputs.get_device()):
                    self._recordings[shape] = self._record(step, inputs)
            except RuntimeError as error:
                self._turn_off(str(error).partition("\n")[0])
        self._seen.add(shape)
        return step(inputs)

    def _record(self, step: Callable[[Tensor], Tensor], inputs: Tensor) -> _Recording:
        """Runs the step once on a side stream as a warm-up, and then captures it as a CUDA graph."""
        stream = self._stream = self._stream or torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        # A step that waits for the device cannot be recorded, and it is safer to learn that before the recording.
        mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
            torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                step(inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
            torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with capturing(graph, self._pool, stream, draws=False):
            output = step(inputs)
        return _Recording(graph, inputs, output)

    def _turn_off(self, reason: str) -> None:
        logger.warning(f"Decoding goes on without a CUDA graph: {reason}")
        self.is_on = False
        self._recordings.clear()


def _agree(replayed: Tensor, plain: Tensor) -> bool:
    """Returns whether two results differ by no more than rounding, since some kernels add in varying order."""
    tolerance = max(4 * torch.finfo(plain.dtype).eps, 1e-4)
    return bool((replayed - plain).abs().amax() <= tolerance * plain.abs().amax())
