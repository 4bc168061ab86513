"""The settings that reach inside our models: attention kernels, the loss's softmax, and the residual's type."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from megalith.models import flash_attention_3, has_flash_attention_3, use_references
from megalith.parallel import VocabularyShard
from megalith.train import torch_internals
from megalith.train.config.run import HardwareConfig
from megalith.train.interfaces.transform import Site, Transform
from megalith.train.model.specs.tensor_plan import vocabulary_head
from megalith.train.model.transforms.precision import weight_dtype

# In order of preference: a case that one kernel cannot serve goes to the next.
_KERNELS = {
    "cudnn": [SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "flash": [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH],
    "math": [SDPBackend.MATH],
}


class Kernels(Transform):
    """Applies a run's settings for attention, the loss and the residual stream to one of our models."""

    def __init__(self, hardware: HardwareConfig, lengths_vary: bool) -> None:
        self._hardware, self._lengths_vary = hardware, lengths_vary

    def before_split(self, site: Site) -> None:
        """Sets the residual stream's dtype, and tells the vocabulary head about its shard and its precision."""
        model, precision, hardware, tensor = (
            site.model,
            site.config.precision,
            self._hardware,
            site.world.tensor,
        )
        if (dtype := weight_dtype(precision)) and precision.fp32_residual:
            _keep_residual_in_fp32(model, dtype)
        self._model = model
        wants_flash_3 = hardware.attention == "auto" and not model.config.attention_dropout
        self._uses_flash_3 = wants_flash_3 and has_flash_attention_3(site.world.device)
        self._stacks = model.stacks() if site.config.parallel.pipeline > 1 else []
        for stack in model.stacks() if site.config.parallel.context > 1 else ():
            stack.selects_early = False
        if not hasattr(model, "token_head"):
            return
        head = model.get_submodule(vocabulary_head(model))
        head.softmax = head.softmax._replace(
            part=VocabularyShard(model.config.vocab_size, tensor) if tensor.size > 1 else None,
            in_fp32=not precision.half_softmax,
            compile_backend=hardware.compile_backend if hardware.compile else None,
        )

    def after_split(self, site: Site) -> None:
        if not self._hardware.compile:
            return
        # So that the first graph takes any length. This follows FSDP2's hook, which swaps in unmarked views.
        for block in site.layout.blocks:
            block.register_forward_pre_hook(partial(_mark_lengths, self._lengths_vary))

    @contextmanager
    def passes(self) -> Iterator[None]:
        """Chooses among torch's attention kernels, for the backward pass too."""
        choice = self._hardware.attention
        with ExitStack() as stack:
            if self._uses_flash_3:
                stack.enter_context(flash_attention_3())
            # Left to itself, torch may prefer cuDNN, which builds a new plan for every shape.
            if choice != "auto" or self._lengths_vary or self._uses_flash_3:
                kernels = _KERNELS.get(choice, _KERNELS["flash"])
                stack.enter_context(sdpa_kernel(kernels, set_priority=choice == "cudnn"))
            yield

    @contextmanager
    def plain(self) -> Iterator[None]:
        uses_flash_3, self._uses_flash_3 = self._uses_flash_3, False
        try:
            with use_references(self._model):
                yield
        finally:
            self._uses_flash_3 = uses_flash_3

    @contextmanager
    def inference(self) -> Iterator[None]:
        """Makes every block compute all its tokens, since a pipeline's ranks skip each other's blocks in inference."""
        early = [stack for stack in self._stacks if stack.selects_early]
        try:
            for stack in early:
                stack.selects_early = False
            yield
        finally:
            for stack in early:
                stack.selects_early = True


def _keep_residual_in_fp32(model: Any, dtype: torch.dtype) -> None:
    """Widens the stream where it begins, and narrows it again for each norm that reads it."""
    for stack in model.stacks():
        stack.enter.register_forward_hook(lambda _, __, x: x.float())
    for module in model.modules():
        if hasattr(module, "normalized_shape"):  # Torch's norms, and Apex's.
            module.register_forward_pre_hook(lambda _, args: args[0].to(dtype))
            module.register_forward_hook(lambda _, __, x: x.float())


def _mark_lengths(lengths_vary: bool, _: nn.Module, arguments: tuple[Any, ...]) -> None:
    """Marks the sizes that may change as dynamic. Rows of one length may still differ in their int32 boundaries."""
    for tensor in torch_internals.tensors_in(arguments):
        if lengths_vary or tensor.dtype == torch.int32:
            torch_internals.mark_dynamic(tensor, _length_dims(tensor))


def _length_dims(tensor: Tensor) -> list[int]:
    """Masks are [batch, heads, queries, keys] or [batch, length]; all else has a row for each token."""
    if tensor.dim() == 4:
        return [2, 3]
    return [1] if tensor.dtype == torch.bool else [0]
