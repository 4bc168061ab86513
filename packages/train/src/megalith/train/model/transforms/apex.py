"""Replaces torch's norms with NVIDIA Apex's fused ones."""

import importlib.util
from typing import Any

import torch
from torch import Tensor, nn

from megalith.train.interfaces.transform import Site, Transform

HOW_TO_INSTALL = (
    "Clone https://github.com/NVIDIA/apex and run, inside it, "
    "APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install -v --no-build-isolation . "
    "(the package named apex on PyPI is unrelated)"
)


def has_apex() -> bool:
    """Returns whether Apex is installed with its CUDA extensions, which a plain install leaves out."""
    return all(importlib.util.find_spec(name) for name in ("apex", "amp_C", "fused_layer_norm_cuda"))


class ApexNorms(Transform):
    """Replaces each LayerNorm and RMSNorm with Apex's, which takes over its parameters under their names."""

    def before_split(self, site: Site) -> None:
        apex = importlib.import_module("apex.normalization")
        kinds = {nn.LayerNorm: apex.FusedLayerNorm, nn.RMSNorm: apex.FusedRMSNorm}
        for name, norm in list(site.model.named_modules()):
            if type(norm) in kinds and norm.weight is not None and getattr(norm, "bias", True) is not None:
                fused = kinds[type(norm)](norm.normalized_shape, norm.eps)
                for key, parameter in norm.named_parameters():
                    setattr(fused, key, parameter)
                fused.forward = _in_weights_precision(fused)
                site.model.set_submodule(name, fused)


def _in_weights_precision(norm: Any) -> Any:
    """Returns the norm's forward without autocast, under which Apex would not keep fp32 as torch does."""
    fused_forward = norm.forward

    def forward(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return fused_forward(x.to(norm.weight.dtype))

    return forward
