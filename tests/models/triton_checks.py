"""What test_triton_kernels.py runs in processes of their own."""

from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from megalith.models.ops import attention, devices
from megalith.models.ops import biased_attention_kernels as kernels
from megalith.models.ops import grouped_matmul_kernels as grouped
from megalith.models.ops.grouped_matmul import grouped_linear
from tests.models.attention_cases import Case
from tests.randomness import assert_independent_drops

# Lengths lie on both sides of a tile's edge.
CASES = [
    Case([[70], [1], [130], [64]], bias="table", widths=(16, 16)),
    Case([[70], [0], [129]], causal=True, bias="table", heads=(4, 2), widths=(24, 16)),
    Case([[66, 3], [140]], "documents", causal=True, window=20, bias="alibi"),
    Case([[200]], window=66, bias="alibi", heads=(2, 1)),
    Case([[50, 30, 90], [2, 1, 1]], "branches", causal=True, window=70, bias="table"),
]
# The least shared memory that a block may have, which is on consumer cards.
SHARED_BYTES = 99 * 1024


def take_the_triton_path():
    """Also makes any other path fail, and fills new tensors with NaN, so that what a kernel leaves out shows."""
    devices.has_flash = devices.has_triton = lambda _: True
    devices.FLASH_DTYPES = torch.float32, torch.float16
    attention.attend_in_rows = attention.attend_on_cpu = None

    def poisoned(tensor, *shape, new_empty=torch.Tensor.new_empty, **options):
        result = new_empty(tensor, *shape, **options)
        return result.fill_(torch.nan) if result.is_floating_point() else result

    return patch.object(torch.Tensor, "new_empty", poisoned)


def attention_values():
    with take_the_triton_path():
        for case in CASES:
            case.assert_right()
        CASES[1].assert_right(dtype=torch.float16, tolerance=3e-3)


def attention_dropout():
    with take_the_triton_path():
        Case([[70], [9]], causal=True, bias="table", widths=(64, 64), dropout=0.2).assert_right()
        case = Case([[120]], bias="table", widths=(128, 128), dropout=0.4)
        first, second = (
            case.revealed(lambda *parts, seed=seed: torch.manual_seed(seed) and case.attend(*parts)) * 120
            for seed in (1, 2)
        )
    assert_independent_drops(first.flatten(0, 1), case.dropout)
    assert abs(((first > 0) & (second > 0)).float().mean() - 0.6**2) < 0.02


def attention_operators():
    """The operators' declared shapes and gradients are what the compiler goes by."""
    take_the_triton_path()
    case = Case([[5], [3]], causal=True, bias="table", heads=(4, 2))
    leaves, layer = case.leaves(), attention.DotProductAttention(0.3, 0.0, causal=True)
    sides = []
    for attend in (layer, torch.compile(layer, backend="aot_eager", fullgraph=True, dynamic=True)):
        output = attend(*leaves[:3], case.sequences(leaves[3]))
        sides.append((output, *torch.autograd.grad(output.square().sum(), leaves)))
    torch.testing.assert_close(*sides)


def expert_gradients():
    """The experts have no rows, one row, and several tiles of rows."""
    torch.manual_seed(0)
    devices.has_triton, owners = lambda _: True, torch.tensor([1] + [2] * 150 + [4] * 64)
    rows, weight, direction = (
        torch.randn(215, 136).half(),
        torch.randn(6, 40, 136).half(),
        torch.randn(215, 40).half(),
    )
    weight.requires_grad_().main_grad = torch.ones(weight.shape)
    grouped_linear(rows, weight, owners).backward(direction)
    expected = 1 + torch.einsum("re,ro,ri->eoi", torch.eye(6)[owners], direction.float(), rows.float())
    assert weight.grad is None
    # Only an fp32 sum is this close.
    torch.testing.assert_close(weight.main_grad, expected, rtol=0, atol=1e-4)


def compile_for(architecture):
    half, single, starts = (
        torch.zeros(1, dtype=torch.bfloat16),
        torch.zeros(1),
        torch.zeros(2, dtype=torch.int32),
    )
    sizes = {"OUTPUTS": 1408, "INPUTS": 2048} | grouped.TILES
    compile_kernel(grouped.add_products, [single, half, half, starts], sizes, grouped.OPTIONS, architecture)
    for width, bias, causal, window, dropout in [
        (64, half.view(1, 1, 1, 1), False, 0, 0.1),
        (128, half.view(1, 1, 1, 1), True, 0, 0.1),
        (80, single, True, 256, 0.0),
    ]:
        part = half.new_zeros(4, 12, width)
        problem = kernels.Problem(
            part, part, part, bias, starts, starts, starts, 512, 0.5, causal, window, dropout
        )
        arguments, constants = problem.arguments()
        for kernel, own in [
            (kernels.forward, [half, single]),
            (kernels.backward_queries, [half, single, single, half, half, single]),
            (kernels.backward_keys, [half, single, single, half, half]),
        ]:
            compile_kernel(kernel, [*arguments, *own], constants, problem.options(), architecture)


def compile_kernel(kernel, arguments, constants, options, architecture):
    """As at a launch, pointers and integers are marked where they are multiples of 16."""
    types = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int32: "*i32", int: "i32", float: "fp32"}
    names = [name for name in kernel.arg_names if name not in constants]
    signature = {name: types[getattr(x, "dtype", type(x))] for name, x in zip(names, arguments, strict=True)}
    aligned = {
        (kernel.arg_names.index(name),): [["tt.divisibility", 16]]
        for name, x in zip(names, arguments, strict=True)
        if name != "longest" and (torch.is_tensor(x) or x % 16 == 0)
    }
    source = ASTSource(kernel, signature | dict.fromkeys(constants, "constexpr"), constants, aligned)
    compiled = triton.compile(source, GPUTarget("cuda", architecture, 32), options)
    assert "mma" in compiled.asm["ptx"], "the kernel does not use the tensor cores"
    assert architecture == 90 or compiled.metadata.shared <= SHARED_BYTES, compiled.metadata.shared
