"""Muon: each matrix steps along its orthogonalised momentum. The other parameters have AdamW."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from torch.linalg import vector_norm

from megalith.train.config.optimizers import MuonConfig
from megalith.train.interfaces.optimizer import TrainedParameter
from megalith.train.optim.adamw import AdamW
from megalith.train.optim.capturable import CapturableOptimizer

_COEFFICIENTS = {
    "simple": [(3.4445, -4.7750, 2.0315)],
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
}
_LEAST_NORM = 1e-7
_HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# The entries of the matrices that a rank works on at once. More would take memory, and fill a GPU no better.
_BATCH_ENTRIES = 2**26


class Muon(CapturableOptimizer):
    """Divides the matrices among the ranks that hold them. Each rank orthogonalises those of one shape as a batch."""

    def start(self, parameters: Sequence[TrainedParameter], config: MuonConfig, updates: int) -> None:
        super().start(parameters, config, updates)
        self.capturable = self.world.size == 1  # Several ranks exchange their matrices.
        self._config = config
        self._matrices = {
            p.name: p for p in parameters if p.role == "matrix" and p.weight.dim() > 1 + p.is_stack
        }
        for matrix in self._matrices.values():
            matrix.state = {"momentum": torch.zeros_like(matrix.weight)}
        self._dealt = self.parts.deal_out(self._matrices, _BATCH_ENTRIES)
        self._adamw = AdamW()
        self._adamw.start([p for p in parameters if p.name not in self._matrices], config, updates)

    def step(self, lr: float, divisor: Tensor, skip: Tensor) -> None:
        self._adamw.step(lr, divisor, skip)
        self.step_masked([*self._matrices.values()], divisor, skip)

    def masked_update(self, number: Tensor, applies: Tensor) -> None:
        config, matrices = self._config, self._matrices.values()
        share = applies * (1 - config.momentum)
        for matrix in matrices:
            momentum = matrix.state["momentum"].lerp_(matrix.gradient, share)
            matrix.gradient.lerp_(momentum, config.momentum if config.nesterov else 1.0)
        self._dealt.apply_to_batches(
            self._orthogonalise, {matrix.name: matrix.gradient for matrix in matrices}
        )
        if first := next(iter(matrices), None):  # They all have one role, and so one rate.
            rate = first.rate * applies
            kept = 1 - rate * config.decay_of(first.role)
            for matrix in matrices:
                matrix.weight.mul_(kept).addcmul_(matrix.gradient, rate, value=-1)

    def _orthogonalise(self, wholes: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Replaces each whole update, in place, with one whose singular values are all near the configured scale."""
        by_shape: dict[tuple[int, int], list[Tensor]] = defaultdict(list)
        for name, whole in wholes.items():
            for piece in self._pieces(self._matrices[name], whole):
                by_shape[piece.shape[1] * piece.shape[2], piece.shape[3]].append(piece)
        for (rows, columns), pieces in by_shape.items():
            counts = [len(piece) for piece in pieces]
            dtype = _HALF_DTYPES.get(self._config.iteration_dtype, pieces[0].dtype)
            batch = pieces[0].new_empty(sum(counts), rows, columns, dtype=dtype)
            for piece, place in zip(pieces, batch.split(counts), strict=True):
                torch.div(piece, _norms(piece).clamp(min=_LEAST_NORM), out=place.view(piece.shape))
            batch = self._newton_schulz(batch.mT).mT if rows > columns else self._newton_schulz(batch)
            scale = self._scale(rows, columns)
            for piece, result in zip(pieces, batch.split(counts), strict=True):
                piece.copy_(result.unflatten(1, piece.shape[1:3])).mul_(scale)
        return wholes

    def _pieces(self, parameter: TrainedParameter, whole: Tensor) -> Sequence[Tensor]:
        """Returns a view of [matrices, groups of rows, rows in a group, columns] for each kind of matrix in `whole`.

        A fused projection has three kinds, whose rows alternate. A convolution is one matrix, with a row for each
        output channel.
        """
        stack = whole.flatten(2) if parameter.is_stack else whole.flatten(1)[None]
        if not (parameter.fused_rows and self._config.split_qkv):
            return [stack[:, None]]
        return stack.unflatten(1, (-1, sum(parameter.fused_rows))).split(list(parameter.fused_rows), dim=2)

    def _newton_schulz(self, x: Tensor) -> Tensor:
        """Brings the singular values of [matrices, rows, columns] near to 1. They must start at no more than that."""
        coefficients = itertools.cycle(_COEFFICIENTS[self._config.coefficients])
        for a, b, c in itertools.islice(coefficients, self._config.iterations):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
        return x

    def _scale(self, rows: int, columns: int) -> float:
        """Returns the size that the singular values of an update of that shape should have."""
        squared = {
            "adamw": 0.04 * max(rows, columns),
            "shape": max(1, rows / columns),
            "spectral": max(rows, columns),
            "unit_rms": rows / columns,
        }[self._config.scale]
        return self._config.scale_factor * math.sqrt(squared)


def _norms(piece: Tensor) -> Tensor:
    """Returns each matrix's Frobenius norm. It goes by rows, since a CPU's one long sum in fp32 loses digits."""
    return vector_norm(vector_norm(piece, dim=3, keepdim=True), dim=(1, 2), keepdim=True)
