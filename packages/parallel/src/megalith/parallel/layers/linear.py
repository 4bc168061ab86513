"""Linear layers whose backward pass does less waiting and copying than autograd's.

The input's gradient is summed over the tensor ranks while the weight's is computed. With half-precision weights,
that product is added straight to the step's fp32 sum.
"""

from collections.abc import Sequence
from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import is_parametrized

from megalith.parallel import torch_internals
from megalith.parallel.communication.collectives import Operation, exchange
from megalith.parallel.communication.world import Axis


class Projection(nn.Linear):
    """Made from an nn.Linear, in place, by `of`."""

    before: Operation | None
    """copy or gather_copy."""
    after: Operation | None
    """sum or sum_scatter. The bias is added after it."""
    axis: Axis
    accumulates: bool
    """Needs `mark_working_copies` on the unit of FSDP2 that holds it."""

    @classmethod
    def of(cls, layer: nn.Module) -> "Projection":
        if not isinstance(layer, cls):
            layer.__class__ = cls
            vars(layer).update(before=None, after=None, axis=Axis(), accumulates=False)
        return cast(Projection, layer)

    def forward(self, x: Tensor) -> Tensor:
        if self.after is None:
            return project(x, [self], self.before, self.axis)[0]
        y = exchange(project(x, [self], self.before, self.axis, with_bias=False)[0], self.after, self.axis)
        return y if self.bias is None else y + self.bias.to(y.dtype)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether all that it computes is known from its weight and bias."""
    has_usual_forward = type(module).forward in (nn.Linear.forward, Projection.forward)
    return has_usual_forward and "forward" not in vars(module) and not is_parametrized(module)


def project(
    x: Tensor, layers: Sequence[Any], before: Operation | None, axis: Axis, *, with_bias: bool = True
) -> Sequence[Tensor]:
    """Each plain linear layer's result for one input, which first passes through `before`."""
    device = x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    accumulates = x.requires_grad and all(
        getattr(layer, "accumulates", False) and layer.weight.dtype == dtype for layer in layers
    )
    weights = [layer.weight.to(dtype) for layer in layers]
    biases = [layer.bias.to(dtype) if with_bias and layer.bias is not None else None for layer in layers]
    if before is None and not accumulates:
        return [F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True)]
    return _Products.apply(x.to(dtype), before, axis, accumulates, *weights, *biases)


class _Products(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, before: Operation | None, axis: Axis, accumulates: bool, *parameters: Any
    ) -> tuple[Tensor, ...]:
        weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
        x = axis.stack(x).flatten(0, 1) if before == "gather_copy" else x
        ctx.before, ctx.axis, ctx.accumulates = before, axis, accumulates
        ctx.save_for_backward(x, *weights)
        return tuple(F.linear(x, weight, bias) for weight, bias in zip(weights, biases, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, *weights), needs, axis = ctx.saved_tensors, ctx.needs_input_grad[4:], ctx.axis
        errors, trained = [each.reshape(-1, each.shape[-1]) for each in gradients], [*needs[: len(weights)]]
        group = axis.group.group_name if ctx.before else None
        parts = axis.size if ctx.before == "gather_copy" else 1
        differentiate = _differentiate_in_graph if torch.compiler.is_compiling() else _differentiate
        of_input, *others = differentiate(x, errors, weights, trained, ctx.accumulates, group, parts)
        made = list(others)  # Torch 2.11's compiler takes a starred name for a tuple.
        of_weights = [made.pop(0) if is_trained and not ctx.accumulates else None for is_trained in trained]
        of_biases = [error.sum(0) if needs[len(weights) + n] else None for n, error in enumerate(errors)]
        return of_input, None, None, None, *of_weights, *of_biases


def _differentiate(
    x: Tensor,
    errors: list[Tensor],
    weights: list[Tensor],
    trained: list[bool],
    accumulates: bool,
    group: str | None,
    parts: int,
) -> list[Tensor]:
    """The input's gradient, summed over `group` and cut into `parts`; then any that are not accumulated."""
    of_input = errors[0] @ weights[0]
    for error, weight in zip(errors[1:], weights[1:], strict=True):
        of_input.addmm_(error, weight)
    of_input, rows, of_weights = of_input.view(x.shape), x.reshape(-1, x.shape[-1]), []
    if group is not None:
        of_input = torch_internals.start_sum(of_input, group, parts)
    for error, weight in compress(zip(errors, weights, strict=True), trained):
        if accumulates:
            _accumulate(weight, error, rows)
        else:
            of_weights.append(error.T @ rows)
    return [of_input if group is None else torch_internals.finish_sum(of_input), *of_weights]


# One operator, since Inductor would move the weights' products out from between the sum's start and its end.
_differentiate_in_graph = torch.library.custom_op(
    "megalith::linear_backward", _differentiate, mutates_args=()
)


@_differentiate_in_graph.register_fake
def _gradient_shapes(
    x: Tensor,
    errors: list[Tensor],
    weights: list[Tensor],
    trained: list[bool],
    accumulates: bool,
    group: str | None,
    parts: int,
) -> list[Tensor]:
    of_weights = (
        [] if accumulates else [weight.new_empty(weight.shape) for weight in compress(weights, trained)]
    )
    return [x.new_empty(x.shape[0] // parts, *x.shape[1:]), *of_weights]


def _accumulate(weight: Tensor, error: Tensor, rows: Tensor) -> None:
    """A step's first gradient goes where autograd would put it, and FSDP2 starts its sum from that."""
    total, parameter = torch_internals.accumulated_gradient(weight), torch_internals.working_copy(weight)
    if total is None:
        parameter.grad = error.T @ rows if parameter.grad is None else parameter.grad.addmm_(error.T, rows)
    else:
        add_weight_gradient(total, error, rows)


def add_weight_gradient(total: Tensor, error: Tensor, rows: Tensor, *, is_first: bool = False) -> None:
    """`total` may be wider than the factors. With `is_first`, it has their type and no values yet."""
    if total.dtype == rows.dtype:
        total.addmm_(error.T, rows, beta=0 if is_first else 1)
    elif total.is_cuda:
        torch.addmm(total, error.T, rows, out_dtype=total.dtype, out=total)
    else:
        total.add_(error.T @ rows)  # A CPU has no product with a wider result.
