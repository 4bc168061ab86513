import torch
from torch.nn import functional as F

from megalith.models.ops.activations import gelu_tanh


def test_the_cpus_gelu_and_its_slope_equal_torchs_in_fp64():
    x = torch.cat([torch.linspace(-12, 12, 4801), torch.tensor([-1e10, -1e4, -1e-30, 1e-30, 1e4, 1e10])])
    ours, exact = x.clone().requires_grad_(), x.double().requires_grad_()
    values, expected = gelu_tanh(ours), F.gelu(exact, approximate="tanh")
    values.backward(torch.full_like(x, 3))
    expected.backward(torch.full_like(exact, 3))
    torch.testing.assert_close(values.double(), expected, rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(ours.grad.double(), exact.grad, rtol=2e-6, atol=1e-6)
    assert torch.equal(ours, x)
