"""A stack of blocks, with its positions and its one further norm."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .attention import Context
from .block import Block
from .config import TransformerConfig
from .layers import Dropout, make_norm, make_table
from .packing import Selection
from .positions import relative_buckets, rotary_angles
from .products import causal_mask
from .routing import RouterStats

Stats = dict[int, RouterStats]
"""By the number of the block that has the experts."""


class BlockGroup(nn.Module):
    """Runs consecutive blocks. It has no parameters, and is the unit that full recomputation repeats."""

    def forward(
        self, blocks: dict[int, nn.Module], x: Tensor, context: Context, selection: Selection | None
    ) -> tuple[Tensor, Stats]:
        """`selection` applies to the last of them."""
        all_stats = {}
        for number, block in blocks.items():
            x, stats = block(x, context, selection if number == max(blocks) else None)
            if stats is not None:
                all_stats[number] = stats
        return x, all_stats


class Stack(nn.Module):
    """Positions, blocks and one more norm: after the last block if pre-norm, else before the first."""

    def __init__(
        self,
        config: TransformerConfig,
        blocks: Iterable[Block],
        *,
        two_sided: bool,
        final_dropout: bool = False,
    ) -> None:
        super().__init__()
        self.config = config
        self.two_sided = two_sided
        if config.positions == "learned":
            self.position_embedding = make_table(config.max_positions, config.hidden_size)
        elif config.positions == "relative":
            self.relative_bias = make_table(config.relative_buckets, config.num_heads)
        self.dropout = Dropout(config.hidden_dropout)
        self.blocks = nn.ModuleList(blocks)
        self.norm = make_norm(config)
        self.final_dropout = Dropout(config.hidden_dropout if final_dropout else 0.0)
        self.group, self.group_size = BlockGroup(), 1
        # The two ends of the residual stream, for whatever would split or widen it.
        self.enter, self.leave = nn.Identity(), nn.Identity()

    def forward(
        self,
        x: Tensor,
        context: Context,
        *,
        positions: Tensor | None = None,
        past: int = 0,
        selection: Selection | None = None,
        stage: range | None = None,
    ) -> tuple[Tensor, Stats]:
        """Embedded [tokens, hidden] to the same, or to [selected, hidden]. `past` tokens are in the cache.

        With `stage`, only those blocks run, and `x` is what the block before them gave.
        """
        config, count = self.config, len(self.blocks)
        stage = stage or range(count)
        if positions is None:
            positions = context.packing.positions() + past
        if config.positions == "rotary":
            context = context._replace(rotary=rotary_angles(config, positions))
        elif config.positions == "relative":
            context = context._replace(mask=self._masked_bias(context, past), causal=False)

        pre_norm = config.norm_position == "pre"
        if stage.start == 0:
            x = self.enter(x + self.position_embedding(positions) if config.positions == "learned" else x)
            x = self.dropout(x if pre_norm else self.norm(x))
        all_stats: Stats = {}
        for first in stage[:: self.group_size]:
            blocks = {
                number: self.blocks[number]
                for number in range(first, min(first + self.group_size, stage.stop))
            }
            x, stats = self.group(blocks, x, context, selection if count - 1 in blocks else None)
            all_stats |= stats
        if stage.stop == count:
            x = self.leave(self.final_dropout(self.norm(x) if pre_norm else x))
            x = (selection.packing if selection else context.packing).trim(x)
        return x, all_stats

    def _masked_bias(self, context: Context, past: int) -> Tensor:
        """[batch or 1, heads, queries, keys], with the context's mask folded in."""
        real = context.packing.real
        keys = torch.arange(past + real.shape[1], device=real.device)
        buckets = relative_buckets(self.config, keys - keys[past:, None], two_sided=self.two_sided)
        bias = self.relative_bias(buckets).permute(2, 0, 1)[None].contiguous()
        mask = causal_mask(real.shape[1], real.device) if context.causal else context.mask
        return bias if mask is None else bias + torch.where(mask, 0.0, -torch.inf).to(bias.dtype)
