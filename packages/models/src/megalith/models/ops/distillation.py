"""A chunk of a student's and a teacher's logits, for the loss that joins cross-entropy with their KL divergence."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .logit_chunks import Gradients, add_tile_gradients, column_tiles, compiled
from .logits import Operands, Softmax, Teacher, logits_at, soft_capped, teacher_logits


class DistillationChunk:
    """Has the interface of `TiledChunk`, and `divergence`: each row's KL(teacher || student), [rows, 1].

    The KL is over the whole vocabulary, so all ranks of a split one must make the chunk together.
    """

    def __init__(self, operands: Operands, labels: Tensor, softmax: Softmax, teacher: Teacher) -> None:
        self._operands, self._labels, self._softmax, self._teacher = operands, labels, softmax, teacher
        self._constants = softmax.cap, teacher.cap, teacher.temperature
        taught = Operands(*teacher[:3])
        self._linear = softmax.linear_for(operands)
        linear, teacher_linear = self._linear or F.linear, softmax.linear_for(taught) or F.linear
        self._tiles, totals = [], []
        for columns in column_tiles(operands):
            logits = linear(*operands.of_columns(columns)), teacher_linear(*taught.of_columns(columns))
            self._tiles.append((columns, logits))
            of_tile = compiled(_totals, softmax.compile_backend if columns.start == 0 else None)
            totals.append(of_tile(*logits, labels - columns.start, *self._constants))

        log_totals, label_logits, student_totals, teacher_totals, gaps = torch.stack(totals, dim=1)
        self.log_total, self.label_logit = log_totals.logsumexp(0), label_logits.sum(0)
        tempered = torch.stack([student_totals.logsumexp(0), teacher_totals.logsumexp(0)])
        self._student_total, self._teacher_total = softmax.combine(tempered, torch.zeros_like(tempered))[0]
        # Each tile's mean gap counts by the share of the teacher's probability that lies in the tile.
        gap = softmax.sum_over_shards(((teacher_totals - self._teacher_total).exp() * gaps).sum(0))
        self.divergence = gap - self._teacher_total + self._student_total

    def add_gradients(
        self, gradients: Gradients, log_total: Tensor, scales: Tensor, label_scales: Tensor, *, is_first: bool
    ) -> None:
        """Adds the gradients of the weighted cross-entropy and KL, freeing each tile as it goes."""
        teacher = self._teacher
        totals = log_total, self._student_total, self._teacher_total
        kl_scales = label_scales * (teacher.kl_weight / teacher.temperature)
        factors = scales * teacher.ce_weight, label_scales * teacher.ce_weight, kl_scales
        while self._tiles:
            columns, logits = self._tiles.pop()
            of_tile = compiled(_grad_logits, self._softmax.compile_backend if columns.start == 0 else None)
            grad_logits = of_tile(*logits, self._labels - columns.start, *totals, *factors, *self._constants)
            del logits
            add_tile_gradients(gradients, self._operands, columns, grad_logits, self._linear, is_first)


def _totals(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    cap: float | None,
    teacher_cap: float | None,
    temperature: float,
) -> Tensor:
    """Returns five numbers for each row of one tile of logits, as [5, rows, 1].

    They are the student's log-sum-exp and label logit, both models' log-sum-exps at the temperature, and the mean
    of the teacher's logit minus the student's, under the teacher's softmax over the tile.
    """
    logits, target = soft_capped(student.float(), cap), teacher_logits(teacher, teacher_cap, temperature)
    tempered, target_total = logits / temperature, target.logsumexp(1, keepdim=True)
    gap = ((target - target_total).exp_() * (target - tempered)).sum(1, keepdim=True)
    log_total, tempered_total = logits.logsumexp(1, keepdim=True), tempered.logsumexp(1, keepdim=True)
    return torch.stack([log_total, logits_at(logits, labels), tempered_total, target_total, gap])


def _grad_logits(
    student: Tensor,
    teacher: Tensor,
    labels: Tensor,
    log_total: Tensor,
    student_total: Tensor,
    teacher_total: Tensor,
    scales: Tensor,
    label_scales: Tensor,
    kl_scales: Tensor,
    cap: float | None,
    teacher_cap: float | None,
    temperature: float,
) -> Tensor:
    """Returns the gradient of one tile of the student's logits, given the totals over the whole vocabulary."""
    logits, target = soft_capped(student.float(), cap), teacher_logits(teacher, teacher_cap, temperature)
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels
    gradient = (logits / temperature).sub_(student_total).exp_().sub_(target.sub_(teacher_total).exp_())
    gradient.mul_(kl_scales).addcmul_((logits - log_total).exp_(), scales).sub_(is_label * label_scales)
    return (gradient * (1 - (logits / cap).square()) if cap else gradient).to(student.dtype)
