"""Flat buffers give a plain model's gradients, at fixed addresses, and reduce them during the last backward pass."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule

from megalith.parallel import Axis, ParallelModel, SavedTensors, join_world, save_shards
from tests.parallel.test_model import part
from tests.ranks import on_ranks


class Block(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(5, 7), nn.ReLU(inplace=True), nn.Linear(7, 5))
        self.stack = nn.Parameter(
            torch.randn(3, 4, 5)
        )  # Two or four ranks shard it along its second dimension.

    def forward(self, x):
        return super().forward(x) + self.stack.mean((0, 1))


class Network(nn.Module):
    """Has a tied weight, sizes that no number of ranks divides, and a parameter that only some passes use."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(Block(), Block())
        self.embedding, self.head = nn.Embedding(31, 5), nn.Linear(5, 31)
        self.head.weight = self.embedding.weight
        self.optional = nn.Parameter(torch.ones(1))

    def forward(self, ids, uses_optional=True):
        x = self.blocks(self.embedding(ids))
        return self.head(x * self.optional if uses_optional else x).float().logsumexp(-1).sum()


def train_beside_a_plain_model(options):
    with join_world() as world:
        plain, model = Network(), Network()
        parallel = ParallelModel(model, world, blocks=model.blocks, find_unused=True, static=True, **options)
        assert parallel.is_static and not any(isinstance(module, FSDPModule) for module in model.modules())
        optimizer, addresses = torch.optim.SGD(parallel.parameters.values(), 0.01), set()
        model.head.register_forward_hook(lambda head, *_: addresses.add(head.weight.data_ptr()))
        for _ in range(3):
            plain.load_state_dict(parallel.state_dict())
            # Each pass of the reference rounds its gradients as the model's does, and they are summed in fp32.
            reference = copy.deepcopy(plain).to(options.get("weight_dtype"))
            expected = {name: torch.zeros_like(p) for name, p in plain.named_parameters()}
            for number, batch in enumerate(torch.randint(31, (2, world.size, 2, 3))):
                loss = model(batch[world.rank], uses_optional=world.rank == 0)
                optimizer.zero_grad()  # It must not disturb a step that is under way.
                parallel.before_backward(number == 1)
                loss.backward()
                for rank, ids in enumerate(batch):
                    reference.zero_grad()
                    reference(ids, uses_optional=rank == 0).backward()
                    for name, p in reference.named_parameters():
                        expected[name] += 0 if p.grad is None else p.grad
            norm, is_rounded = parallel.finish_backward(), "weight_dtype" in options
            assert norm.item() == pytest.approx(
                nn.utils.get_total_norm(expected.values()).item(), rel=5e-3 if is_rounded else 1e-5
            )
            before = {name: shard.tensor.clone() for name, shard in parallel.shards().items()}
            optimizer.step()
            for name, shard in parallel.shards().items():
                gradient, bound = (
                    parallel.gradients()[name],
                    expected[name].abs().max() * (2**-6 if is_rounded else 1e-5),
                )
                torch.testing.assert_close(gradient, part(expected[name], shard), rtol=0, atol=float(bound))
                torch.testing.assert_close(shard.tensor, before[name] - 0.01 * gradient)
            addresses.add(parallel.gradients()["head.bias"].data_ptr())
        assert len(addresses) == 2


HALF = {"weight_dtype": torch.bfloat16}


@pytest.mark.parametrize("options", [{}, HALF | {"sharding": "full"}])
def test_one_rank_gets_a_plain_models_gradients(options):
    train_beside_a_plain_model(options)


def each_way_to_reduce():
    for options in (
        {},
        HALF | {"reduce_dtype": torch.bfloat16},
        {"sharding": "optimizer"},
        HALF | {"sharding": "optimizer", "shard_ranks": 2, "reduce_dtype": torch.bfloat16},
    ):
        train_beside_a_plain_model(options)


def test_four_ranks_get_a_plain_models_gradients():
    on_ranks(each_way_to_reduce, 4)


def reductions_begun():
    """Returns how many reductions had begun when each backward pass reached the first block, and at the end."""
    with (
        join_world() as world,
        patch.object(Axis, "start_sum", autospec=True, side_effect=Axis.start_sum) as start,
    ):
        model, seen = Network(), []
        parallel = ParallelModel(model, world, blocks=model.blocks, **HALF)
        model.blocks[0].register_forward_hook(
            lambda _, __, x: x.register_hook(lambda _: seen.append(start.call_count)) and None
        )
        for is_last in (False, True):
            loss = model(torch.arange(4))
            parallel.before_backward(is_last)
            loss.backward()
        with pytest.raises(RuntimeError, match="after its bucket was reduced"):
            model(torch.arange(4)).backward()
        parallel.zero_gradients()
        assert parallel.finish_backward() == 0
        return [*seen[:2], start.call_count]


def test_only_the_last_backward_pass_reduces_and_it_does_not_wait_for_its_end():
    assert on_ranks(reductions_begun, 2) == [[0, 1, 3 + 3]] * 2


def constants_round_trip(folder):
    original = Network()
    original.blocks[0].bfloat16().float()  # The host need not keep these.
    names = [name for name, _ in original.named_parameters() if name.startswith("blocks")]
    for sharding in ("none", "optimizer", "full"):
        with join_world() as world:
            given, loaded = (copy.deepcopy(original).to(device) for device in ("cpu", "meta"))
            for model in (given, loaded):
                model.head.weight = model.embedding.weight
                model.blocks.requires_grad_(False)
                parallel = ParallelModel(
                    model, world, blocks=model.blocks, sharding=sharding, constants=names, **HALF
                )
                if model is loaded:
                    parallel.load_checkpoint(folder / f"{sharding}-True")
                shards = parallel.shards()
                save_shards(shards, saved := folder / f"{sharding}-{model is given}", world.everyone)
                assert {parallel.parameters[name].dtype for name in names} == {torch.bfloat16}
                assert shards["blocks.0.0.weight"].tensor.dtype == torch.bfloat16
                torch.testing.assert_close(
                    dict(SavedTensors(saved)), dict(original.named_parameters()), rtol=0, atol=0
                )
                torch.testing.assert_close(parallel.state_dict(), dict(original.state_dict()), rtol=0, atol=0)
                loss = model(torch.arange(4))
                loss.backward()
                assert (
                    loss == copy.deepcopy(original).bfloat16()(torch.arange(4))
                    and parallel.finish_backward() > 0
                )


def test_constants_are_held_in_half_precision_and_saved_exactly(tmp_path):
    on_ranks(constants_round_trip, 2, tmp_path)


def test_a_model_that_trains_nothing_has_no_masters():
    with join_world() as world:
        parallel = ParallelModel(Network().requires_grad_(False), world, **HALF)
        assert {shard.tensor.dtype for shard in parallel.shards().values()} == {torch.bfloat16}
        assert not parallel.gradients()


def test_a_weight_that_is_frozen_between_steps_gets_no_gradient():
    with join_world() as world:
        model = Network()
        parallel = ParallelModel(model, world, blocks=model.blocks, **HALF)
        for trains in (True, False, True):
            model.blocks[1].requires_grad_(trains)
            model(torch.arange(4)).backward()
            parallel.finish_backward()
            assert [bool(parallel.gradients()[f"blocks.{n}.2.weight"].any()) for n in (0, 1)] == [
                True,
                trains,
            ]


def test_compiled_blocks_add_to_the_gradients_with_two_passes_in_flight():
    found = []
    for compiles in (False, True):
        with join_world() as world:
            model = Network()
            parallel = ParallelModel(model, world, blocks=model.blocks, **HALF)
            for block in model.blocks if compiles else ():
                block.forward = torch.compile(block.forward, backend="aot_eager", fullgraph=True)
            with torch.autograd.graph.save_on_cpu():
                losses = [model(torch.arange(start, start + 4)) for start in (0, 9)]
            for loss in losses:
                loss.backward()
            parallel.finish_backward()
            found.append(parallel.gradients())
    assert found[0]["blocks.0.0.weight"].any()
    torch.testing.assert_close(*found, rtol=0, atol=0)
