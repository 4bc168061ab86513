"""What a GPU could do, which the MFU is a share of."""

import torch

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


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def peak_flops(device: torch.device, count: int = 1) -> float | None:
    """None for a card that is not known."""
    card = device_name(device)
    return next((count * peak * 1e12 for name, peak in _PEAKS.items() if name in card), None)
