"""Lets a CPU take a GPU's paths, and stands in for NVIDIA Apex with the behaviour that its sources show."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

import torch
from torch import nn
from torch.nn import functional as F

from megalith.models.ops import devices
from megalith.train.preflight import settling


def allow_on_cpu(monkeypatch):
    monkeypatch.setattr(settling, "check_fast_paths", lambda *_: None)


def take_no_cpu_shortcuts(monkeypatch):
    """They read values, which costs a CPU nothing."""
    monkeypatch.setattr(devices, "is_free_to_read", lambda _: False)


class FusedLayerNorm(nn.Module):
    calls = 0

    def __init__(self, normalized_shape, eps=1e-5):
        super().__init__()
        self.shape, self.eps = normalized_shape, eps
        self.weight, self.bias = (nn.Parameter(torch.empty(normalized_shape)) for _ in range(2))

    def forward(self, x):
        FusedLayerNorm.calls += 1
        return F.layer_norm(x, self.shape, self.weight, self.bias, self.eps)


class FusedRMSNorm(FusedLayerNorm):
    def __init__(self, normalized_shape, eps=1e-5):
        super().__init__(normalized_shape, eps)
        del self.bias

    def forward(self, x):
        FusedLayerNorm.calls += 1
        return F.rms_norm(x, self.shape, self.weight, self.eps)


class FusedAdam(torch.optim.Optimizer):
    """The capturable form only."""

    calls = 0

    def __init__(self, params, *, betas, eps, capturable):
        assert capturable
        super().__init__(params, {"lr": torch.tensor(1e-3), "betas": betas, "eps": eps})
        self._dummy_overflow_buf = torch.zeros(1, dtype=torch.int)

    def step(self, *, grad_scaler):
        FusedAdam.calls += 1
        for group in self.param_groups:
            group["step"] += (self._dummy_overflow_buf != 1).int()
            self._dummy_overflow_buf.copy_(grad_scaler._check_inf_per_device(self)[torch.device("cpu")])
            if self._dummy_overflow_buf == 1:
                continue
            (first, second), step = group["betas"], group["step"].item()
            for weight in group["params"]:
                gradient, state = weight.grad / grad_scaler._get_scale_async(), self.state[weight]
                mean = state["exp_avg"].lerp_(gradient, 1 - first) / (1 - first**step)
                variance = state["exp_avg_sq"].lerp_(gradient**2, 1 - second) / (1 - second**step)
                weight -= group["lr"] * (
                    mean / (variance.sqrt() + group["eps"]) + group["weight_decay"] * weight
                )


def install_apex(monkeypatch):
    contents = {
        "apex": (),
        "amp_C": (),
        "fused_layer_norm_cuda": (),
        "apex.normalization": (FusedLayerNorm, FusedRMSNorm),
        "apex.optimizers": (FusedAdam,),
    }
    for name, classes in contents.items():
        module = ModuleType(name)
        vars(module).update({kind.__name__: kind for kind in classes}, __spec__=ModuleSpec(name, None))
        monkeypatch.setitem(sys.modules, name, module)
    allow_on_cpu(monkeypatch)
