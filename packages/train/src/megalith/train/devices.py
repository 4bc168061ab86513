"""Everything that training does differently on a GPU and on a CPU, apart from recording CUDA graphs.

`preflight.hardware` chooses the devices. The functions here take the device that a rank was given.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from megalith.train.torch_internals import map_tensors

# Dense half-precision TFLOP/s with fp32 accumulation, from the data sheets. The first name that fits counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "A100": 312,
    "L40S": 362,
    "V100-SXM": 125,
}


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if is_gpu(device) else "CPU"


def peak_flops(device: torch.device, count: int = 1) -> float | None:
    """Returns the half-precision FLOP/s of `count` such cards, of which MFU is a share; None for an unknown card."""
    card = device_name(device)
    return next((count * peak * 1e12 for name, peak in _PEAKS.items() if name in card), None)


def groups_products_on_device(device: torch.device, dtype: str) -> bool:
    """Returns whether the experts' products take one kernel. Otherwise torch loops, and reads the sizes on the host."""
    return is_gpu(device) and dtype == "bf16" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def use_in_this_thread(device: torch.device) -> None:
    """Makes a GPU the calling thread's own. A new thread starts on GPU 0, and would create a context there."""
    if is_gpu(device):
        torch.cuda.set_device(device)


def seed_device(device: torch.device, seed: int) -> None:
    """Seeds a GPU's own generator. A CPU has none besides torch's default one."""
    if is_gpu(device):
        torch.cuda.default_generators[device.index].manual_seed(seed)


def keeping_generators(device: torch.device) -> AbstractContextManager[object]:
    """Returns a context that restores torch's generators for the host and for this device."""
    return torch.random.fork_rng([device] if is_gpu(device) else [])


def pinned_for(device: torch.device, nest: Any) -> Any:
    """Returns the nest with its tensors in page-locked memory if they are to be copied to a GPU."""
    return map_tensors(Tensor.pin_memory, nest) if is_gpu(device) else nest


def upload(numbers: Sequence[float], device: torch.device) -> Tensor:
    """Returns the numbers as an fp64 tensor on the device, without waiting for the work that is queued there."""
    return pinned_for(device, torch.tensor(numbers, dtype=torch.float64)).to(device, non_blocking=True)


class Download:
    """Copies tensors to the host once the work that is already queued on their device is done."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._shapes = [tensor.shape for tensor in tensors]
        flat = torch.cat([tensor.double().flatten() for tensor in tensors])
        self._values = flat.to("cpu", non_blocking=True)
        self._copied = torch.cuda.Event() if is_gpu(flat.device) else None
        if self._copied is not None:
            self._copied.record()

    def wait(self) -> list[Tensor]:
        """Returns the tensors in fp64. It does not wait for work that was queued after the copy."""
        if self._copied is not None:
            self._copied.synchronize()
        parts = self._values.split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]
