"""Replays a micro-batch's forward and backward pass as one CUDA graph, for batches too small to fill a GPU."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megalith.train.torch_internals import zero_all

Tensors = Mapping[str, Tensor]

# Compilation, kernel tuning and library start-up cannot be recorded.
_REHEARSALS = 3


class _Recording(NamedTuple):
    graph: Any
    inputs: Tensors
    factors: Tensors
    outputs: Tensors


class GraphedPasses:
    """Records one graph for each set of input shapes. The graphs share their working memory."""

    def __init__(
        self, run: Callable[[Sequence[Tensors], Tensors], Tensors], parameters: Iterable[Tensor]
    ) -> None:
        """`run(micro_batches, factors)` does both passes, and returns detached sums."""
        self._run = run
        self._gradients = {parameter: torch.zeros_like(parameter) for parameter in parameters}
        self._device = next(iter(self._gradients)).device
        self._recordings: dict[tuple[torch.Size, ...], _Recording] = {}
        # Graphs reuse each other's memory only if they are recorded on the same stream.
        self._stream = torch.cuda.Stream()
        self._pool: Any = None

    def run(
        self,
        micro_batches: Sequence[Tensors],
        factors: Tensors,
        before_forward: Callable[[int, int], object] | None = None,
    ) -> dict[str, Tensor]:
        """Leaves the summed gradients in the parameters, and returns the summed outputs."""
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        recordings = [self._recording(inputs, factors) for inputs in micro_batches]
        zero_all(self._gradients.values())
        sums: dict[str, Any] = defaultdict(int)
        for number, (recording, inputs) in enumerate(zip(recordings, micro_batches, strict=True)):
            if before_forward:
                before_forward(0, number)
            for buffers, values in ((recording.inputs, inputs), (recording.factors, factors)):
                for name, buffer in buffers.items():
                    buffer.copy_(values[name], non_blocking=True)
            recording.graph.replay()
            for name, value in recording.outputs.items():
                sums[name] = sums[name] + value
        return sums

    def _recording(self, inputs: Tensors, factors: Tensors) -> _Recording:
        shapes = tuple(value.shape for value in inputs.values())
        if shapes not in self._recordings:
            inputs, factors = (
                {name: value.to(self._device, copy=True) for name, value in values.items()}
                for values in (inputs, factors)
            )
            # A resumed run records at other steps than an unbroken one, and must still draw the same masks.
            with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []):
                graph, outputs = self._record(lambda: self._run([inputs], factors))
            self._recordings[shapes] = _Recording(graph, inputs, factors, outputs)
        return self._recordings[shapes]

    def _record(self, run: Callable[[], Tensors]) -> tuple[Any, Tensors]:
        stream, graph = self._stream, torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_REHEARSALS):
                run()
        # The loader's thread goes on pinning memory meanwhile.
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            outputs = run()
        self._pool = graph.pool()
        return graph, outputs
