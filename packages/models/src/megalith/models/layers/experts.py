"""A mixture of experts, stacked in 3-D parameters and run as grouped matrix products."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..config import MoeConfig, TransformerConfig
from ..ops.grouped_matmul import copy_to_experts, grouped_linear, sum_from_experts
from ..packing import Packing
from .mlp import Mlp
from .parts import Cost, Part
from .routing import Router, RouterStats, route_expert_choice, route_top_k

RESIDUAL_NETWORK_BLOCKS = 6


class StackedLinear(nn.Module):
    """One linear layer for each expert: weight [experts, out, in] and bias [experts, out]."""

    def __init__(self, experts: int, in_features: int, out_features: int, bias: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, out_features, in_features))
        self.bias = nn.Parameter(torch.empty(experts, out_features)) if bias else None
        self.product = nn.Identity()  # Where a layer that is split by input sums its parts.
        self.parts: dict[str, Part] = {}
        self.reference = False

    def forward(self, x: Tensor, owners: Tensor) -> Tensor:
        """Maps [rows, in] to [rows, out]. `owners` is each row's expert, in rising order."""
        y = self.product(grouped_linear(x, self.weight, owners, self.reference))
        if self.bias is None:
            return y
        # As a product, the bias sums its gradient in fp32; indexing would sum it in half precision.
        owned = owners[:, None] == torch.arange(self.bias.shape[0], device=x.device)
        return torch.addmm(y, owned.to(y.dtype), self.bias.to(y.dtype))


class Experts(Mlp):
    """The MLPs of all the routed experts, with their matrices stacked."""

    def __init__(self, config: TransformerConfig, moe: MoeConfig) -> None:
        super().__init__(config, moe.ffn_size, partial(StackedLinear, moe.num_experts))
        self.parts = {
            "gate": Part("stacked_column"),
            "up": Part("stacked_column"),
            "down": Part("stacked_row"),
        }
        self.down.parts = {"product": Part("sums_shards")}  # type: ignore[assignment]


class ResidualBlock(nn.Module):
    """Computes z + W2 relu(W1 LayerNorm(z)), whatever norm and activation the rest of the model has."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.hidden_size, config.norm_epsilon)
        self.up = nn.Linear(config.hidden_size, 4 * config.hidden_size)
        self.down = nn.Linear(4 * config.hidden_size, config.hidden_size)
        self.parts = {"up": Part("column"), "down": Part("row")}

    def forward(self, z: Tensor) -> Tensor:
        return z + self.down(self.up(self.norm(z)).relu())


class MixtureOfExperts(nn.Module):
    """Takes the place of a block's MLP: it routes each token to some experts, and sums their weighted outputs."""

    def __init__(self, config: TransformerConfig, moe: MoeConfig) -> None:
        super().__init__()
        self.moe, self.reference = moe, False
        self.router = Router(config.hidden_size, moe)
        self.experts = Experts(config, moe)
        blocks = (ResidualBlock(config) for _ in range(RESIDUAL_NETWORK_BLOCKS))
        self.residual_network = nn.Sequential(*blocks) if moe.residual_network else None
        self.shared = Mlp(config, moe.shared_size) if moe.shared_size else None
        self.shared_gate = nn.Linear(config.hidden_size, 1, bias=False) if moe.shared_gate else None
        # Routing needs whole sequences, where a rank has only some of their tokens.
        self.all_rows, self.own_rows = nn.Identity(), nn.Identity()
        # Every tensor-parallel rank routes all the tokens, and has a slice of each expert.
        self.parts = {
            "experts": Part("feeds_shards"),
            "all_rows": Part(context="all_rows"),
            "own_rows": Part(context="own_rows"),
        }

    @staticmethod
    def cost(config: TransformerConfig, moe: MoeConfig) -> Cost:
        """Returns what a token costs in the experts that it passes. The router's small matrix is left out."""
        hidden, networks = config.hidden_size, RESIDUAL_NETWORK_BLOCKS * moe.residual_network
        width = moe.visits * (moe.ffn_size or config.ffn_width) + (moe.shared_size or 0)
        return Mlp.cost(config, width) + Cost(
            expert_visits=moe.visits,
            saved_split=4 * hidden * networks,
            saved_whole=hidden * (2 * moe.visits - 1 + networks),
            saved_fp32=hidden * (moe.visits + 1 + networks),
            split_sizes={"moe.shared_size": moe.shared_size} if moe.shared_size else {},
        )

    def forward(self, x: Tensor, packing: Packing) -> tuple[Tensor, RouterStats]:
        """Maps [tokens, hidden] to the same shape, and also returns the router's statistics."""
        moe, logits = self.moe, packing.trim(self.all_rows(self.router(x)))
        gates = logits.softmax(-1) if moe.scores == "softmax" else logits.sigmoid()
        if moe.router == "topk":
            routes, stats = route_top_k(gates, packing, moe, self.router.choice_bias, self.own_rows)
        else:
            routes, stats = route_expert_choice(gates, packing, moe)
        if moe.z_weight:
            stats = stats._replace(
                spread=packing.pad(logits.logsumexp(-1).square()).sum(1) / packing.real.sum(1)
            )
        places = None if self.reference else routes.places
        outputs = self.experts(copy_to_experts(x, routes.tokens, places), routes.experts)
        y = sum_from_experts(outputs * routes.weights[:, None], routes.tokens, places, x.shape[0]).to(x.dtype)
        if self.residual_network is not None:
            top = self.own_rows(gates.amax(-1, keepdim=True)).to(y.dtype)
            y = torch.lerp(y, self.residual_network(y), F.pad(top, (0, 0, 0, len(y) - len(top))))
        if self.shared is not None:
            y = y + (
                self.shared(x) if self.shared_gate is None else self.shared(x) * self.shared_gate(x).sigmoid()
            )
        return y, stats
