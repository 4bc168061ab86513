"""Says how much state each optimizer keeps, for estimates of memory."""

import math
from collections.abc import Sequence

from megalith.train.config.optimizers import AdafactorConfig, MuonConfig, OptimizerConfig


def state_size(config: OptimizerConfig, role: str, shape: Sequence[int]) -> int:
    """Returns how many fp32 numbers are kept for one parameter. A plug-in is assumed to keep as many as AdamW."""
    size = math.prod(shape)
    if isinstance(config, AdafactorConfig):
        return (factors_length(shape) or size) + size * bool(config.beta1)
    return size if isinstance(config, MuonConfig) and role == "matrix" else 2 * size


def factors_length(shape: Sequence[int]) -> int:
    """Returns the number of Adafactor's factors: one for each row and each column of each matrix."""
    return math.prod(shape[:-2]) * sum(shape[-2:]) if len(shape) > 1 else 0
