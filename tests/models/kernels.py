"""Puts each of the kernels for spans to work on a CPU."""

import torch
from torch.nn import functional as F
from torch.nn.attention import flex_attention

from megalith.models.ops import varlen as spans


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
        assert starts.diff().max() <= longest and key_starts.diff().max() <= longest_key
    rows, columns = torch.arange(query.shape[0])[:, None], torch.arange(key.shape[0])
    visible = torch.bucketize(rows, starts, right=True) == torch.bucketize(columns, key_starts, right=True)
    visible = visible & (columns <= rows) if causal else visible
    if window_size_left is not None:
        visible = visible & (columns >= rows - window_size_left) & (columns <= rows + window_size_right)
    parts = (part.transpose(0, 1) for part in (query, key, value))
    return [
        F.scaled_dot_product_attention(*parts, visible, rate, scale=scale, enable_gqa=True).transpose(0, 1)
    ]


def allow_flex_on_cpu(monkeypatch):
    """Torch refuses gradients there for want of a kernel, but its reference implementation has them."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)


def stand_in_for_a_gpu(monkeypatch):
    allow_flex_on_cpu(monkeypatch)
    monkeypatch.setattr(spans, "has_fused_kernels", lambda _: True)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", flash_on_cpu)


def use(kernel, model, monkeypatch):
    """Returns a list that gets the kernel of each attention that runs, or "padded"."""
    if kernel == "loop":
        monkeypatch.setattr(spans, "_SCORES_PER_TURN", 0)
    elif kernel == "flex":
        allow_flex_on_cpu(monkeypatch)
        model.planner.flex = "always"
    elif kernel == "gpu":
        stand_in_for_a_gpu(monkeypatch)
        model.planner.flex, model.planner.loops = "for_bias", False
    used = []
    for name, module in model.named_modules():
        if name.endswith("span_product"):
            module.register_forward_pre_hook(lambda _, arguments: used.append(arguments[3].kernel))
        elif name.endswith("dot_product"):
            module.register_forward_pre_hook(lambda *_: used.append("padded"))
    return used
