# mypy: allow-untyped-defs
"""The Triton kernels of `biased_attention`, which follow FlashAttention 2's algorithm.

Each program works on one tile of one head of one sequence. Scores are kept in base 2, for the GPU's exp2.
Importing this module imports Triton.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

# On an H100, with heads of 64 channels, tiles of 64 x 64 and 4 warps beat 64 x 32 and 128 x 64.
TILE = 64
LOG2_E = tl.constexpr(1.4426950408889634)


class Problem(NamedTuple):
    """The inputs that all three kernels take. A `window` of 0 means none."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor
    query_starts: Tensor
    key_starts: Tensor
    seed: Tensor | None
    longest: int
    scale: float
    causal: bool
    window: int
    dropout: float

    def arguments(self) -> tuple[list[Any], dict[str, Any]]:
        """Returns the arguments that every kernel begins with, and the constants that it is compiled for."""
        parts = [part if part.stride(2) == 1 else part.contiguous() for part in self[:3]]
        strides = [stride for part in parts for stride in part.stride()[:2]]
        _, heads, width = self.query.shape
        constants = {
            "HEADS": heads,
            "GROUP": heads // self.key.shape[1],
            "WIDTH": width,
            "CHANNELS": max(16, triton.next_power_of_2(width)),
            "TILE": TILE,
            "ALIBI": self.bias.dim() == 1,
            "CAUSAL": self.causal,
            "WINDOW": self.window,
            "DROPOUT": self.dropout,
        }
        starts = self.query_starts.contiguous(), self.key_starts.contiguous()
        seed = starts[0] if self.seed is None else self.seed  # Without dropout it is never read.
        return [*parts, self.bias.contiguous(), *starts, seed, *strides, self.longest, self.scale], constants

    def options(self) -> dict[str, int]:
        return {"num_warps": 4 if self.query.shape[2] <= 64 else 8, "num_stages": 2}

    def launch(self, kernel: Any, *tensors: Tensor) -> None:
        """Runs a kernel over all tiles. `tensors` are its own further arguments, and must be contiguous."""
        arguments, constants = self.arguments()
        grid = triton.cdiv(self.longest, TILE), self.query.shape[1], len(self.query_starts) - 1
        with torch.cuda.device(self.query.get_device()):
            kernel[grid](*arguments, *tensors, **constants, **self.options())


@triton.jit
def _extent(Starts):
    """Returns the offset and the length of this program's sequence."""
    start = tl.load(Starts + tl.program_id(2))
    return start.to(tl.int64), tl.load(Starts + tl.program_id(2) + 1) - start


@triton.jit
def _load_tile(First, rows, length, stride, WIDTH: tl.constexpr, CHANNELS: tl.constexpr):
    """Loads [rows, channels] of one head, with zeros beyond the sequence and beyond the head's width."""
    channels = tl.arange(0, CHANNELS)[None, :]
    inside = rows[:, None] < length
    if WIDTH < CHANNELS:
        inside = inside & (channels < WIDTH)
    return tl.load(First + rows[:, None] * stride + channels, mask=inside, other=0.0)


@triton.jit
def _store_tile(First, tile, rows, length, stride, WIDTH: tl.constexpr, CHANNELS: tl.constexpr):
    """Stores a tile's rows that are below `length`, and its first WIDTH channels."""
    channels = tl.arange(0, CHANNELS)[None, :]
    inside = (rows[:, None] < length) & (channels < WIDTH)
    tl.store(First + rows[:, None] * stride + channels, tile.to(First.dtype.element_ty), mask=inside)


@triton.jit
def _reach(
    first,
    length,
    ONLY_EARLIER: tl.constexpr,
    ONLY_LATER: tl.constexpr,
    WINDOW: tl.constexpr,
    TILE: tl.constexpr,
):
    """Returns the range of the other side's rows that a tile can meet, given which of them is level with its first."""
    low, high = length * 0, length
    if WINDOW > 0:
        low, high = tl.maximum(first - WINDOW + 1, 0), tl.minimum(first + TILE + WINDOW - 1, length)
    if ONLY_EARLIER:
        high = tl.minimum(first + TILE, length)
    if ONLY_LATER:
        low = tl.maximum(first, 0)
    return low // TILE * TILE, high


@triton.jit
def _scores(
    query, key, Bias, positions, columns, keys, longest, scale,
    ALIBI: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr,
):  # fmt: skip
    """Returns a tile of scores in base 2, with -inf at hidden keys. `positions` place the queries among the keys."""
    offsets = columns[None, :] - positions[:, None]
    visible = (positions[:, None] >= 0) & (positions[:, None] < keys) & (columns[None, :] < keys)
    if ALIBI:
        bias = -tl.load(Bias + tl.program_id(1)) * tl.abs(offsets).to(tl.float32)
    else:
        Head = Bias + tl.program_id(1).to(tl.int64) * longest * longest
        bias = tl.load(Head + positions[:, None] * longest + columns[None, :], mask=visible, other=0.0)
    if CAUSAL:
        visible = visible & (offsets <= 0)
    if WINDOW > 0:
        visible = visible & (tl.abs(offsets) < WINDOW)
    return tl.where(
        visible, (tl.dot(query, tl.trans(key)) * scale + bias.to(tl.float32)) * LOG2_E, float("-inf")
    )


@triton.jit
def _mix(bits):
    """Scrambles 32 bits with MurmurHash3's finaliser."""
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


@triton.jit
def _dropout_factors(Seed, query_ids, columns, DROPOUT: tl.constexpr):
    """Returns 0 or 1 / (1 - rate) for each pair. It hashes the pair, so the backward pass finds the same mask."""
    by_query = _mix(query_ids.to(tl.uint32) ^ _mix(tl.load(Seed).to(tl.uint32)))
    draws = _mix(by_query[:, None] + columns.to(tl.uint32)[None, :] * 0x9E3779B9)
    return tl.where((draws >> 8).to(tl.float32) >= DROPOUT * 16777216.0, 1.0 / (1.0 - DROPOUT), 0.0)


@triton.jit(do_not_specialize=["longest"])
def forward(
    Query, Key, Value, Bias, QueryStarts, KeyStarts, Seed,
    query_stride, query_head_stride, key_stride, key_head_stride, value_stride, value_head_stride, longest, scale,
    Output, LogTotals,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr,
    ALIBI: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Writes the output and the log-sum-exp of a tile of queries, with a softmax that is rescaled as keys arrive."""
    first, head = tl.program_id(0) * TILE, tl.program_id(1)
    query_start, queries = _extent(QueryStarts)
    key_start, keys = _extent(KeyStarts)
    if first >= queries:
        return
    Query += query_start * query_stride + head * query_head_stride
    Key += key_start * key_stride + head // GROUP * key_head_stride
    Value += key_start * value_stride + head // GROUP * value_head_stride
    rows = first + tl.arange(0, TILE)
    ids = (query_start + rows) * HEADS + head

    query = _load_tile(Query, rows, queries, query_stride, WIDTH, CHANNELS)
    largest = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    output = tl.zeros([TILE, CHANNELS], tl.float32)
    low, high = _reach(first + keys - queries, keys, CAUSAL, False, WINDOW, TILE)
    for column in range(low, high, TILE):
        columns = column + tl.arange(0, TILE)
        key = _load_tile(Key, columns, keys, key_stride, WIDTH, CHANNELS)
        scores = _scores(
            query, key, Bias, rows + keys - queries, columns, keys, longest, scale, ALIBI, CAUSAL, WINDOW
        )
        updated = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - updated[:, None]), tl.exp2(largest - updated)
        largest, total = updated, total * decay + tl.sum(weights, 1)
        if DROPOUT > 0:
            weights *= _dropout_factors(Seed, ids, columns, DROPOUT)
        value = _load_tile(Value, columns, keys, value_stride, WIDTH, CHANNELS)
        output = tl.dot(weights.to(value.dtype), value, output * decay[:, None])

    total = tl.maximum(total, 1.0)  # It is smaller only for a query without keys, whose output is 0.
    Output += (query_start * HEADS + head) * WIDTH
    _store_tile(Output, output / total[:, None], rows, queries, HEADS * WIDTH, WIDTH, CHANNELS)
    tl.store(LogTotals + ids, largest + tl.log2(total), mask=rows < queries)


@triton.jit
def _grad_scores(scores, log_totals, deltas, grad_output, value, Seed, ids, columns, DROPOUT: tl.constexpr):
    """Returns the probabilities after dropout, and the gradient of the scores."""
    weights = tl.exp2(scores - log_totals[:, None])
    kept, grad_weights = weights, tl.dot(grad_output, tl.trans(value))
    if DROPOUT > 0:
        factors = _dropout_factors(Seed, ids, columns, DROPOUT)
        kept, grad_weights = weights * factors, grad_weights * factors
    return kept, weights * (grad_weights - deltas[:, None])


@triton.jit(do_not_specialize=["longest"])
def backward_queries(
    Query, Key, Value, Bias, QueryStarts, KeyStarts, Seed,
    query_stride, query_head_stride, key_stride, key_head_stride, value_stride, value_head_stride, longest, scale,
    GradOutput, LogTotals, Deltas, Output, GradQuery, GradBias,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr,
    ALIBI: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Writes the gradient of a tile of queries, and adds to the bias's.

    It also writes `Deltas` for `backward_keys`: the dot product of each output with its gradient.
    """
    first, head = tl.program_id(0) * TILE, tl.program_id(1)
    query_start, queries = _extent(QueryStarts)
    key_start, keys = _extent(KeyStarts)
    if first >= queries:
        return
    Query += query_start * query_stride + head * query_head_stride
    Key += key_start * key_stride + head // GROUP * key_head_stride
    Value += key_start * value_stride + head // GROUP * value_head_stride
    own, rows = (query_start * HEADS + head) * WIDTH, first + tl.arange(0, TILE)
    ids, positions = (query_start + rows) * HEADS + head, rows + keys - queries

    query = _load_tile(Query, rows, queries, query_stride, WIDTH, CHANNELS)
    grad_output = _load_tile(GradOutput + own, rows, queries, HEADS * WIDTH, WIDTH, CHANNELS)
    output = _load_tile(Output + own, rows, queries, HEADS * WIDTH, WIDTH, CHANNELS)
    deltas = tl.sum(grad_output.to(tl.float32) * output.to(tl.float32), 1)
    tl.store(Deltas + ids, deltas, mask=rows < queries)
    log_totals = tl.load(LogTotals + ids, mask=rows < queries, other=0.0)
    grad_query = tl.zeros([TILE, CHANNELS], tl.float32)
    low, high = _reach(first + keys - queries, keys, CAUSAL, False, WINDOW, TILE)
    for column in range(low, high, TILE):
        columns = column + tl.arange(0, TILE)
        key = _load_tile(Key, columns, keys, key_stride, WIDTH, CHANNELS)
        value = _load_tile(Value, columns, keys, value_stride, WIDTH, CHANNELS)
        scores = _scores(query, key, Bias, positions, columns, keys, longest, scale, ALIBI, CAUSAL, WINDOW)
        _, grad_scores = _grad_scores(
            scores, log_totals, deltas, grad_output, value, Seed, ids, columns, DROPOUT
        )
        grad_query = tl.dot(grad_scores.to(key.dtype), key, grad_query)
        if not ALIBI:
            # The table has an entry for each pair of positions, so only different sequences add to the same one.
            Head = GradBias + head.to(tl.int64) * longest * longest
            inside = (positions[:, None] >= 0) & (positions[:, None] < keys) & (columns[None, :] < keys)
            tl.atomic_add(
                Head + positions[:, None] * longest + columns[None, :], grad_scores, inside, sem="relaxed"
            )
    _store_tile(GradQuery + own, grad_query * scale, rows, queries, HEADS * WIDTH, WIDTH, CHANNELS)


@triton.jit(do_not_specialize=["longest"])
def backward_keys(
    Query, Key, Value, Bias, QueryStarts, KeyStarts, Seed,
    query_stride, query_head_stride, key_stride, key_head_stride, value_stride, value_head_stride, longest, scale,
    GradOutput, LogTotals, Deltas, GradKey, GradValue,
    HEADS: tl.constexpr, GROUP: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr, TILE: tl.constexpr,
    ALIBI: tl.constexpr, CAUSAL: tl.constexpr, WINDOW: tl.constexpr, DROPOUT: tl.constexpr,
):  # fmt: skip
    """Writes the gradients that one query head gives a tile of keys and values."""
    first, head = tl.program_id(0) * TILE, tl.program_id(1)
    query_start, queries = _extent(QueryStarts)
    key_start, keys = _extent(KeyStarts)
    if first >= keys:
        return
    Query += query_start * query_stride + head * query_head_stride
    Key += key_start * key_stride + head // GROUP * key_head_stride
    Value += key_start * value_stride + head // GROUP * value_head_stride
    GradOutput += (query_start * HEADS + head) * WIDTH
    columns = first + tl.arange(0, TILE)

    key = _load_tile(Key, columns, keys, key_stride, WIDTH, CHANNELS)
    value = _load_tile(Value, columns, keys, value_stride, WIDTH, CHANNELS)
    grad_key = tl.zeros([TILE, CHANNELS], tl.float32)
    grad_value = tl.zeros([TILE, CHANNELS], tl.float32)
    low, high = _reach(first + queries - keys, queries, False, CAUSAL, WINDOW, TILE)
    for row in range(low, high, TILE):
        rows = row + tl.arange(0, TILE)
        ids = (query_start + rows) * HEADS + head
        query = _load_tile(Query, rows, queries, query_stride, WIDTH, CHANNELS)
        grad_output = _load_tile(GradOutput, rows, queries, HEADS * WIDTH, WIDTH, CHANNELS)
        log_totals = tl.load(LogTotals + ids, mask=rows < queries, other=0.0)
        deltas = tl.load(Deltas + ids, mask=rows < queries, other=0.0)
        scores = _scores(
            query, key, Bias, rows + keys - queries, columns, keys, longest, scale, ALIBI, CAUSAL, WINDOW
        )
        kept, grad_scores = _grad_scores(
            scores, log_totals, deltas, grad_output, value, Seed, ids, columns, DROPOUT
        )
        grad_key = tl.dot(tl.trans(grad_scores.to(query.dtype)), query, grad_key)
        grad_value = tl.dot(tl.trans(kept.to(query.dtype)), grad_output, grad_value)
    own = (key_start * HEADS + head) * WIDTH
    _store_tile(GradKey + own, grad_key * scale, columns, keys, HEADS * WIDTH, WIDTH, CHANNELS)
    _store_tile(GradValue + own, grad_value, columns, keys, HEADS * WIDTH, WIDTH, CHANNELS)
