"""A module that FSDP2 wraps gets its caller's own arguments. The rehearsal covers what FSDP2 does only on CUDA."""

import copy
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

from megalith.parallel import ParallelModel, join_world
from tests.parallel.test_model import part
from tests.ranks import on_ranks


@dataclass
class Stream:
    hidden: Tensor


class Extras(NamedTuple):
    scale: Tensor
    penalties: list


class Block(nn.Linear):
    """Takes its input from a container, and leaves its results in containers."""

    def forward(self, state, *, extras):
        hidden = super().forward(state["stream"].hidden).tanh() * extras.scale
        extras.penalties.append(hidden.square().sum())
        state["stream"].hidden = hidden
        return hidden


class Network(nn.ModuleList):
    def forward(self, state, scale):
        extras = Extras(scale, [])
        for block in self:
            block(state, extras=extras)
        return sum(extras.penalties)


def compare_with_a_plain_model(sharding):
    torch.manual_seed(0)
    plain = Network(Block(3, 3) for _ in range(3))
    wrapped, x, outcomes, reduced = copy.deepcopy(plain), torch.randn(2, 3), [], []
    with join_world() as world:
        parallel = ParallelModel(wrapped, world, blocks=wrapped, sharding=sharding)
        # The last block must still be reduced while the backward pass goes on, and not only at its end.
        wrapped[0].register_forward_hook(
            lambda _, __, hidden: (
                hidden.register_hook(lambda _: reduced.append([*parallel.gradients()])) and None
            )
        )
        for model in (plain, wrapped):
            leaf = torch.ones(3, requires_grad=True)
            state = {"stream": Stream(x), "leaves": [leaf]}
            loss = model(state, leaf)
            loss.backward()
            assert state["leaves"][0] is leaf
            outcomes.append([loss, state["stream"].hidden, leaf.grad])
        torch.testing.assert_close(*outcomes)
        shards = parallel.shards()
        expected = {name: world.size * part(p.grad, shards[name]) for name, p in plain.named_parameters()}
        torch.testing.assert_close(parallel.gradients(), expected)
        assert "2.weight" in reduced[0]


@pytest.mark.parametrize("sharding", ["gradients", "full"])
def test_what_a_block_writes_to_its_arguments_reaches_the_caller(sharding):
    on_ranks(compare_with_a_plain_model, 2, sharding)
