"""Every place where this package does one thing on a GPU and another on a CPU."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.linalg import vector_norm

from megalith.parallel.torch_internals import scaled_mm

_NORM_ROW = 4096


def backend_for(device: torch.device) -> str:
    """Returns the name of the process-group back end for a device."""
    return "nccl" if device.type == "cuda" else "gloo"


def usable_gpus(device_type: str, indices: Sequence[int] | None) -> Sequence[int]:
    """Returns the indices of the GPUs that this process may use: `indices`, or all that it sees, or none on a CPU."""
    return (indices or range(torch.cuda.device_count())) if device_type == "cuda" else ()


def select_device(gpus: Sequence[int], local_rank: int) -> torch.device:
    """Makes this rank's GPU the current one and returns it. Without `gpus`, it returns the CPU."""
    if not gpus:
        return torch.device("cpu")
    device = torch.device("cuda", gpus[local_rank % len(gpus)])
    torch.cuda.set_device(device)
    return device


def gpu_id(index: int) -> str:
    """Returns an identifier of a GPU that is the same in every process, whichever GPUs are hidden from it."""
    return str(torch.cuda.get_device_properties(index).uuid)


def host_buffer_like(tensor: Tensor) -> Tensor:
    """Returns uninitialised host memory to which the tensor can be copied without a wait."""
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to `total`, whose dtype may be wider than theirs."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.add_(left @ right)  # A CPU has no product with a wider result.


def add_rows(total: Tensor, indices: Tensor, rows: Tensor) -> None:
    """Adds each of `rows` to the row of `total` that `indices` names, in an order that is the same in every run."""
    if total.is_cuda:
        total.index_put_((indices,), rows, accumulate=True)
    else:
        total.index_add_(0, indices, rows)


def fp8_product(x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, fast: bool) -> Tensor:
    """Returns `(x * x_scales) @ (weight * weight_scales).T` in bf16.

    `x` is [rows, in] and `weight` is [out, in], both contiguous and in FP8. The scales are fp32 powers of two, one for
    each row: [rows, 1] and [out, 1]. `fast` lets the tensor cores keep fewer bits of the running sum.
    """
    if x.is_cuda:
        return scaled_mm(x, weight.T, x_scales, weight_scales.T, fast)
    # bf16 holds an FP8 number times a power of two exactly, so this emulation multiplies the same values.
    return (x.bfloat16() * x_scales.bfloat16()) @ (weight.bfloat16() * weight_scales.bfloat16()).T


def squared_norm(tensors: list[Tensor]) -> Tensor:
    """Returns the sum of the squares of all the tensors' entries, as an fp64 scalar."""
    if tensors[0].is_cuda:
        return nn.utils.get_total_norm(tensors).double().square()
    return torch.stack([_norm_by_rows(tensor.reshape(-1)) for tensor in tensors]).double().square().sum()


def _norm_by_rows(flat: Tensor) -> Tensor:
    """Returns a vector's L2 norm from those of short pieces.

    A CPU keeps a running sum in fp32, which would drop an embedding's many small squares after its few large ones.
    """
    if len(flat) <= _NORM_ROW:
        return vector_norm(flat)
    rows, rest = flat.tensor_split([len(flat) - len(flat) % _NORM_ROW])
    parts = torch.cat([vector_norm(rows.view(-1, _NORM_ROW), dim=1), vector_norm(rest)[None]])
    return vector_norm(parts.double()).to(flat.dtype)
