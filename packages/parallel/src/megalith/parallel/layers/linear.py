"""A linear layer with its own backward pass, for tensor parallelism, half-precision weights and FP8.

The input's gradient is summed over the tensor ranks while the weight's gradient is computed. With half-precision
weights, that product is added straight to the weight's fp32 `main_grad`.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import is_parametrized

from megalith.parallel import devices, torch_internals
from megalith.parallel.communication.collectives import Operation, exchange
from megalith.parallel.communication.world import Axis
from megalith.parallel.layers.fp8 import Fp8Weight, fp8_linear, quantize_rows, quantize_weight


class ParallelLinear(nn.Linear):
    """Takes the place of an nn.Linear, and shares its parameters and hooks. `of` makes one."""

    def __init__(self, layer: nn.Module) -> None:
        nn.Module.__init__(self)
        vars(self).update(vars(layer))
        self.before: Operation | None = None
        """The collective that the input passes through: copy or gather_copy."""
        self.after: Operation | None = None
        """The collective that the product passes through before the bias is added: sum or sum_scatter."""
        self.axis = Axis()
        self.accumulates = False
        """Whether the backward pass adds the weight's gradient to `weight.main_grad` itself."""
        self.uses_fp8 = False
        """Whether the forward product and the input's gradient are computed in FP8, where they would be in bf16."""
        self.fp8_weight: Fp8Weight | None = None
        """The weight in FP8, if something keeps that up to date. Otherwise each forward pass casts it."""

    @classmethod
    def of(cls, layer: nn.Module) -> "ParallelLinear":
        """Returns the layer itself if it is of this class, and otherwise a replacement for it."""
        return layer if isinstance(layer, cls) else cls(layer)

    def forward(self, x: Tensor) -> Tensor:
        if self.after is None:
            return project(x, [self], self.before, self.axis)[0]
        y = exchange(project(x, [self], self.before, self.axis, with_bias=False)[0], self.after, self.axis)
        return y if self.bias is None else y + self.bias.to(y.dtype)


def is_plain_linear(module: nn.Module) -> bool:
    """Returns whether a module computes nothing but `x @ weight.T + bias`."""
    has_usual_forward = type(module).forward in (nn.Linear.forward, ParallelLinear.forward)
    return has_usual_forward and "forward" not in vars(module) and not is_parametrized(module)


class _Call(NamedTuple):
    """Holds the arguments of `_Products` that are not differentiated."""

    before: Operation | None
    axis: Axis
    main_grads: list[Tensor | None]
    fp8_weights: list[Fp8Weight | None]


def project(
    x: Tensor, layers: Sequence[Any], before: Operation | None, axis: Axis, *, with_bias: bool = True
) -> Sequence[Tensor]:
    """Returns each plain linear layer's result for one input of [..., in], which first passes through `before`."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    weights, biases, call = [], [], _Call(before, axis, [], [])
    is_plain = before is None
    for layer in layers:
        weight, bias, is_ours = layer.weight, layer.bias, isinstance(layer, ParallelLinear)
        accumulates = is_ours and layer.accumulates and torch.is_grad_enabled()
        uses_fp8 = is_ours and layer.uses_fp8 and dtype == torch.bfloat16
        is_plain = is_plain and not (accumulates or uses_fp8)
        weights.append(_cast(weight, dtype))
        biases.append(_cast(bias, dtype) if with_bias and bias is not None else None)
        call.main_grads.append(getattr(weight, "main_grad", None) if accumulates else None)
        call.fp8_weights.append(_fp8_weight(layer, weights[-1]) if uses_fp8 else None)
    if is_plain:
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    if x.dim() == 2:
        return _Products.apply(call, _cast(x, dtype), *weights, *biases)
    results = _Products.apply(call, _cast(x, dtype).reshape(-1, x.shape[-1]), *weights, *biases)
    leading = [*x.shape[:-1]]
    if before == "gather_copy":
        leading[0] *= axis.size
    return [y.view(*leading, y.shape[1]) for y in results]


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # The test is faster than an idle `to`.


def _fp8_weight(layer: ParallelLinear, weight: Tensor) -> Fp8Weight:
    return quantize_weight(weight) if layer.fp8_weight is None else layer.fp8_weight


class _Products(torch.autograd.Function):
    """Multiplies [rows, in] by several weights. Its tensors are the input, all the weights, and all the biases."""

    # Torch 2.11's compiler leaves `ctx` out of a call that has as many arguments as this has parameters, so every
    # call must have more.
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Any) -> tuple[Tensor, ...]:
        """Returns `x` times each weight, plus its bias. With sequence parallelism, `x` is all-gathered first."""
        count = len(tensors) // 2
        x, weights, biases = tensors[0], tensors[1 : 1 + count], tensors[1 + count :]
        x = call.axis.stack(x).flatten(0, 1) if call.before == "gather_copy" else x
        # Its tensors are not among the saved ones, which may be offloaded and must not change before backward.
        ctx.call = call
        ctx.save_for_backward(x, *weights)
        results, quantized = [], None
        for weight, bias, fp8 in zip(weights, biases, call.fp8_weights, strict=True):
            if fp8 is None:
                results.append(F.linear(x, weight, bias))
                continue
            quantized = quantize_rows(x) if quantized is None else quantized
            y = fp8_linear(quantized, fp8.forward, weight.shape[0], is_forward=True)
            results.append(y if bias is None else y + bias)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        """Returns the gradients, and overlaps the input gradient's reduction with computing the weights'.

        The gradient of a weight that has a `main_grad` is added to that, and is not returned.
        """
        (x, *weights), call, needs = ctx.saved_tensors, ctx.call, ctx.needs_input_grad
        grad_input = _input_gradient(grad_outputs, weights, call.fp8_weights) if needs[1] else None
        grad_weights, grad_biases, adds, factors = [], [], [], []
        targets: list[Any] = []
        for number, weight in enumerate(weights):
            grad_output, main_grad, is_trained = (
                grad_outputs[number],
                call.main_grads[number],
                needs[2 + number],
            )
            grad_weights.append(weight.new_empty(weight.shape) if is_trained and main_grad is None else None)
            grad_biases.append(grad_output.sum(0) if needs[2 + len(weights) + number] else None)
            if is_trained:
                targets.append(grad_weights[-1] if main_grad is None else main_grad)
                adds.append(main_grad is not None)
                factors.append(grad_output)
        is_compiling = torch.compiler.is_compiling()
        if grad_input is not None and call.before is not None:
            parts = call.axis.size if call.before == "gather_copy" else 1
            overlap = _sum_meanwhile_op if is_compiling else _sum_meanwhile
            share = overlap(grad_input, call.axis.group.group_name, parts, targets, adds, factors, x)
            grad_input = share if parts > 1 else grad_input
        elif targets:
            (_weight_gradients_op if is_compiling else _weight_gradients)(targets, adds, factors, x)
        return None, grad_input, *grad_weights, *grad_biases


def _input_gradient(
    grad_outputs: Sequence[Tensor], weights: Sequence[Tensor], fp8_weights: Sequence[Fp8Weight | None]
) -> Tensor:
    """Returns the sum of `grad_output @ weight` over the layers, as [rows, in]."""
    total: Any = None
    for grad_output, weight, fp8 in zip(grad_outputs, weights, fp8_weights, strict=True):
        if fp8 is None:
            total = grad_output @ weight if total is None else total.addmm_(grad_output, weight)
        else:
            part = fp8_linear(quantize_rows(grad_output), fp8.backward, weight.shape[1], is_forward=False)
            total = part if total is None else total + part
    return total


def _weight_gradients(targets: list[Tensor], adds: list[bool], grad_outputs: list[Tensor], x: Tensor) -> None:
    """Writes `grad_output.T @ x` to each target, or adds it where `adds` says so."""
    for target, is_added, grad_output in zip(targets, adds, grad_outputs, strict=True):
        if is_added:
            devices.add_product(target, grad_output.T, x)
        else:
            torch.mm(grad_output.T, x, out=target)


def _sum_meanwhile(
    grad_input: Tensor,
    group: str,
    parts: int,
    targets: list[Tensor],
    adds: list[bool],
    grad_outputs: list[Tensor],
    x: Tensor,
) -> Tensor:
    """Runs `_weight_gradients` while `grad_input` is summed over the process group of that name.

    With one part, the sum is left in `grad_input`. With more, it returns this rank's rows of the sum.
    """
    started = torch_internals.start_sum(grad_input, group, parts)
    _weight_gradients(targets, adds, grad_outputs, x)
    total = torch_internals.finish_sum(started)
    return total if parts > 1 else total.new_empty(0)


# The compiler cannot trace a product that adds to a wider tensor.
_weight_gradients_op = torch.library.custom_op(
    "megalith::weight_gradients", _weight_gradients, mutates_args=("targets",)
)
# This is one operator, since Inductor would move the products out from between the sum's start and its end.
_sum_meanwhile_op = torch.library.custom_op(
    "megalith::weight_gradients_during_sum", _sum_meanwhile, mutates_args=("grad_input", "targets")
)


@_sum_meanwhile_op.register_fake
def _share_shape(grad_input: Tensor, group: str, parts: int, *_: Any) -> Tensor:
    shape = (grad_input.shape[0] // parts, *grad_input.shape[1:]) if parts > 1 else (0,)
    return grad_input.new_empty(shape)
