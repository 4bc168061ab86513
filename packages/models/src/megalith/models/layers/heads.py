"""The vocabulary projection, and the head that a fine-tuned model has in its place."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..config import HeadConfig, TransformerConfig
from ..errors import ModelError
from ..ops.activations import ACTIVATIONS
from ..ops.dropout import Dropout
from ..ops.logits import Operands, Softmax
from ..ops.vocabulary_loss import linear_cross_entropy
from ..packing import Packing
from .norms import make_norm


def vocab_size(config: TransformerConfig) -> int:
    if config.vocab_size is None:
        raise ModelError("vocab_size is not set; give the model's config the size of its tokenizer")
    return config.vocab_size


class VocabularyCall(NamedTuple):
    """A function to run inside a `VocabularyHead`. `FinalStates.over_vocabulary` describes the fields."""

    function: Callable[..., Tensor]
    labels: Tensor
    row_inputs: Sequence[Tensor]
    summed: bool


class VocabularyHead(nn.Module):
    """Owns its matrix, or is handed the embedding's at each call, so that no parameter has two names."""

    def __init__(self, config: TransformerConfig, *, bias: bool) -> None:
        super().__init__()
        rows = vocab_size(config)
        self.weight = None if config.tie_embeddings else nn.Parameter(torch.empty(rows, config.hidden_size))
        self.bias = nn.Parameter(torch.empty(rows)) if bias else None
        self.softmax = Softmax(cap=config.logit_softcap, z_weight=config.z_loss)
        # Context parallelism splits a call's rows among its ranks here, and gathers the results.
        self.own_rows, self.all_rows = nn.Identity(), nn.Identity()

    def forward(
        self,
        hidden: Tensor,
        embedding: Tensor,
        labels: Tensor | None = None,
        call: VocabularyCall | None = None,
    ) -> Tensor:
        """Returns the logits of [tokens, hidden]; or their summed loss in fp32, given labels; or the call's result."""
        weight = embedding if self.weight is None else self.weight
        if call is not None:
            return self._run(call, hidden, weight)
        if labels is None:
            logits = self.softmax.logits(Operands(hidden, weight, self.bias))
            return self.softmax.part.whole(logits) if self.softmax.part else logits
        return linear_cross_entropy(hidden, weight, self.bias, labels, self.softmax)

    def _run(self, call: VocabularyCall, hidden: Tensor, weight: Tensor) -> Tensor:
        """Runs a call's function on this context rank's rows, and returns the result of all ranks."""
        labels = self.own_rows(call.labels + 1) - 1  # Rows are padded with zeros, which become -1.
        operands = self.own_rows(hidden), weight, self.bias, labels, self.softmax
        result = call.function(*operands, *map(self.own_rows, call.row_inputs))
        return self.all_rows(result[None]).sum(0) if call.summed else self.all_rows(result)[: len(hidden)]


def token_sums(loss: Tensor) -> dict[str, Tensor]:
    """Returns a `VocabularyHead`'s summed loss as `token_loss`, with its `z_loss` part if it has one."""
    return {"token_loss": loss[0], "z_loss": loss[1].detach()} if loss.dim() else {"token_loss": loss}


class TaskHead(nn.Module):
    """Applies an optional dense layer (the pooler) and norm, then dropout and a linear output."""

    def __init__(self, model: TransformerConfig, config: HeadConfig, *, bias: bool) -> None:
        super().__init__()
        self.config, width = config, model.hidden_size
        self.pooler = nn.Linear(width, width, getattr(model, "head_bias", True)) if config.pooler else None
        self.norm = make_norm(model) if config.norm else nn.Identity()
        self.dropout = Dropout(config.dropout)
        self.output = nn.Linear(width, config.outputs, bias)

    def forward(self, hidden: Tensor, packing: Packing) -> Tensor:
        """Returns [rows, outputs] in fp32.

        A head for answer spans takes every token, and returns [batch, 2, length] with -inf at the padding.
        """
        if self.pooler is not None:
            activation = ACTIVATIONS.get(str(self.config.pooler), torch.tanh)
            hidden = self.norm(activation(self.pooler(hidden)).to(hidden.dtype))
        logits = self.output(self.dropout(hidden)).float()
        if self.config.kind != "spans":
            return logits
        return packing.pad(logits).mT.masked_fill(~packing.real[:, None], -torch.inf)

    def loss(
        self, logits: Tensor, labels: Tensor, class_weights: Tensor | None = None, smoothing: float = 0.0
    ) -> Tensor:
        """Returns the loss summed over the rows. A row's is the mean over a span's ends, or over several labels.

        `class_weights` [labels] and `smoothing` are as in torch's `cross_entropy`. For several labels, the weights are
        those of the positive examples, and smoothing moves each target toward 0.5.
        """
        if self.config.kind == "regression":
            is_filler = labels.isnan()  # The rows that rounding has added.
            return (logits[:, 0] - labels.nan_to_num()).masked_fill(is_filler, 0).square().sum()
        if self.config.multi_label:
            targets = labels.float() * (1 - smoothing) + smoothing / 2
            each = F.binary_cross_entropy_with_logits(
                logits, targets, pos_weight=class_weights, reduction="none"
            )
            return each.where(labels >= 0, 0).sum() / self.config.outputs
        total = F.cross_entropy(
            logits.flatten(0, -2),
            labels.flatten(),
            class_weights,
            ignore_index=-1,
            reduction="sum",
            label_smoothing=smoothing,
        )
        return total / 2 if self.config.kind == "spans" else total
