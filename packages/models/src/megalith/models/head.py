"""The vocabulary projection."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .config import TransformerConfig
from .cross_entropy import Softmax, linear_cross_entropy
from .errors import ModelError
from .layers import RunningSum


def vocab_size(config: TransformerConfig) -> int:
    if config.vocab_size is None:
        raise ModelError("vocab_size is not set; give the model's config the size of its tokenizer")
    return config.vocab_size


class VocabularyHead(nn.Module):
    """Owns its matrix, or is handed the embedding's at each call, so that no parameter has two names."""

    def __init__(self, config: TransformerConfig, *, bias: bool) -> None:
        super().__init__()
        rows = vocab_size(config)
        self.weight = None if config.tie_embeddings else nn.Parameter(torch.empty(rows, config.hidden_size))
        self.bias = nn.Parameter(torch.empty(rows)) if bias else None
        self.softmax = Softmax()
        self.running_sum: RunningSum | None = None

    def forward(self, hidden: Tensor, embedding: Tensor, labels: Tensor | None = None) -> Tensor:
        """The logits of [tokens, hidden], or, given a label for each token, their summed loss in fp32."""
        weight = embedding if self.weight is None else self.weight
        if labels is None:
            logits = F.linear(hidden, weight, self.bias)
            return self.softmax.part.whole(logits) if self.softmax.part else logits
        return linear_cross_entropy(hidden, weight, self.bias, labels, self.softmax, self.running_sum)
