"""Changes the number format of weights as they are read."""

from functools import partial
from typing import TYPE_CHECKING

from ..errors import ModelError
from .lazy import Tensors

if TYPE_CHECKING:
    import torch

# A router's bias moves in steps that half precision would round away. The second name is transformers'.
_ALWAYS_FP32 = ("choice_bias", "e_score_correction_bias")


def in_dtype(tensors: Tensors, dtype: "torch.dtype", *, rounds: bool = True) -> Tensors:
    """Returns the tensors in that dtype. Unless it `rounds`, one that would lose anything stays as it is."""
    return {
        name: tensor if name.endswith(_ALWAYS_FP32) else tensor.then(partial(_cast, name, dtype, rounds))
        for name, tensor in tensors.items()
    }


def _cast(name: str, dtype: "torch.dtype", rounds: bool, tensor: "torch.Tensor") -> "torch.Tensor":
    """Returns a float tensor in `dtype`. Without `rounds`, it is cast only if that is smaller and loses nothing."""
    if tensor.dtype == dtype or not tensor.is_floating_point():
        return tensor
    cast = tensor.to(dtype)
    if not rounds:
        return cast if dtype.itemsize < tensor.dtype.itemsize and cast.equal(tensor) else tensor
    if cast.isinf().any() and not tensor.isinf().any():
        raise ModelError(f"{name} has values that are too large for fp16; use bf16 or fp32")
    return cast
