"""Chooses among torch's attention kernels."""

from contextlib import AbstractContextManager, nullcontext

from torch.nn.attention import SDPBackend, sdpa_kernel

# In order of preference: a case that one kernel cannot serve goes to the next.
_KERNELS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "flash": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "math": [SDPBackend.MATH],
}


def attention_kernels(choice: str, *, lengths_vary: bool) -> AbstractContextManager[object]:
    """Must span the backward pass too, which may recompute attention."""
    if choice == "auto" and not lengths_vary:
        return nullcontext()
    # Torch may prefer cuDNN, which builds a new plan for every shape.
    return sdpa_kernel(_KERNELS.get(choice, _KERNELS["flash"]), set_priority=choice == "cudnn")
