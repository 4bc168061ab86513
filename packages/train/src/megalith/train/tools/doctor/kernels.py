"""Tries each attention kernel against the plain formula."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

_Attention = Callable[[Tensor, Tensor, Tensor], Tensor]

_BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
_SHAPE = (1, 2, 128, 64)

WRONG = "gives wrong values"


def try_attention(device: torch.device, dtype: torch.dtype, compiles: bool) -> dict[str, str | None]:
    """Runs each attention kernel, and returns by its name what is wrong with it, or None."""
    on_gpu = device.type == "cuda"
    names = _BACKENDS if on_gpu else ("flash", "math")
    kernels: dict[str, _Attention] = {name: partial(_with_backend, _BACKENDS[name]) for name in names}
    if on_gpu and compiles:
        kernels["compiled"] = torch.compile(_formula)
    inputs = torch.randn(3, *_SHAPE, generator=torch.Generator().manual_seed(0))
    expected = _formula(*inputs)
    return {name: _problem(kernel, inputs.to(device, dtype), expected) for name, kernel in kernels.items()}


def _formula(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Returns attention by its formula. Compiling it shows whether Triton can build and run kernels."""
    return (query @ key.mT / _SHAPE[-1] ** 0.5).softmax(-1) @ value


def _with_backend(backend: SDPBackend, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    with sdpa_kernel(backend):
        return F.scaled_dot_product_attention(query, key, value)


def _problem(kernel: _Attention, inputs: Tensor, expected: Tensor) -> str | None:
    """Returns the kernel's error message, or `WRONG` if its result differs, or None if it works."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Torch lists why each other kernel was not used.
            result = kernel(*inputs).float().cpu()
    except Exception as error:
        return str(error).strip().partition("\n")[0][:200] or type(error).__name__
    return None if torch.allclose(result, expected, atol=0.05) else WRONG
