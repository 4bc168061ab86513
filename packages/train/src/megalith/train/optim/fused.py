"""Finds the weights that are several matrices in one, from the modules that hold them."""

from torch import nn

_QKV, _KEY_VALUE = "qkv", "key_value"


def fused_rows(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """By parameter name, as `TrainedParameter.fused_rows`. It knows torch's attention and Megalith's."""
    found: dict[nn.Parameter, tuple[int, ...]] = {}
    for module in model.modules():
        if isinstance(module, nn.MultiheadAttention) and module.in_proj_weight is not None:
            found[module.in_proj_weight] = (module.embed_dim,) * 3
        elif type(module).__module__.startswith("megalith.models."):
            own = dict(module.named_parameters())
            if (weight := own.get(f"{_QKV}.weight")) is not None:
                heads, width = vars(module)["group_shape"]
                found[weight] = ((heads - 2) * width, width, width)
            if (weight := own.get(f"{_KEY_VALUE}.weight")) is not None:
                found[weight] = (vars(module)["width"],) * 2
    return {name: found[weight] for name, weight in model.named_parameters() if weight in found}
