"""The vocabulary losses as plain formulas, which the fast versions are checked against."""

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .logits import Operands, Softmax, Teacher, logits_at, soft_capped, teacher_logits


def row_losses(
    operands: Operands, labels: Tensor, softmax: Softmax, teacher: Teacher | None, chunk_rows: int
) -> list[Tensor]:
    """Returns each row's cross-entropy, z-loss and, with a teacher, KL. Each is [rows], and 0 for a label of -1.

    Each chunk's logits are recomputed in the backward pass, so this needs no more memory than the fast versions.
    """
    operands, columns, chunks = operands.cast(), softmax.own_columns(labels), []
    for start in range(0, max(len(labels), 1), chunk_rows):
        rows = slice(start, start + chunk_rows)
        own = operands._replace(hidden=operands.hidden[rows]), columns[rows]
        chunks.append(
            checkpoint(_losses, *own, softmax, teacher and teacher.of_rows(rows), use_reentrant=False)
        )
    return list(torch.cat(chunks, dim=1).where(labels >= 0, 0))


def _losses(operands: Operands, columns: Tensor, softmax: Softmax, teacher: Teacher | None) -> Tensor:
    """Returns the terms of one chunk, [2 or 3, rows]."""
    logits = soft_capped(F.linear(*operands).float(), softmax.cap)
    log_total, label_logit = softmax.combine(logits.logsumexp(1), logits_at(logits, columns[:, None])[:, 0])
    terms = [log_total - label_logit, softmax.z_weight * log_total.square()]
    if teacher is not None:
        student = logits / teacher.temperature
        target = teacher_logits(F.linear(*teacher[:3]), teacher.cap, teacher.temperature)
        log_p = target - softmax.combine(target.logsumexp(1), torch.zeros_like(log_total))[0][:, None]
        # The KL is the sum of p (log p - log q), where log q is the student's logit minus its log-sum-exp.
        terms.append(
            torch.add(*softmax.combine(student.logsumexp(1), (log_p.exp() * (log_p - student)).sum(1)))
        )
    return torch.stack(terms)
