"""The transformer block that every family is built from."""

from torch import Tensor, nn

from .attention import Context, CrossAttention, SelfAttention
from .config import MoeConfig, TransformerConfig
from .experts import MixtureOfExperts
from .layers import Dropout, Mlp, make_norm
from .packing import Selection
from .routing import RouterStats


class _SelectRows(nn.Module):
    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)


class Block(nn.Module):
    """Self-attention, optional cross-attention, then an MLP or experts; each a residual branch."""

    def __init__(
        self, config: TransformerConfig, *, cross_attention: bool = False, moe: MoeConfig | None = None
    ) -> None:
        super().__init__()
        self.pre_norm = config.norm_position == "pre"
        self.attention_norm = make_norm(config)
        self.attention = SelfAttention(config)
        self.select = _SelectRows()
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
            x = self.select(x, selection.rows)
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
