"""The distillation losses: (1 - weight) x the labels' loss + weight x temperature² x KL(teacher || student)."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from megalith.models import FinalStates, HeadConfig, ModelConfig, Teacher, linear_distillation
from megalith.train.config.teacher import TeacherConfig
from megalith.train.interfaces.objective import Objective, Positions
from megalith.train.tasks.labelled.objective import WeightedLoss

TEACHER = "teacher"
"""The teacher's name among the frozen models, and so among the student's inputs."""
LOSS = "distillation_loss"


class HeadDistillation(Objective):
    """Matches the logits of a head for classes or tags, or the numbers of a regression by their squared error."""

    losses = ("task_loss", LOSS)
    trains_only = True

    def __init__(self, head: HeadConfig, on_labels: WeightedLoss, settings: TeacherConfig) -> None:
        self._head, self._on_labels, self._settings = head, on_labels, settings

    def prepare(
        self, batch: Mapping[str, Any], positions: Positions
    ) -> tuple[Mapping[str, Any], Mapping[str, float]]:
        """Counts each row or tagged token once for the teacher's term, whatever its class's weight is."""
        inputs, counts = self._on_labels.prepare(batch, positions)
        terms = int((batch["labels"] >= 0).sum()) if self._head.kind == "tagging" else len(batch["labels"])
        return inputs, {**counts, LOSS: terms}

    def __call__(self, states: FinalStates, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns both summed terms, each with its weight."""
        logits, weight = states.head_logits(), self._settings.weight
        labels = states.labels[:, 0] if self._head.multi_label else states.labels
        is_real = ~labels.isnan() if labels.is_floating_point() else labels >= 0
        distances = self._distances(logits, inputs[TEACHER]["logits"])
        return {
            "task_loss": (1 - weight) * self._on_labels.of_logits(logits, states, inputs),
            LOSS: weight * distances.where(is_real, 0).sum(),
        }

    def _distances(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Returns [n] distances between two [n, outputs] tensors. Several labels give the mean of their two-way KLs."""
        if not self._head.labels:
            return (student - teacher)[:, 0].square()
        temperature, both = self._settings.temperature, torch.stack([student, teacher])
        # A label's sigmoid is a softmax over its logit and 0.
        both = F.pad(both[..., None], (0, 1)) if self._head.multi_label else both[:, :, None]
        student, teacher = (both / temperature).log_softmax(-1)
        return temperature**2 * (teacher.exp() * (teacher - student)).sum(-1).mean(-1)

    @staticmethod
    def read_teacher(states: FinalStates, _: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the teacher's logits, [n, outputs]."""
        return {"logits": states.head_logits()}


class TokenDistillation(Objective):
    """Matches the distribution over the vocabulary at each trained token. Neither model's full logits ever exist.

    If the student's vocabulary has more spare rows than the teacher's, the teacher gives those no probability.
    """

    trains_only = True

    def __init__(self, student: ModelConfig, teacher: ModelConfig, settings: TeacherConfig) -> None:
        self.losses = ["token_loss", *["z_loss"] * bool(student.z_loss), LOSS]
        self._settings, self._cap = settings, teacher.logit_softcap
        is_short = (teacher.vocab_size or 0) < (student.vocab_size or 0)
        self._known_tokens = teacher.vocab_size if is_short else None

    def prepare(
        self, batch: Mapping[str, Any], positions: Positions
    ) -> tuple[Mapping[str, Any], Mapping[str, float]]:
        """Counts the trained tokens, which all terms have."""
        return {}, dict.fromkeys(self.losses, int((batch["labels"] >= 0).sum()))

    def __call__(self, states: FinalStates, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the summed terms, each with its weight. Their counts are equal, so one carries all gradients."""
        given, weight, temperature = inputs[TEACHER], self._settings.weight, self._settings.temperature
        ce_weight, kl_weight = 1 - weight, weight * temperature**2

        def sums(hidden: Tensor, matrix: Tensor, bias: Tensor | None, labels: Tensor, softmax: Any) -> Tensor:
            """Returns the summed distillation loss, cross-entropy and KL of these rows against the teacher's."""
            operands = given["hidden"], given["weight"], given.get("bias")
            teacher = Teacher(*operands, self._cap, temperature, ce_weight, kl_weight)
            return linear_distillation(hidden, matrix, bias, labels, softmax, teacher)

        total, _, z_loss, divergence = states.over_vocabulary(sums, summed=True)
        others = {"z_loss": ce_weight * z_loss.detach(), LOSS: kl_weight * divergence.detach()}
        others = {name: value for name, value in others.items() if name in self.losses}
        return {"token_loss": total - sum(others.values()), **others}

    def read_teacher(self, states: FinalStates, _: Mapping[str, Any]) -> dict[str, Tensor]:
        """Returns the operands of the teacher's logits: this context rank's rows, and this tensor rank's tokens."""
        found: dict[str, Tensor] = {}

        def keep(hidden: Tensor, matrix: Tensor, bias: Tensor | None, labels: Tensor, softmax: Any) -> Tensor:
            """Stores the teacher's hidden states and output layer in `found`, with unknown tokens masked out."""
            if self._known_tokens is not None:
                ids = torch.arange(len(matrix), device=matrix.device) + (
                    softmax.part.first_id if softmax.part else 0
                )
                bias = matrix.new_zeros(len(matrix)) if bias is None else bias
                bias = bias.masked_fill(ids >= self._known_tokens, -torch.inf)
            found.update({"hidden": hidden, "weight": matrix} | ({} if bias is None else {"bias": bias}))
            return hidden.new_zeros(())

        states.over_vocabulary(keep, summed=True)
        return found
