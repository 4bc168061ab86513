"""The transformer block that every family is built from."""

from torch import Tensor, nn

from ..config import MoeConfig, TransformerConfig
from ..ops.dropout import Dropout
from ..packing import Selection
from .attention import Context, CrossAttention, SelfAttention
from .experts import MixtureOfExperts
from .mlp import Mlp
from .norms import make_norm
from .routing import RouterStats


class _SelectRows(nn.Module):
    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)


class Block(nn.Module):
    """Self-attention, optional cross-attention, then an MLP or experts; each a residual branch."""

    def __init__(
        self,
        config: TransformerConfig,
        number: int = 0,
        *,
        cross_attention: bool = False,
        moe: MoeConfig | None = None,
    ) -> None:
        super().__init__()
        self.norm_position, self.branches = config.norm_position, config.branches
        self.attention_norm = make_norm(config)
        self.attention = SelfAttention(config, number)
        self.select = _SelectRows()
        self.cross_attention_norm = make_norm(config) if cross_attention else nn.Identity()
        self.cross_attention = CrossAttention(config, number) if cross_attention else None
        self.mlp_norm = nn.Identity() if config.branches == "parallel_one_norm" else make_norm(config)
        self.mlp = MixtureOfExperts(config, moe) if moe else Mlp(config)
        self.has_experts = moe is not None
        self.dropout = Dropout(config.hidden_dropout)

    def forward(
        self, x: Tensor, context: Context, selection: Selection | None = None
    ) -> tuple[Tensor, RouterStats | None]:
        """[tokens, hidden] to the same, or to [selected, hidden]."""
        x, inner = self._enter(x, self.attention_norm)
        branch = self.attention(inner, context, selection)
        if selection is not None:
            x = self.select(x, selection.rows)
        if self.branches != "sequential":
            if self.branches == "parallel":
                inner = self.mlp_norm(x)
            elif selection is not None:
                inner = self.select(inner, selection.rows)
            beside, stats = self._mlp(inner, context)
            return x + self.dropout(branch) + self.dropout(beside), stats
        x = self._leave(x, branch, self.attention_norm)

        if self.cross_attention is not None:
            x, inner = self._enter(x, self.cross_attention_norm)
            x = self._leave(x, self.cross_attention(inner, context), self.cross_attention_norm)

        x, inner = self._enter(x, self.mlp_norm)
        branch, stats = self._mlp(inner, context)
        return self._leave(x, branch, self.mlp_norm), stats

    def _mlp(self, x: Tensor, context: Context) -> tuple[Tensor, RouterStats | None]:
        return self.mlp(x, context.packing) if self.has_experts else (self.mlp(x), None)

    def _enter(self, x: Tensor, norm: nn.Module) -> tuple[Tensor, Tensor]:
        """The residual, and the branch's input."""
        inner = x if self.norm_position == "post" else norm(x)
        return inner if self.norm_position == "stream" else x, inner

    def _leave(self, x: Tensor, branch: Tensor, norm: nn.Module) -> Tensor:
        x = x + self.dropout(branch)
        return norm(x) if self.norm_position == "post" else x
