"""Settles the number formats that follow from the run's dtype: that of the weights, and that of Muon's iteration."""

from typing import Any

from megalith.train.checkpoint.checkpoints import Checkpoint
from megalith.train.config.optimizers import MuonConfig
from megalith.train.config.run import RunConfig
from megalith.train.preflight.hardware import Devices


def number_formats(
    config: RunConfig, devices: Devices, resumed: Checkpoint | None
) -> dict[str, dict[str, Any]]:
    """Returns, by section, the values of the formats that the settings leave open. A resumed run keeps its own."""
    precision, optimizer, on_gpu = config.precision, config.optimizer, devices.kind == "cuda"
    saved, values = resumed.config if resumed else None, {}
    if precision.half_weights is None:
        # A user's own model may mix its weights with fp32 tensors, so it keeps autocast.
        suits = config.model is not None and precision.dtype != "fp32" and (on_gpu or precision.fp8)
        values["precision"] = {"half_weights": bool(saved["precision"]["half_weights"]) if saved else suits}
    if isinstance(optimizer, MuonConfig) and optimizer.iteration_dtype == "auto":
        # A CPU is very slow at fp16.
        dtype: Any = "fp32" if precision.dtype == "fp16" and not on_gpu else precision.dtype
        if saved and saved["precision"]["dtype"] == precision.dtype:
            dtype = saved["optimizer"].get("iteration_dtype", dtype)
        values["optimizer"] = {"iteration_dtype": dtype}
    return values
