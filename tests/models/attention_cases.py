"""Random attention problems, and their answers by the textbook formula in fp64."""

from dataclasses import dataclass
from itertools import accumulate

import torch

from megalith.models.ops.attention import DotProductAttention
from megalith.models.ops.sequences import Sequences, shared_prefix_inputs
from megalith.models.packing import Packing

SCALE, BIAS_SCALE = 0.3, 2.0


@dataclass
class Case:
    """`rows` lists the lengths of each row's parts, which `layout` gives a meaning.

    rows: one sequence. documents: each part is one. branches: a prefix, then its branches. cross: queries, then keys.
    """

    rows: list[list[int]]
    layout: str = "rows"
    causal: bool = False
    window: int | None = None
    bias: str | None = None
    heads: tuple[int, int] = (2, 2)
    widths: tuple[int, int] = (8, 8)
    dropout: float = 0.0

    def packing(self, side):
        lengths = torch.tensor([row[side] if self.layout == "cross" else sum(row) for row in self.rows])
        return Packing.from_lengths(lengths, max(int(lengths.max()), 1))

    def leaves(self):
        """The query, key and value, and then the trained bias if there is one."""
        torch.manual_seed(0)
        queries, keys = self.packing(0), self.packing(1)
        shapes = [
            (len(queries.slots), self.heads[0], self.widths[0]),
            (len(keys.slots), self.heads[1], self.widths[0]),
            (len(keys.slots), self.heads[1], self.widths[1]),
        ] + [(1, self.heads[0], *[keys.real.shape[1]] * 2)] * (self.bias == "table")
        return [torch.randn(shape, requires_grad=True) for shape in shapes]

    def slopes(self):
        return 0.1 / torch.arange(1, self.heads[0] + 1)

    def sequences(self, table=None, device="cpu"):
        """Documents end with an empty one, and prefixes with filler, as in a rounded batch."""
        queries, keys = (Packing(*(part.to(device) for part in self.packing(side))) for side in (0, 1))
        if self.layout == "cross":
            return Sequences.between(queries, keys)
        starts = owners = None
        if self.layout == "documents":
            starts = torch.tensor([0, *accumulate(n for row in self.rows for n in row if n)])
        elif self.layout == "branches":
            starts, owners = shared_prefix_inputs(self._by_token()[1], self.packing(0)).values()
            owners = torch.cat([owners, torch.full((3,), -1)]).to(device)
        starts = None if starts is None else torch.cat([starts, starts[-1:]]).int().to(device)
        sequences = Sequences.within(queries, starts, owners)
        if self.bias == "alibi":
            return sequences.with_alibi(self.slopes().to(device), self.causal)
        return sequences if table is None else sequences.with_bias(table, self.causal)

    def attend(self, query, key, value, table=None, reference=False):
        attention = DotProductAttention(SCALE, self.dropout, self.causal, self.window, BIAS_SCALE)
        attention.reference = reference
        return attention(query, key, value, self.sequences(table, query.device))

    def _by_token(self):
        """Each token's row, part and position."""
        tokens = []
        for number, row in enumerate(self.rows):
            for part, length in enumerate(row):
                first = {"rows": sum(row[:part]), "branches": row[0] * bool(part)}.get(self.layout, 0)
                tokens += [(number, part, first + place) for place in range(length)]
        return torch.tensor(tokens).T

    def probabilities(self, query, key, table=None):
        """[heads, queries, keys], over all the packed tokens."""
        rows, parts, positions = self._by_token()
        visible, offsets = rows[:, None] == rows, positions - positions[:, None]
        if self.layout == "cross":
            visible, offsets = (pairs[parts == 0][:, parts == 1] for pairs in (visible, offsets))
        elif self.layout != "rows":
            visible &= (parts[:, None] == parts) | (parts == 0) & (self.layout == "branches")
        visible &= (offsets <= 0 if self.causal else True) & (offsets.abs() < (self.window or 10**9))
        key = key.double().repeat_interleave(self.heads[0] // self.heads[1], 1)
        scores = torch.einsum("qhd,khd->hqk", query.double(), key) * SCALE
        if table is not None:
            scores = scores + BIAS_SCALE * table[0].double()[:, positions[:, None], positions]
        elif self.bias == "alibi":
            scores = scores - BIAS_SCALE * self.slopes().double()[:, None, None] * offsets.abs()
        return scores.masked_fill(~visible, -1e300).softmax(-1) * visible

    def expected(self, query, key, value, table=None, kept=1):
        value = value.double().repeat_interleave(self.heads[0] // self.heads[1], 1)
        return torch.einsum("hqk,khd->qhd", self.probabilities(query, key, table) * kept, value).float()

    def assert_right(self, reference=False, device="cpu", dtype=torch.float32, tolerance=1e-5):
        """Compares the output and every gradient. With dropout, it first reads the mask off the op itself."""
        leaves, kept = self.leaves(), 1

        def attend(*parts):
            torch.manual_seed(1)
            return self.attend(*(part.to(device, dtype) for part in parts), reference=reference).float().cpu()

        if self.dropout:
            kept = (self.revealed(attend) > 0) / (1 - self.dropout)
        output, expected = attend(*leaves), self.expected(*leaves, kept=kept)
        direction = torch.randn(expected.shape)
        found, wanted = (
            (each, *torch.autograd.grad(each, leaves, direction, materialize_grads=True))
            for each in (output, expected)
        )
        for one, other in zip(found, wanted, strict=True):
            assert one.shape == other.shape
            assert (one - other).norm() <= tolerance * (other.norm() + 1)

    def revealed(self, attend):
        """The weights after dropout, [heads, queries, keys]: equal scores, and rows of the identity as values."""
        query, key, value, *table = (torch.zeros_like(leaf) for leaf in self.leaves())
        width = value.shape[2]
        identity = torch.eye(len(key), len(key) + -len(key) % width)[:, None].repeat(1, self.heads[1], 1)
        outputs = [attend(query, key, part.contiguous(), *table) for part in identity.split(width, 2)]
        return torch.cat(outputs, 2).transpose(0, 1)[..., : len(key)]
