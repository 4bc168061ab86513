import pytest
import torch
from torch import nn

from megalith.parallel import Replicas, join_world, launch, local_tensor


def make():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2)), torch.randn(8, 4)


def accumulated_gradients(weight_dtype=None):
    with join_world() as world:
        model, batch = make()
        replicas = Replicas(model, [model[0], model[2]], world, weight_dtype=weight_dtype)
        for index, rows in enumerate(batch[world.rank :: world.size].chunk(2)):
            replicas.reduce_in_next_backward(index == 1)
            output = model(rows)
            output.float().square().sum().backward()
        gradients = {name: local_tensor(p.grad).numpy() for name, p in replicas.parameters.items()}
        return gradients, replicas.gradient_norm().item(), output.dtype


def plain_gradients():
    model, batch = make()
    model(batch).square().sum().backward()
    return {name: p.grad.numpy() for name, p in model.named_parameters()}


def test_two_ranks_sum_to_one_process():
    expected = plain_gradients()
    for gradients, norm, _ in launch(accumulated_gradients, 2):
        torch.testing.assert_close(gradients, expected)
        assert norm == pytest.approx(sum((g**2).sum() for g in expected.values()) ** 0.5)


def test_half_weights_keep_fp32_gradients():
    gradients, _, dtype = accumulated_gradients(torch.bfloat16)
    assert dtype == torch.bfloat16
    torch.testing.assert_close(gradients, plain_gradients(), rtol=0.03, atol=0.03)
    assert not torch.distributed.is_initialized()


def test_the_plain_module_and_the_working_copies_follow_the_masters():
    with join_world() as world, torch.no_grad():
        model, batch = make()
        replicas = Replicas(model, [model[0], model[2]], world, weight_dtype=torch.bfloat16)
        assert model(batch).any()
        replicas.drop_working_copies()
        for parameter in replicas.parameters.values():
            local_tensor(parameter).zero_()
        assert not model(batch).any()
        assert not replicas.plain()(batch).any()
