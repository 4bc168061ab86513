"""Says which packed tokens attend to which. Everything is device data, so no method waits for a GPU."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..packing import Packing
from . import devices


class Sequences(NamedTuple):
    """The i-th run of packed queries attends to the i-th run of packed keys. One object serves a stack's layers.

    Every query lies in some run, no run is longer than its packing's rows, and a run may be empty.
    Where a run has fewer queries than keys, causal masks and windows take the queries for its last tokens.
    """

    queries: Packing
    keys: Packing
    query_starts: Tensor
    """[runs + 1] int32: the offset of each run, and then the end of the last."""
    key_starts: Tensor
    has_flash: bool
    """Whether the device has flash attention. It is asked here because a compiled block cannot ask."""
    has_documents: bool = False
    """Whether the packing's rows are cut into several runs."""
    key_rows: Tensor | None = None
    """With shared prefixes, the token that each key is a copy of. Those after the last run are -1."""
    bias: Tensor | None = None
    """[1, heads, length, length], added to the scores by the positions within a run."""
    slopes: Tensor | None = None
    """[1, heads, 1, 1], ALiBi's slopes."""
    has_triton: bool = False

    @classmethod
    def between(cls, queries: Packing, keys: Packing) -> "Sequences":
        """Returns the runs in which each row of `queries` attends to the same row of `keys`."""
        return cls(queries, keys, queries.starts(), keys.starts(), devices.has_flash(keys.slots))

    @classmethod
    def within(
        cls, packing: Packing, document_starts: Tensor | None = None, prefix_owners: Tensor | None = None
    ) -> "Sequences":
        """Returns the runs of self-attention: the packing's rows, or the documents that they are cut into.

        A document also sees as many of its row's first tokens as its number occurs in `prefix_owners`, which lets
        several answers share one prompt. Entries of -1 are ignored.
        """
        starts = packing.starts() if document_starts is None else document_starts
        has_flash = devices.has_flash(packing.slots)
        sequences = cls(packing, packing, starts, starts, has_flash, document_starts is not None)
        return sequences if prefix_owners is None else sequences._with_prefixes(prefix_owners)

    def _with_prefixes(self, owners: Tensor) -> "Sequences":
        """Returns these sequences with shared prefixes before their keys.

        `owners` has an entry for each prefix token that is read again: the sequence that reads it, or -1.
        """
        starts, tokens = self.query_starts, len(self.queries.slots)
        counts = torch.zeros_like(starts).index_add_(0, owners + 1, (owners >= 0).int())
        key_starts = starts + counts.cumsum(0).int()
        runs, places = locate(key_starts, tokens + len(owners))
        first, shared = starts[runs].long(), counts[runs + 1]
        row_start = first - self.queries.positions()[first.clamp(max=tokens - 1)]
        rows = torch.where(places < shared, row_start + places, first + places - shared)
        is_real = torch.arange(len(rows), device=rows.device) < key_starts[-1]
        return self._replace(key_starts=key_starts, key_rows=rows.where(is_real, -1))

    def asked_by(self, queries: Packing) -> "Sequences":
        """Returns the same keys for other queries, which see all the keys of their row."""
        return self._replace(queries=queries, query_starts=queries.starts())

    def with_bias(self, bias: Tensor, causal: bool) -> "Sequences":
        """Adds a [1, heads, length, length] position bias. The causal mask is folded into it once for all layers."""
        return self._replace(
            bias=_masked(bias, causal), has_triton=self.has_flash and devices.has_triton(bias)
        )

    def with_alibi(self, slopes: Tensor, causal: bool) -> "Sequences":
        """Adds ALiBi with these [heads] slopes. The Triton kernel computes the bias itself, so it gets no table."""
        has_triton = self.has_flash and devices.has_triton(slopes)
        sequences = self._replace(slopes=slopes.reshape(1, -1, 1, 1), has_triton=has_triton)
        return sequences if has_triton else sequences._replace(bias=sequences.bias_table(causal))

    def bias_table(self, causal: bool) -> Tensor | None:
        """Returns the position bias as [1, heads, length, length], with -inf where `causal` hides a key."""
        if self.bias is not None or self.slopes is None:
            return self.bias
        positions = torch.arange(self.keys.real.shape[1], device=self.slopes.device)
        return _masked(-self.slopes * (positions - positions[:, None]).abs(), causal)

    def gather_keys(self, packed: Tensor) -> Tensor:
        """Returns the [tokens, heads, width] keys or values in the order that `key_starts` counts them."""
        if self.key_rows is None:
            return packed
        # Kernels leave the gradient of surplus keys unwritten, and `where` keeps it from the real ones.
        return packed.index_select(0, self.key_rows.clamp(min=0)).where(self.key_rows[:, None, None] >= 0, 0)


def locate(starts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns the run that each of `count` packed tokens lies in, and its offset in that run. Both are [count]."""
    tokens = torch.arange(count, device=starts.device)
    runs = (torch.bucketize(tokens, starts, right=True) - 1).clamp(max=len(starts) - 2)
    return runs, tokens - starts[runs]


def shared_prefix_inputs(branches: Tensor, packing: Packing) -> dict[str, Tensor]:
    """Returns `document_starts` and `prefix_owners` for rows in which several branches follow one prefix.

    `branches` is [tokens]: 0 in a row's prefix, and then another number in each branch. The prefix and the first
    branch form one document. This runs on the host.
    """
    is_first, previous = packing.positions() == 0, branches.roll(1)
    starts = (is_first | ((branches != previous) & (previous != 0))).nonzero()[:, 0]
    prefix_lengths = packing.pad(branches == 0).sum(1)[packing.slots[starts] // packing.real.shape[1]]
    return {
        "document_starts": F.pad(starts, (0, 1), value=len(branches)).int(),
        "prefix_owners": torch.repeat_interleave(prefix_lengths * ~is_first[starts]),
    }


def _masked(bias: Tensor, causal: bool) -> Tensor:
    return bias + bias.new_full(bias.shape[2:], -torch.inf).triu_(1) if causal else bias
