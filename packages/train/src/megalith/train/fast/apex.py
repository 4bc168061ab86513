"""NVIDIA Apex's fused norms and optimizer, with the weights and moments that torch's would have."""

import importlib.util
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from megalith.train.optimizer import AdamW

HOW_TO_INSTALL = (
    "Clone https://github.com/NVIDIA/apex and run, inside it, "
    "APEX_CPP_EXT=1 APEX_CUDA_EXT=1 pip install -v --no-build-isolation . "
    "(the package named apex on PyPI is unrelated)"
)


def has_apex() -> bool:
    """With its CUDA extensions, which a plain install leaves out."""
    return all(importlib.util.find_spec(name) for name in ("apex", "amp_C", "fused_layer_norm_cuda"))


def use_apex_norms(model: nn.Module) -> None:
    """Each norm keeps its parameters, and so their names."""
    normalization = importlib.import_module("apex.normalization")
    for name, norm in list(model.named_modules()):
        if isinstance(norm, nn.LayerNorm | nn.RMSNorm):
            kind = (
                normalization.FusedLayerNorm if isinstance(norm, nn.LayerNorm) else normalization.FusedRMSNorm
            )
            fused = kind(norm.normalized_shape, norm.eps)
            for key, parameter in norm.named_parameters():
                setattr(fused, key, parameter)
            fused.forward = _in_weights_precision(fused)
            model.set_submodule(name, fused)


def _in_weights_precision(norm: Any) -> Any:
    """Under autocast Apex would narrow its input and its weights, where torch keeps fp32."""
    fused_forward = norm.forward

    def forward(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return fused_forward(x.to(norm.weight.dtype))

    return forward


class ApexAdamW(AdamW):
    """FusedAdam in its capturable form, which takes the scale and the skip from the device."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        config, self._updates = self._config, next(iter(self._steps.values())).int()[None]
        groups = [
            {"params": [self._weights[name].tensor for name in names], "weight_decay": weight_decay}
            for weight_decay, names in self._groups.items()
        ]
        self._fused = importlib.import_module("apex.optimizers").FusedAdam(
            groups, betas=(config.beta1, config.beta2), eps=config.epsilon, capturable=True
        )
        for name, shard in self._weights.items():
            self._fused.state[shard.tensor] = {
                "exp_avg": self._moment("mean", name),
                "exp_avg_sq": self._moment("variance", name),
            }

    def _update(self, gradients: Mapping[str, Tensor], lr: float, divisor: Tensor, skip: Tensor) -> None:
        for group, names in zip(self._fused.param_groups, self._groups.values(), strict=True):
            group["lr"].fill_(lr)
            # Apex counts by the previous step's overflow flag, so the count and the flag are set here.
            group["step"] = self._updates.clone()
            for weight, name in zip(group["params"], names, strict=True):
                weight.grad = gradients[name]
        self._fused._dummy_overflow_buf.zero_()
        self._fused.step(grad_scaler=_Scaler(divisor, skip))
        self._fused.zero_grad()
        self._updates += 1 - skip.int()


class _Scaler:
    """The two things that FusedAdam asks of torch's GradScaler."""

    def __init__(self, divisor: Tensor, skip: Tensor) -> None:
        self._divisor, self._skip = divisor, skip

    def _check_inf_per_device(self, _: object) -> dict[torch.device, Tensor]:
        return {self._skip.device: self._skip}

    def _get_scale_async(self) -> Tensor:
        return self._divisor
