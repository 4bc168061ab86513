"""The transformer block that every family is built from, following the description of its layer."""

from torch import Tensor, nn

from ..config import LayerDescription, TransformerConfig
from ..ops.dropout import Dropout
from ..packing import Selection
from .attention import Attention, Context, CrossAttention, SelfAttention
from .experts import MixtureOfExperts
from .latent_attention import LatentAttention
from .mlp import Mlp
from .norms import make_norm
from .parts import Cost, Part
from .routing import RouterStats

_ATTENTION_KINDS: dict[str, type[Attention]] = {"standard": SelfAttention, "latent": LatentAttention}


class _SelectRows(nn.Module):
    """Keeps some of the tokens. It is a module so that sequence parallelism can gather them first."""

    def forward(self, x: Tensor, rows: Tensor) -> Tensor:
        return x.index_select(0, rows)


class Block(nn.Module):
    """Runs self-attention, optional cross-attention, and then an MLP or experts, each as a residual branch."""

    def __init__(self, config: TransformerConfig, layer: LayerDescription) -> None:
        super().__init__()

        def norm(is_present: bool) -> nn.Module:
            return make_norm(config) if is_present else nn.Identity()

        self.norm_position, self.branches = config.norm_position, config.branches
        self.attention_norm = norm(layer.attention_norm)
        self.attention = _ATTENTION_KINDS[layer.attention](config, layer)
        self.attention_output_norm = norm(layer.output_norms)
        self.select = _SelectRows()
        self.cross_attention_norm = norm(layer.cross_attention)
        self.cross_attention = CrossAttention(config, layer) if layer.cross_attention else None
        self.cross_attention_output_norm = norm(layer.cross_attention and layer.output_norms)
        self.mlp_norm = norm(layer.mlp_norm)
        self.mlp = MixtureOfExperts(config, layer.moe) if layer.moe else Mlp(config)
        self.mlp_output_norm = norm(layer.output_norms)
        self.has_experts = layer.moe is not None
        self.dropout = Dropout(config.hidden_dropout)
        self.parts = {name: Part("per_token") for name, _ in self.named_children() if name.endswith("_norm")}
        self.parts |= {"select": Part("all_tokens"), "dropout": Part("residual_dropout")}
        if layer.moe:
            self.parts["mlp"] = Part("all_tokens", whole_sequences=True)

    def forward(
        self, x: Tensor, context: Context, selection: Selection | None = None
    ) -> tuple[Tensor, RouterStats | None]:
        """Maps [tokens, hidden] to the same shape, or to [selected, hidden]. Experts also report their load."""
        x, inner = self._enter(x, self.attention_norm)
        branch = self.attention_output_norm(self.attention(inner, context, selection))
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
            branch = self.cross_attention_output_norm(self.cross_attention(inner, context))
            x = self._leave(x, branch, self.cross_attention_norm)

        x, inner = self._enter(x, self.mlp_norm)
        branch, stats = self._mlp(inner, context)
        return self._leave(x, branch, self.mlp_norm), stats

    def _mlp(self, x: Tensor, context: Context) -> tuple[Tensor, RouterStats | None]:
        y, stats = self.mlp(x, context.packing) if self.has_experts else (self.mlp(x), None)
        return self.mlp_output_norm(y), stats

    def _enter(self, x: Tensor, norm: nn.Module) -> tuple[Tensor, Tensor]:
        """Returns the residual and the branch's input, either of which may be normalised."""
        inner = x if self.norm_position == "post" else norm(x)
        return inner if self.norm_position == "stream" else x, inner

    def _leave(self, x: Tensor, branch: Tensor, norm: nn.Module) -> Tensor:
        """Adds a branch's output to the residual, and normalises the sum in a post-norm block."""
        x = x + self.dropout(branch)
        return norm(x) if self.norm_position == "post" else x


def block_cost(config: TransformerConfig, layer: LayerDescription) -> Cost:
    """Returns what one token costs in a block with that description."""
    branches = 2 + layer.cross_attention
    total = Cost(branches=branches, norms=branches * (1 + layer.output_norms))
    total += _ATTENTION_KINDS[layer.attention].cost(config)
    if layer.cross_attention:
        total += CrossAttention.cost(config)
    if layer.moe:
        return total + MixtureOfExperts.cost(config, layer.moe)
    return total + Mlp.cost(config, config.ffn_width) + Cost(split_sizes={"ffn_size": config.ffn_width})
