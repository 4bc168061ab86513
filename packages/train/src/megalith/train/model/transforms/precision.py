"""Applies the run's number formats to its forward and backward passes."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

from megalith.train.config.optimization import PrecisionConfig
from megalith.train.interfaces.transform import Site, Transform

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def weight_dtype(config: PrecisionConfig) -> torch.dtype | None:
    """Returns the dtype of the half-precision weights, or None if the model computes with its fp32 weights."""
    return DTYPES[config.dtype] if config.half_weights and config.dtype != "fp32" else None


def residual_dtype(config: PrecisionConfig) -> torch.dtype:
    """Returns the dtype of the hidden states between the blocks."""
    return torch.float32 if config.fp32_residual else weight_dtype(config) or torch.float32


class Precision(Transform):
    """Turns on TF32, and autocast unless the weights and the residual stream are both in half precision."""

    def __init__(self, config: PrecisionConfig, needs_autocast: bool) -> None:
        self._config = config
        self._autocasts = config.dtype != "fp32" and (
            needs_autocast or residual_dtype(config) == torch.float32
        )

    def before_split(self, site: Site) -> None:
        self._device_type = site.world.device.type

    @contextmanager
    def passes(self) -> Iterator[None]:
        if not self._config.tf32:
            yield
            return
        before = torch.get_float32_matmul_precision()
        torch.set_float32_matmul_precision("high")
        try:
            yield
        finally:
            torch.set_float32_matmul_precision(before)

    def forward(self, micro_batch: int) -> AbstractContextManager[object]:
        dtype = DTYPES[self._config.dtype] if self._autocasts else None
        return torch.autocast(self._device_type, dtype, enabled=self._autocasts)

    @contextmanager
    def inference(self) -> Iterator[None]:
        with self.passes(), self.forward(0):
            yield
