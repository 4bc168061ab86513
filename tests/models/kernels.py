"""Puts each of the attention kernels to work on a CPU."""

from functools import partial

import torch
from torch.nn import functional as F

from megalith.models.ops import attention, cpu_attention, devices

_FUNCTIONS = [
    ("padded", attention, "attend_in_rows"),
    ("padded", cpu_attention, "attend_in_rows"),
    ("loop", cpu_attention, "_attend_one_by_one"),
    ("flash", attention, "flash_attention"),
]
COUNTS_FLASH_CALLS = {torch.ops.aten._flash_attention_forward: lambda *_, **__: 1}


def flash_on_cpu(
    query,
    key,
    value,
    starts,
    key_starts,
    longest,
    longest_key,
    rate,
    causal,
    debug,
    *,
    scale,
    window_size_left=None,
    window_size_right=None,
):
    """What torch's variable-length kernel is documented to compute, in a form that compiles."""
    assert starts.dtype == key_starts.dtype == torch.int32
    if not torch.compiler.is_compiling():
        # As an operator, so that a stand-in for a CUDA graph can record it.
        torch._assert_async((starts.diff().max() <= longest) & (key_starts.diff().max() <= longest_key))
    rows, columns = torch.arange(query.shape[0])[:, None], torch.arange(key.shape[0])
    runs = torch.bucketize(rows, starts, right=True)
    visible = runs == torch.bucketize(columns, key_starts, right=True)
    # Masks are aligned at the ends of the runs.
    offsets = (columns - key_starts[runs]) - (rows - starts[runs])
    visible = visible & (offsets <= 0) if causal else visible
    if window_size_left is not None:
        visible = visible & (offsets >= -window_size_left) & (offsets <= window_size_right)
    parts = (part.transpose(0, 1) for part in (query, key, value))
    return [
        F.scaled_dot_product_attention(*parts, visible, rate, scale=scale, enable_gqa=True).transpose(0, 1)
    ]


def stand_in_for_flash(monkeypatch):
    """Makes a CPU take a GPU's paths, in any dtype. A position bias is still padded, for want of Triton."""
    monkeypatch.setattr(devices, "has_flash", lambda _: True)
    monkeypatch.setattr(devices, "FLASH_DTYPES", (torch.float32, *devices.FLASH_DTYPES))
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_on_cpu)


def use(kernel, monkeypatch):
    """Asks for "loop", "flash" or no particular kernel. Returns a list that gets the kernel of each attention."""
    if kernel == "loop":
        monkeypatch.setattr(cpu_attention, "_SCORES_PER_TURN", 0)
    elif kernel == "flash":
        stand_in_for_flash(monkeypatch)
    used = []

    def noted(name, attend, *arguments):
        used.append(name)
        return attend(*arguments)

    for name, module, function in _FUNCTIONS:
        monkeypatch.setattr(module, function, partial(noted, name, getattr(module, function)))
    return used
