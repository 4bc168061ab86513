"""The transformer block that every family is built from, and a stack of them."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .attention import Context, CrossAttention, SelfAttention, causal_mask
from .config import MoeConfig, TransformerConfig
from .experts import MixtureOfExperts
from .layers import Dropout, Mlp, make_norm, make_table
from .packing import Selection
from .positions import relative_buckets, rotary_angles
from .routing import RouterStats


class Block(nn.Module):
    """Self-attention, optional cross-attention, then an MLP or experts; each a residual branch."""

    def __init__(
        self, config: TransformerConfig, *, cross_attention: bool = False, moe: MoeConfig | None = None
    ) -> None:
        super().__init__()
        self.pre_norm = config.norm_position == "pre"
        self.attention_norm = make_norm(config)
        self.attention = SelfAttention(config)
        self.cross_attention_norm = make_norm(config) if cross_attention else nn.Identity()
        self.cross_attention = CrossAttention(config) if cross_attention else None
        self.mlp_norm = make_norm(config)
        self.mlp = MixtureOfExperts(config, moe) if moe else Mlp(config)
        self.has_experts = moe is not None
        self.dropout = Dropout(config.hidden_dropout)

    def forward(
        self, x: Tensor, context: Context, selection: Selection | None = None
    ) -> tuple[Tensor, RouterStats | None]:
        """[tokens, hidden] to the same, or to [selected, hidden]."""
        branch = self.attention(self._enter(x, self.attention_norm), context, selection)
        if selection is not None:
            x = x.index_select(0, selection.rows)
        x = self._leave(x, branch, self.attention_norm)

        if self.cross_attention is not None:
            branch = self.cross_attention(self._enter(x, self.cross_attention_norm), context)
            x = self._leave(x, branch, self.cross_attention_norm)

        inner = self._enter(x, self.mlp_norm)
        branch, stats = self.mlp(inner, context.packing) if self.has_experts else (self.mlp(inner), None)
        return self._leave(x, branch, self.mlp_norm), stats

    def _enter(self, x: Tensor, norm: nn.Module) -> Tensor:
        return norm(x) if self.pre_norm else x

    def _leave(self, x: Tensor, branch: Tensor, norm: nn.Module) -> Tensor:
        x = x + self.dropout(branch)
        return x if self.pre_norm else norm(x)


class Stack(nn.Module):
    """Positions, blocks and one more norm: after the last block if pre-norm, else before the first."""

    def __init__(self, config: TransformerConfig, blocks: Iterable[Block], *, two_sided: bool) -> None:
        super().__init__()
        self.config = config
        self.two_sided = two_sided
        if config.positions == "learned":
            self.position_embedding = make_table(config.max_positions, config.hidden_size)
        elif config.positions == "relative":
            self.relative_bias = make_table(config.relative_buckets, config.num_heads)
        self.dropout = Dropout(config.hidden_dropout)
        # A dict, so that a pipeline stage can drop blocks and keep the others' names.
        self.blocks = nn.ModuleDict({str(number): block for number, block in enumerate(blocks)})
        self.norm = make_norm(config)

    def forward(
        self,
        x: Tensor,
        context: Context,
        *,
        positions: Tensor | None = None,
        past: int = 0,
        selection: Selection | None = None,
    ) -> tuple[Tensor, list[RouterStats]]:
        """Embedded [tokens, hidden] to the same, or to [selected, hidden]. `past` tokens are in the cache."""
        if positions is None:
            positions = context.packing.positions() + past
        if self.config.positions == "learned":
            x = x + self.position_embedding(positions)
        elif self.config.positions == "rotary":
            context = context._replace(rotary=rotary_angles(self.config, positions))
        else:
            context = context._replace(mask=self._masked_bias(context, past), causal=False)

        pre_norm = self.config.norm_position == "pre"
        x = self.dropout(x if pre_norm else self.norm(x))
        all_stats = []
        for number, block in enumerate(self.blocks.values(), 1):
            x, stats = block(x, context, selection if number == len(self.blocks) else None)
            if stats is not None:
                all_stats.append(stats)
        return self.norm(x) if pre_norm else x, all_stats

    def _masked_bias(self, context: Context, past: int) -> Tensor:
        """[batch or 1, heads, queries, keys], with the context's mask folded in."""
        real = context.packing.real
        keys = torch.arange(past + real.shape[1], device=real.device)
        buckets = relative_buckets(self.config, keys - keys[past:, None], two_sided=self.two_sided)
        bias = self.relative_bias(buckets).permute(2, 0, 1)[None].contiguous()
        mask = causal_mask(real.shape[1], real.device) if context.causal else context.mask
        return bias if mask is None else bias + torch.where(mask, 0.0, -torch.inf).to(bias.dtype)
