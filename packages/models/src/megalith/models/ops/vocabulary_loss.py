"""The vocabulary projection joined with its loss, a chunk of rows at a time, so that the full logits never exist.

Every function takes `hidden` [rows, width], `weight` [vocabulary, width], `bias` [vocabulary] or None, and `labels`
[rows], of which -1 counts for nothing. Results are in fp32. Where `softmax.part` says that the vocabulary is split,
`weight` and `bias` are this rank's part, all its ranks must call, and the caller sums the gradient of `hidden`.
If the weight has a `main_grad`, the fast versions add its gradient to that fp32 sum.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import devices, vocabulary_reference
from .devices import compute_dtype
from .distillation import DistillationChunk
from .logit_chunks import Fp32CpuChunk, Gradients, TiledChunk
from .logits import Operands, Softmax, Teacher, logits_at, soft_capped

CPU_CHUNK_ROWS = 512
GPU_CHUNK_ROWS = 4096
# For work that holds several fp32 copies of a chunk's logits.
SMALL_CHUNK_ROWS = 512


class TokenScores(NamedTuple):
    """Holds each label's log-probability, and whether greedy decoding would pick it. Both are [rows]."""

    log_probs: Tensor
    is_argmax: Tensor


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softmax: Softmax | None = None,
) -> Tensor:
    """Returns cross_entropy(linear(hidden, weight, bias), labels, reduction="sum").

    With a `z_weight` the result is [2], the cross-entropy and the z-loss. The first carries the gradient of both.
    """
    softmax = softmax or Softmax()
    sums = _summed_losses(_operands(hidden, weight, bias), labels, softmax, None)
    if not softmax.z_weight:
        return sums[0].clone()  # FSDP2 warns about a module that returns a view.
    return torch.stack([sums[0] - sums[0].detach() + sums[1].detach(), sums[2].detach()])


def linear_distillation(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softmax: Softmax,
    teacher: Teacher,
) -> Tensor:
    """Returns [4] sums over the labelled rows: the loss, cross-entropy, z-loss, and KL(teacher || student).

    The loss is ce_weight x (cross-entropy + z-loss) + kl_weight x KL, and only it has a gradient.
    The KL is taken at the teacher's temperature, and is not multiplied by its square.
    """
    if len(teacher.weight) != len(weight):
        raise ValueError(f"the teacher has {len(teacher.weight)} logits, but the student has {len(weight)}")
    dtype = compute_dtype(teacher.weight)
    teacher = teacher._replace(
        hidden=teacher.hidden.detach().to(dtype),
        weight=teacher.weight.detach().to(dtype),
        bias=None if teacher.bias is None else teacher.bias.detach().to(dtype),
    )
    return _summed_losses(_operands(hidden, weight, bias), labels, softmax, teacher)


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    softmax: Softmax | None = None,
) -> Tensor:
    """Returns each label's log-probability, [rows], which is 0 for a label of -1. It has gradients, and no z-loss."""
    operands, softmax = _operands(hidden, weight, bias), (softmax or Softmax())._replace(z_weight=0)
    if softmax.reference:
        return -vocabulary_reference.row_losses(operands, labels, softmax, None, SMALL_CHUNK_ROWS)[0]
    if torch.is_grad_enabled():
        return _LogProbs.apply(*operands, labels, softmax)
    return -_sweep(operands, labels, softmax)[0][0]


@torch.no_grad()
def linear_scores(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, softmax: Softmax | None = None
) -> TokenScores:
    """Scores each label, without gradients. Of equal logits the first is the argmax, as in `torch.argmax`."""
    softmax, dtype = softmax or Softmax(), compute_dtype(weight)
    weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
    first_id, chunks = softmax.part.first_id if softmax.part else 0, []
    uncapped = softmax._replace(cap=None)  # The cap is applied in fp32.
    for rows, own in zip(
        hidden.to(dtype).split(SMALL_CHUNK_ROWS), (labels - first_id).split(SMALL_CHUNK_ROWS), strict=True
    ):
        logits = soft_capped(uncapped.logits(Operands(rows, weight, bias)).float(), softmax.cap)
        label_logit = logits_at(logits, own[:, None])[:, 0]
        largest, argmax = logits.max(1)
        log_total = largest + logits.sub_(largest[:, None]).exp_().sum(1).log()
        chunks.append((log_total, label_logit, largest, argmax + first_id))
    log_total, label_logit, largest, argmax = (torch.cat(parts) for parts in zip(*chunks, strict=True))
    log_total, label_logit = softmax.combine(log_total, label_logit)
    is_beaten = (largest > label_logit) | ((largest == label_logit) & (argmax < labels))
    is_argmax = softmax.sum_over_shards(is_beaten.float()) == 0
    return TokenScores((label_logit - log_total).where(labels >= 0, 0), is_argmax & (labels >= 0))


def _operands(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Operands:
    return Operands(hidden.to(compute_dtype(weight)), weight, bias)


def _summed_losses(
    operands: Operands,
    labels: Tensor,
    softmax: Softmax,
    teacher: Teacher | None,
) -> Tensor:
    """Returns the weighted loss, followed by the sum of each of its terms."""
    if softmax.reference:
        terms = vocabulary_reference.row_losses(operands, labels, softmax, teacher, SMALL_CHUNK_ROWS)
    elif torch.is_grad_enabled():
        return _SummedLosses.apply(*operands, labels, softmax, teacher)
    else:
        terms = _sweep(operands, labels, softmax, teacher)[0]
    return _totals(terms, teacher)


def _totals(terms: list[Tensor], teacher: Teacher | None) -> Tensor:
    """Sums each of the [rows] terms that `_sweep` returns, and puts the weighted loss before them."""
    sums = torch.stack(terms).sum(1)
    loss = sums[0] + sums[1]
    if teacher is not None:
        loss = teacher.ce_weight * loss + teacher.kl_weight * sums[2]
    return torch.cat([loss[None], sums.detach()])


class _SummedLosses(torch.autograd.Function):
    """Takes the gradients while each chunk of logits is at hand, and only scales them in the backward pass.

    In fp16 they could underflow or overflow without the loss scale, so there the chunks are computed again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        softmax: Softmax,
        teacher: Teacher | None,
    ) -> Tensor:
        """Returns the summed losses. Except in fp16, it also computes the gradients while it has the logits."""
        ctx.softmax, ctx.teacher = softmax, teacher
        ctx.main_grad = getattr(weight, "main_grad", None)
        ctx.save_for_backward(hidden, weight, bias, labels)
        scale = None if hidden.dtype == torch.float16 else 1.0
        terms, ctx.gradients = _sweep(Operands(hidden, weight, bias), labels, softmax, teacher, scale)
        return _totals(terms, teacher)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Scales the gradients that forward kept, or computes the logits again if it kept none."""
        *tensors, labels = ctx.saved_tensors
        operands, scale = Operands(*tensors), grad_output[0]
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            gradients = _sweep(operands, labels, ctx.softmax, ctx.teacher, scale)[1]
            scale = torch.ones_like(scale)
        return *_delivered(gradients, scale, operands, ctx.main_grad), None, None, None


class _LogProbs(torch.autograd.Function):
    """Computes the chunks again in the backward pass, when each row's factor is known.

    A frozen head needs no second sweep: the gradient of each hidden row is taken at once, and scaled later.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        softmax: Softmax,
    ) -> Tensor:
        """Returns each label's log-probability. If only `hidden` needs a gradient, that is computed now too."""
        ctx.softmax = softmax
        ctx.main_grad = getattr(weight, "main_grad", None)
        ctx.save_for_backward(hidden, weight, bias, labels)
        is_one_sweep = ctx.needs_input_grad[:3] == (True, False, False) and hidden.dtype != torch.float16
        scale = -1.0 if is_one_sweep else None
        terms, ctx.gradients = _sweep(Operands(hidden, weight, bias), labels, softmax, None, scale)
        return -terms[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        """Scales each row of the gradient that forward kept, or computes the logits again if it kept none."""
        *tensors, labels = ctx.saved_tensors
        operands, scale = Operands(*tensors), grad_output[:, None]
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            gradients = _sweep(operands, labels, ctx.softmax, None, -scale)[1]
            scale = scale.new_ones(())
        return *_delivered(gradients, scale, operands, ctx.main_grad), None, None


def _delivered(
    gradients: Gradients, scale: Tensor, operands: Operands, main_grad: Tensor | None
) -> list[Tensor | None]:
    """Returns the fp32 gradients times `scale`, in the operands' dtypes. A `main_grad` takes the weight's instead."""
    if gradients.weight is not None and main_grad is not None:
        main_grad.addcmul_(gradients.weight, scale)
        gradients = gradients._replace(weight=None)
    return [
        None if gradient is None or operand is None else _scaled(gradient, scale, operand.dtype)
        for gradient, operand in zip(gradients, operands, strict=True)
    ]


def _scaled(gradient: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Scales and casts in one pass."""
    result = gradient if gradient.dtype == dtype else torch.empty_like(gradient, dtype=dtype)
    return torch.mul(gradient, scale, out=result)


def _sweep(
    operands: Operands,
    labels: Tensor,
    softmax: Softmax,
    teacher: Teacher | None = None,
    scale: Tensor | float | None = None,
) -> tuple[list[Tensor], Any]:
    """Returns each row's cross-entropy, z-loss and, with a teacher, KL; then `Gradients`, or None without a scale.

    The gradients are those of the weighted loss times `scale`, which is one number or [rows, 1].
    """
    gradients = None if scale is None else _new_gradients(operands)
    hidden, weight, bias = operands.cast()
    counts = (labels >= 0).float()[:, None]
    scales = counts if scale is None else counts * scale
    labels = softmax.own_columns(labels)[:, None]
    height = GPU_CHUNK_ROWS if hidden.is_cuda else CPU_CHUNK_ROWS
    height = height if teacher is None else min(height, 2 * SMALL_CHUNK_ROWS)
    log_total, label_logit, divergence = counts.new_zeros(3, len(hidden), 1)

    with torch.autocast(hidden.device.type, enabled=False):
        for start in range(0, len(hidden), height):
            rows = slice(start, start + height)
            own = Operands(hidden[rows], weight, bias)
            chunk: DistillationChunk | TiledChunk | Fp32CpuChunk
            if teacher is None:
                chunk = _chunk(own, labels[rows], softmax, gradients is not None)
            else:
                chunk = DistillationChunk(own, labels[rows], softmax, teacher.of_rows(rows))
                divergence[rows] = chunk.divergence
            log_total[rows], label_logit[rows] = softmax.combine(chunk.log_total, chunk.label_logit)
            if gradients is not None:
                at_label = at_all = scales[rows]
                if softmax.z_weight:
                    at_all = at_label * (1 + 2 * softmax.z_weight * log_total[rows])
                sums = gradients._replace(hidden=gradients.hidden[rows])
                chunk.add_gradients(sums, log_total[rows], at_all, at_label, is_first=start == 0)
            del chunk  # Otherwise two would exist at once.
    terms = [log_total - label_logit, softmax.z_weight * log_total.square()]
    return [(term * counts)[:, 0] for term in terms + [divergence] * (teacher is not None)], gradients


def _new_gradients(operands: Operands) -> Gradients:
    """Returns fp32 tensors to sum into. The first chunk overwrites the weight's, which spares a pass to clear it."""
    hidden, weight, bias = operands
    of_hidden = hidden.new_zeros(hidden.shape, dtype=torch.float32)
    allocate = of_hidden.new_empty if len(hidden) else of_hidden.new_zeros
    return Gradients(
        of_hidden,
        allocate(weight.shape) if weight.requires_grad else None,
        of_hidden.new_zeros(len(weight)) if bias is not None and bias.requires_grad else None,
    )


def _chunk(
    operands: Operands, labels: Tensor, softmax: Softmax, needs_gradients: bool
) -> TiledChunk | Fp32CpuChunk:
    """Returns the fastest kind of chunk that serves these operands."""
    linear = softmax.linear_for(operands)
    if (
        devices.is_free_to_read(operands.hidden)
        and operands.hidden.dtype == torch.float32
        and not (softmax.compile_backend or softmax.cap or linear)
    ):
        return Fp32CpuChunk(operands, labels, needs_gradients)
    return TiledChunk(operands, labels, softmax)
