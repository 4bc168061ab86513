"""Chooses among torch's attention kernels."""

from contextlib import AbstractContextManager, nullcontext

from torch.nn.attention import SDPBackend, sdpa_kernel

from megalith.models import Model
from megalith.train.config.run import HardwareConfig

# Any other would run FlexAttention's reference, which scores every pair of tokens.
_FLEX_BACKEND = "inductor"

# In order of preference: a case that one kernel cannot serve goes to the next.
_KERNELS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "flash": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "math": [SDPBackend.MATH],
}


def allows_flex(hardware: HardwareConfig) -> bool:
    is_compiled = hardware.compile is not False and hardware.compile_backend == _FLEX_BACKEND
    return is_compiled and hardware.attention in ("auto", "flex")


def allow_compiled_kernels(model: Model, hardware: HardwareConfig) -> None:
    """For a model whose blocks are compiled."""
    model.planner.loops = False
    if allows_flex(hardware):
        model.planner.flex = "always" if hardware.attention == "flex" else "for_bias"


def attention_kernels(choice: str, *, lengths_vary: bool) -> AbstractContextManager[object]:
    """Must span the backward pass too, which may recompute attention."""
    if choice == "auto" and not lengths_vary:
        return nullcontext()
    # Torch may prefer cuDNN, which builds a new plan for every shape.
    return sdpa_kernel(_KERNELS.get(choice, _KERNELS["flash"]), set_priority=choice == "cudnn")
