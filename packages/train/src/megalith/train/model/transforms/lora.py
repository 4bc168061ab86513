"""LoRA: the model is frozen, and chosen linear layers compute Wx + (alpha / rank) BAx."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from megalith.models import ADAPTER_FACTORS, BY_VOCABULARY, Dropout, merge_adapters, named_parts
from megalith.parallel import Exchange, PartialGradients, Row, SharedDropout, Style
from megalith.train.config.lora import LoraConfig
from megalith.train.errors import TrainError
from megalith.train.interfaces.transform import Transform

_PRETRAINED_PARTS = ("embedding", "type_embedding", "encoder", "decoder", "token_head", "pooler")


class Lora(Transform):
    """Freezes the pretrained weights, and replaces the targeted linear layers with `AdaptedLinear`s."""

    def __init__(self, config: LoraConfig, seed: int) -> None:
        self._config, self._seed = config, seed

    def change(self, model: Any) -> None:
        for name, parameter in model.named_parameters():
            if stays_frozen(name) and not (self._config.embeddings and BY_VOCABULARY.fullmatch(name)):
                parameter.requires_grad_(False)
        targets = tuple(self._config.targets)
        chosen = [name for name, part in named_parts(model) if part.lora and part.lora.startswith(targets)]
        if not chosen:
            raise TrainError(
                "`lora.targets` names only the MLP, but this model has routed experts in its place, which stay "
                "frozen; add attention."
            )
        for name in chosen:
            seed = int.from_bytes(hashlib.blake2b(f"{self._seed}:{name}".encode(), digest_size=8).digest())
            model.set_submodule(name, AdaptedLinear(model.get_submodule(name), self._config, seed))

    def export(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return merge_adapters(weights, self._config.scale)


class AdaptedLinear(nn.Module):
    """Takes over a linear layer's parameters, under their names. It starts as that layer, since B is zero."""

    def __init__(self, layer: nn.Linear, config: LoraConfig, seed: int) -> None:
        super().__init__()
        self.weight, self.bias, self.scale = layer.weight, layer.bias, config.scale
        self.lora_a = nn.Parameter(_first_factor(config, layer.in_features, seed))
        self.lora_b = nn.Parameter(self.lora_a.new_zeros(layer.out_features, config.rank))
        self.dropout, self.dropout_on = Dropout(config.dropout), config.dropout_on if config.dropout else None
        self.product = nn.Identity()  # Where a layer that is split by input sums its parts.
        self.adds_bias_last = False
        self.faster_linear: Any = None  # `use_fast_cpu_linear` sets this.

    def forward(self, x: Tensor) -> Tensor:
        """Returns the frozen layer's output plus the adapter's. If the bias goes last, it follows `product`."""
        device = x.device.type
        x = x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
        bias = None if self.bias is None else self.bias.to(x.dtype)
        if not self.adds_bias_last:
            return self._project(x, bias)
        y = self.product(self._project(x, None))
        return y if bias is None else y + bias

    def _project(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """Returns the frozen layer's result plus the low-rank update, with dropout where it is set."""
        a, b = self.lora_a.to(x.dtype), self.lora_b.to(x.dtype) * self.scale
        if self.training and self.dropout_on == "output":
            return F.linear(x, self.weight, bias) + self.dropout(x @ a.T @ b.T)
        dropped = self.dropout(x) if self.training and self.dropout_on else None
        return _AdaptedProduct.apply(x, dropped, self.weight, bias, a, b, self.faster_linear)


def _first_factor(config: LoraConfig, width: int, seed: int) -> Tensor:
    """Returns the initial A, of [rank, width], which depends on the seed alone."""
    factor, generator = torch.empty(config.rank, width, device="cpu"), torch.Generator().manual_seed(seed)
    if config.init == "uniform":
        return factor.uniform_(-(width**-0.5), width**-0.5, generator=generator)
    deviation = 0.2 if config.init == "normal" else (2 / (config.rank + width)) ** 0.5
    return factor.normal_(std=deviation, generator=generator)


class _AdaptedProduct(torch.autograd.Function):
    """Computes Wx + BAx with additions in place, and saves no half-precision copy of the frozen matrix.

    `dropped` is x after dropout, if A is to see that in place of x.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        faster: Any,
    ) -> Tensor:
        ctx.drops, a_input = dropped is not None, x if dropped is None else dropped
        ctx.faster, low_rank = faster, a_input @ a.T
        ctx.save_for_backward(a_input, low_rank, weight, a, b)
        y = _frozen_product(x, weight, bias, faster)
        return y + low_rank @ b.T if torch.compiler.is_compiling() else y.addmm_(low_rank, b.T)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Returns the gradients of the input, its dropped-out copy, A and B. The frozen weight gets none."""
        a_input, low_rank, weight, a, b = ctx.saved_tensors
        grad_low_rank, grad_x, grad_dropped = grad_output @ b, None, None
        if ctx.needs_input_grad[0]:
            grad_x = _frozen_product(grad_output, weight.T, None, ctx.faster)
            if ctx.drops:
                grad_dropped = grad_low_rank @ a
            else:
                grad_x.addmm_(grad_low_rank, a)
        return grad_x, grad_dropped, None, None, grad_low_rank.T @ a_input, (low_rank.T @ grad_output).T, None


def _frozen_product(x: Tensor, weight: Tensor, bias: Tensor | None, faster: Any) -> Tensor:
    """Returns `F.linear` in the type of `x`, by the function that `faster` has for these tensors, if it has one."""
    if faster and (linear := faster(x, weight)):
        return linear(
            x.contiguous(), weight, bias
        ).detach()  # So that it is no view, and may be changed in place.
    return F.linear(x, weight.to(x.dtype), bias)


class _Adapted(Style):
    """Splits the factor on the layer's split side. Each rank has the other factor, and a part of its gradient."""

    def __init__(self, by_input: bool) -> None:
        self._by_input = by_input

    def split_dims(self) -> Mapping[str, int]:
        return {"weight": 1, "lora_a": 1} if self._by_input else {"lora_b": 0}

    def partial_gradients(self) -> tuple[str, ...]:
        return ("lora_b",) if self._by_input else ("lora_a",)

    def apply(self, module: Any, axis: Any) -> nn.Module:
        module.adds_bias_last = self._by_input
        return module


class _PartialFactors(Style):
    """Marks an unsplit adapted layer that sees only this rank's tokens, so its gradients are summed."""

    def partial_gradients(self) -> tuple[str, ...]:
        return "lora_a", "lora_b"


def with_adapted_layers(plan: Mapping[str, list[Style]], model: nn.Module) -> dict[str, list[Style]]:
    """Returns the tensor plan, which names plain linear layers in full, with the styles that adapted layers need."""
    changed = dict(plan)
    for name, styles in plan.items():
        if not isinstance(layer := model.get_submodule(name), AdaptedLinear):
            continue
        if not styles:  # Every rank computes the whole layer, and must get the same result.
            changed[f"{name}.dropout"] = [SharedDropout()]
        elif isinstance(styles[0], PartialGradients):
            changed[name] = [_PartialFactors()]
        elif isinstance(row := styles[0], Row):
            changed[name] = [_Adapted(by_input=True)]
            changed[f"{name}.product"] = [Exchange(after="sum_scatter" if row.sequence else "sum")]
            if layer.dropout_on == "output":  # The parts of one sum lose the same entries.
                changed[f"{name}.dropout"] = [SharedDropout()]
        else:
            changed[name] = [*styles, _Adapted(by_input=False)]
    return changed


def stays_frozen(name: str) -> bool:
    """Returns whether the parameter or buffer of that name belongs to the pretrained model, which LoRA freezes."""
    return name.partition(".")[0] in _PRETRAINED_PARTS and not name.endswith(ADAPTER_FACTORS)


def is_adapted(model: nn.Module) -> bool:
    """Returns whether a model has LoRA layers."""
    return any(isinstance(module, AdaptedLinear) for module in model.modules())
