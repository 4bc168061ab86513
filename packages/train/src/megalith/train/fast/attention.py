"""Chooses among torch's attention kernels."""

from contextlib import AbstractContextManager, nullcontext

from torch.nn.attention import SDPBackend, sdpa_kernel

from megalith.models import Model

# In order of preference: a case that one kernel cannot serve goes to the next.
_KERNELS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "flash": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "math": [SDPBackend.MATH],
}


def allow_compiled_kernels(model: Model, choice: str) -> None:
    """For a model whose blocks are compiled."""
    model.planner.loops = False
    model.planner.flex = "always" if choice == "flex" else "for_bias" if choice == "auto" else "never"


def attention_kernels(choice: str, *, lengths_vary: bool) -> AbstractContextManager[object]:
    """Must span the backward pass too, which may recompute attention."""
    if choice == "auto" and not lengths_vary:
        return nullcontext()
    # Torch may prefer cuDNN, which builds a new plan for every shape.
    return sdpa_kernel(_KERNELS.get(choice, _KERNELS["flash"]), set_priority=choice == "cudnn")
