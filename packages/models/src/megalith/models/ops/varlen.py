"""Decides whether attention can skip the padding, and with which kernel."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..config import TransformerConfig
from ..packing import Packing
from .devices import compute_dtype, is_free_to_read
from .flex_attention import FlexPlan

Kernel = Literal["flash", "flex", "loop"]

FLEX_HEAD_WIDTHS = range(16, 129)
# One turn of the CPU's loop costs as much as this many scores.
_SCORES_PER_TURN = 20_000


class Spans(NamedTuple):
    """Runs of packed tokens. The i-th run of queries attends to the i-th run of keys."""

    kernel: Kernel
    queries: Packing
    keys: Packing
    query_starts: Tensor
    """[spans + 1] int32 offsets into the packed tokens."""
    key_starts: Tensor
    flex: FlexPlan | None = None

    def served_by(self, kernel: Kernel, causal: bool, window: int | None = None) -> "Spans":
        counts = len(self.queries.slots), len(self.keys.slots)
        plan = (
            FlexPlan.of(self.query_starts, self.key_starts, *counts, causal, window)
            if kernel == "flex"
            else None
        )
        return self._replace(kernel=kernel, flex=plan)

    def asked_by(self, queries: Packing) -> "Spans":
        """The same keys and kernel, for other queries that see them all."""
        return self._replace(queries=queries, query_starts=queries.starts()).served_by(self.kernel, False)


class SpanPlanner:
    def __init__(self, config: TransformerConfig) -> None:
        self._config, self._window = config, getattr(config, "window", None)
        # Whoever compiles the blocks sets these: FlexAttention needs the compiler, which cannot follow the loop.
        self.flex: Literal["never", "for_bias", "always"] = "never"
        self.loops = True

    def within(self, x: Tensor, packing: Packing, causal: bool, starts: Tensor | None = None) -> Spans | None:
        """For self-attention, in each sequence unless `starts` cut them finer. None means a padded batch."""
        starts = packing.starts() if starts is None else starts
        spans = Spans("loop", packing, packing, starts, starts)
        return self._served(x, spans, causal, has_bias=self._config.has_position_bias)

    def between(self, x: Tensor, queries: Packing, keys: Packing) -> Spans | None:
        """For attention from the sequences of one batch to those of another."""
        spans = Spans("loop", queries, keys, queries.starts(), keys.starts())
        return self._served(x, spans, causal=False, has_bias=False)

    def _served(self, x: Tensor, spans: Spans, causal: bool, has_bias: bool) -> Spans | None:
        """A GPU's choice never depends on the lengths, which would take a wait and further graphs."""
        width, has_kernels = self._config.head_width, has_fused_kernels(x)
        fits_flex = has_kernels and width in FLEX_HEAD_WIDTHS
        if self.flex == "always" or (self.flex == "for_bias" and has_bias and fits_flex):
            return spans.served_by("flex", causal, self._window)
        if has_kernels and not has_bias and width % 8 == 0 and width <= 128:
            return spans.served_by("flash", causal)
        return spans if self.loops and is_free_to_read(x) and self._loop_pays(spans) else None

    def _loop_pays(self, spans: Spans) -> bool:
        if self._window and spans.keys.real.shape[1] > self._window:
            return True
        needed = int((spans.query_starts.diff().long() * spans.key_starts.diff()).sum())
        skipped = spans.queries.real.numel() * spans.keys.real.shape[1] - needed
        return skipped * self._config.num_heads > _SCORES_PER_TURN * (len(spans.key_starts) - 1)


def has_fused_kernels(x: Tensor) -> bool:
    """Whether x's device and type suit flash attention and FlexAttention."""
    return (
        x.is_cuda
        and torch.backends.cuda.flash_sdp_enabled()
        and torch.cuda.get_device_capability(x.device) >= (8, 0)
        and compute_dtype(x) in (torch.bfloat16, torch.float16)
    )
