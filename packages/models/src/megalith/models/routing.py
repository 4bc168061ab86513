"""Which expert gets which token. Every rule works within one sequence and draws no random numbers."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .config import MoeConfig
from .packing import Packing


class RouterStats(NamedTuple):
    """What one expert layer reports for each sequence."""

    load: Tensor
    """[batch, experts], the tokens that each expert took."""
    imbalance: Tensor | None
    """[batch], top-k routing's balancing loss before its weight; 1 when the load is even."""


class Routes(NamedTuple):
    """Pairs of a token and an expert, sorted by expert. A dropped pair stays, so shapes never vary."""

    tokens: Tensor
    experts: Tensor
    weights: Tensor
    """The share of the expert's output that the token gets; 0 if the pair was dropped."""


class Router(nn.Module):
    """A linear gate that works in fp32 whatever the model's precision."""

    def __init__(self, hidden_size: int, experts: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(experts, hidden_size))

    def forward(self, x: Tensor) -> Tensor:
        """[tokens, hidden] to [tokens, experts] probabilities."""
        with torch.autocast(x.device.type, enabled=False):
            return F.linear(x.float(), self.weight.float()).softmax(-1)


def route_top_k(gates: Tensor, packing: Packing, moe: MoeConfig) -> tuple[Routes, RouterStats]:
    """Each token takes its best experts. A full expert drops its lowest gates, and of equals the latest."""
    weights, experts = gates.topk(moe.top_k, dim=-1)
    if moe.top_k > 1:
        weights = weights / weights.sum(-1, keepdim=True)
    chosen = packing.pad(torch.zeros_like(gates, dtype=torch.bool).scatter(1, experts, True))
    gates = packing.pad(gates)
    lengths = packing.real.sum(1, keepdim=True)

    shares = chosen.sum(1) / (lengths * moe.top_k)
    imbalance = moe.num_experts * (gates.sum(1) / lengths * shares).sum(1)

    if moe.capacity_factor is not None:
        capacity = (lengths.double() * moe.top_k * moe.capacity_factor / moe.num_experts).ceil()
        queue = gates.masked_fill(~chosen, -1).argsort(dim=1, descending=True, stable=True)
        chosen = chosen & (queue.argsort(dim=1) < capacity[:, :, None])
        weights = weights * packing.pack(chosen).gather(1, experts)

    experts, order = experts.flatten().sort(stable=True)
    routes = Routes(order // moe.top_k, experts, weights.flatten().index_select(0, order))
    return routes, RouterStats(chosen.sum(1), imbalance)


def route_expert_choice(gates: Tensor, packing: Packing, moe: MoeConfig) -> tuple[Routes, RouterStats]:
    """Each expert takes its best tokens of each sequence, and of equals the earliest."""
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
