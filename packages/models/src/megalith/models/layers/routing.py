"""Decides which expert gets which token. Every rule works within one sequence and draws no random numbers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..config import MoeConfig
from ..packing import Packing

_TINY = 1e-20  # Sigmoid gates may all be zero.


class RouterStats(NamedTuple):
    """Holds what one expert layer reports for each sequence."""

    load: Tensor
    """[batch, experts], the tokens that each expert took."""
    imbalance: Tensor | None
    """[batch], top-k routing's balancing loss before its weight; 1 when the load is even."""
    spread: Tensor | None = None
    """[batch], the mean squared log-sum-exp of the router's logits, if that has a weight."""


class Routes(NamedTuple):
    """The pairs of a token and an expert, sorted by expert. A dropped pair stays, so shapes never vary."""

    tokens: Tensor
    experts: Tensor
    weights: Tensor
    """The share of the expert's output that the token gets; 0 if the pair was dropped."""
    places: Tensor | None = None
    """[tokens, top k], where each token's pairs lie. None if tokens have unequal numbers of pairs."""


class Router(nn.Module):
    """A linear gate that works in fp32 whatever the model's precision."""

    choice_bias: Tensor | None

    def __init__(self, hidden_size: int, moe: MoeConfig) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(moe.num_experts, hidden_size))
        # A buffer, so that half-precision weights do not round its small steps away.
        bias = None if moe.bias_rate is None else torch.zeros(moe.num_experts, device="cpu")
        self.register_buffer("choice_bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        """Returns the [tokens, experts] logits of [tokens, hidden]."""
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.float(), self.weight.float())


def route_top_k(
    gates: Tensor,
    packing: Packing,
    moe: MoeConfig,
    bias: Tensor | None = None,
    own_rows: Callable[[Tensor], Tensor] = lambda rows: rows,
) -> tuple[Routes, RouterStats]:
    """Sends each token to its best experts, given [tokens, experts] gates.

    A full expert drops its lowest gates, and of equal ones the latest. `bias` affects only the choice, and not the
    weights. The routes returned are those of the tokens that `own_rows` keeps.
    """
    scores = gates if bias is None else gates + bias
    experts = _within_best_groups(scores.detach(), moe).topk(moe.top_k, dim=-1).indices
    weights = gates.gather(1, experts)
    if moe.renormalises:
        weights = weights / (weights.sum(-1, keepdim=True) + _TINY)
    weights = weights * moe.gate_scale
    chosen = packing.pad(torch.zeros_like(gates, dtype=torch.bool).scatter(1, experts, True))
    gates = packing.pad(gates)
    lengths = packing.real.sum(1, keepdim=True)

    shares = chosen.sum(1) / (lengths * moe.top_k)
    likely = gates / (gates.sum(-1, keepdim=True) + _TINY) if moe.scores == "sigmoid" else gates
    imbalance = moe.num_experts * (likely.sum(1) / lengths * shares).sum(1)

    if moe.capacity_factor is not None:
        capacity = (lengths.double() * moe.top_k * moe.capacity_factor / moe.num_experts).ceil()
        queue = gates.masked_fill(~chosen, -1).argsort(dim=1, descending=True, stable=True)
        chosen = chosen & (queue.argsort(dim=1) < capacity[:, :, None])
        weights = weights * packing.pack(chosen).gather(1, experts)

    weights, experts = own_rows(weights), own_rows(experts)
    experts, order = experts.flatten().sort(stable=True)
    places = order.scatter(0, order, torch.arange(order.shape[0], device=order.device)).view(-1, moe.top_k)
    routes = Routes(order // moe.top_k, experts, weights.flatten().index_select(0, order), places)
    return routes, RouterStats(chosen.sum(1), imbalance)


def _within_best_groups(scores: Tensor, moe: MoeConfig) -> Tensor:
    """Returns the [tokens, experts] scores with -inf for the experts outside each token's best groups."""
    if moe.top_groups == moe.groups:
        return scores
    grouped = scores.unflatten(-1, (moe.groups, -1))
    totals = grouped.topk(moe.scoring_experts, dim=-1).values.sum(-1)
    best = totals.topk(moe.top_groups, dim=-1).indices
    is_best = torch.zeros_like(totals, dtype=torch.bool).scatter(1, best, True)
    return grouped.masked_fill(~is_best[..., None], -torch.inf).flatten(-2)


def route_expert_choice(gates: Tensor, packing: Packing, moe: MoeConfig) -> tuple[Routes, RouterStats]:
    """Lets each expert take its best tokens of each sequence, and of equal ones the earliest."""
    factor = min(moe.capacity_factor or 1.0, moe.num_experts)
    capacity = (packing.real.sum(1, keepdim=True).double() * factor / moe.num_experts).long().clamp(min=1)
    most = max(1, int(packing.real.shape[1] * factor / moe.num_experts))
    taken = torch.arange(most, device=gates.device) < capacity

    # Padding has gates of zero and comes last, so every real token is ahead of it.
    weights, positions = packing.pad(gates).permute(2, 0, 1).sort(dim=-1, descending=True, stable=True)
    rows = packing.pad(torch.arange(gates.shape[0], device=gates.device))
    tokens = rows.expand_as(positions).gather(2, positions[..., :most])
    experts = torch.arange(moe.num_experts, device=gates.device)[:, None, None].expand_as(tokens)
    routes = Routes(tokens.flatten(), experts.flatten(), (weights[..., :most] * taken).flatten())
    return routes, RouterStats(capacity.expand(-1, moe.num_experts), None)
