"""The GPU's kernels in half precision, against plain formulas. MEGALITH_TEST_DEVICE=cpu tries the tests without one."""

import pytest
import torch

from megalith.models import linear_distillation, linear_log_probs
from megalith.models.ops.grouped_matmul import grouped_linear
from megalith.models.ops.logits import Softmax
from tests.gpu.test_parallel import ON_CPU, pytestmark  # noqa: F401
from tests.models.attention_cases import Case
from tests.models.test_vocabulary_loss import problem, teacher_for

DEVICE = "cpu" if ON_CPU else "cuda"
WIDE = (64, 64)
FLASH_CASES = {
    "two-sided-window": Case([[300], [1], [130]], window=65, widths=WIDE),
    "grouped-causal-window": Case([[200, 40], [90]], "documents", True, 50, heads=(4, 1), widths=(256, 256)),
    "narrow-values": Case([[150], [70]], causal=True, widths=(192, 128)),
    "shared-prefix": Case([[50, 30, 90], [2, 1, 1]], "branches", True, 70, widths=WIDE),
    "empty-sequences": Case([[70, 130], [0, 5], [3, 0]], "cross", widths=WIDE),
}
TRITON_CASES = {
    "trained-bias": Case([[70], [1], [130], [0]], bias="table", widths=WIDE, dropout=0.2),
    "causal-bias": Case([[70], [129]], causal=True, bias="table", heads=(4, 2), widths=(128, 128)),
    "alibi": Case([[66, 3], [140]], "documents", True, 20, "alibi", widths=(80, 80), dropout=0.1),
}
CASES = FLASH_CASES | TRITON_CASES


def assert_near(found, expected, tolerance):
    for one, other in zip(found, expected, strict=True):
        assert (one.float().cpu() - other.float().cpu()).norm() <= tolerance * other.float().norm().cpu()


@pytest.mark.parametrize("name", CASES)
def test_attention(name, monkeypatch):
    if not ON_CPU and torch.cuda.get_device_capability() >= (8, 0):
        monkeypatch.setattr("megalith.models.ops.attention.attend_in_rows", None)  # No case may be padded.
    CASES[name].assert_right(device=DEVICE, dtype=torch.float16, tolerance=5e-3)


@pytest.mark.parametrize("has_main_grad", [False, True])
def test_experts_gradients(has_main_grad):
    """Two of the experts are idle."""
    torch.manual_seed(0)
    torch.full((2**24,), torch.nan, device=DEVICE)  # What the allocator hands out next.
    owners = torch.tensor([1] * 300 + [3] * 9, device=DEVICE)
    rows, weight, direction = (
        torch.randn(shape, device=DEVICE).bfloat16() for shape in [(309, 264), (4, 136, 264), (309, 136)]
    )
    leaves = rows.requires_grad_(), weight.requires_grad_()
    expected = torch.autograd.grad(grouped_linear(*leaves, owners, reference=True), leaves, direction)
    if has_main_grad:
        weight.main_grad = torch.ones(weight.shape, device=DEVICE)
    grouped_linear(*leaves, owners).backward(direction)
    assert_near([rows.grad, weight.main_grad - 1 if has_main_grad else weight.grad], expected, 0.01)


@pytest.mark.parametrize("distils", [False, True])
def test_vocabulary_losses(distils):
    (operands, labels), teacher = problem(5000, 1001, 16), teacher_for(5000, 1001, 20.0)
    operands = [operand.detach().to(DEVICE, torch.bfloat16).requires_grad_() for operand in operands]
    teacher = teacher._make([*(part.to(DEVICE, torch.bfloat16) for part in teacher[:3]), *teacher[3:]])
    sides = []
    for reference in (False, True):
        arguments = *operands, labels.to(DEVICE), Softmax(cap=30.0, reference=reference)
        loss = (
            linear_distillation(*arguments, teacher)[0]
            if distils
            else linear_log_probs(*arguments).square().sum()
        )
        sides.append([loss, *torch.autograd.grad(loss, operands)])
    assert_near(*sides, 0.03)
