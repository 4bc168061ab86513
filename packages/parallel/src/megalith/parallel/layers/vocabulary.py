"""Embeddings and cross-entropy over a vocabulary that is split, evenly or not, with no padding."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from megalith.parallel.communication.collectives import exchange
from megalith.parallel.communication.world import Axis
from megalith.parallel.layers.embedding import look_up
from megalith.parallel.layers.tensor import Style


class VocabularyShard:
    """Holds this rank's range of token ids. All ranks of the axis must call each method that communicates."""

    def __init__(self, vocab_size: int, axis: Axis) -> None:
        self._size, self._axis = vocab_size, axis
        ids = axis.part(vocab_size)
        self.first_id, self._stop = ids.start, ids.stop

    def localise(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each id's index in this shard, or 0 if it is in another, and whether it is in this one."""
        is_here = (ids >= self.first_id) & (ids < self._stop)
        return (ids - self.first_id) * is_here, is_here

    def combine(self, log_sums: Tensor, label_logits: Tensor) -> tuple[Tensor, Tensor]:
        """Takes each row's log-sum-exp and label logit in this shard, and returns the whole vocabulary's.

        The label's logit must be 0 on the ranks that do not hold it.
        """
        every = exchange(torch.stack([log_sums, label_logits])[None], "gather", self._axis)
        return every[:, 0].logsumexp(0), every[:, 1].sum(0)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Returns each row's loss from logits of [rows, this shard]. It sends two numbers a row."""
        places, is_here = self.localise(labels)
        logits = logits.float()
        log_sums, label_logits = self.combine(
            logits.logsumexp(1), logits.gather(1, places[:, None])[:, 0] * is_here
        )
        return log_sums - label_logits

    def whole(self, logits: Tensor) -> Tensor:
        """Gathers logits of [rows, this shard] into [rows, vocabulary], for decoding."""
        widest = -(-self._size // self._axis.size)
        every = self._axis.stack(F.pad(logits, (0, widest - logits.shape[1])))
        return every.transpose(0, 1).flatten(1)[:, : self._size]


class VocabularyEmbedding(Style):
    """Splits an embedding by token id. Every rank gets the whole result."""

    def split_dims(self) -> Mapping[str, int]:
        return {"weight": 0}

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        assert isinstance(module, nn.Embedding), "VocabularyEmbedding is for nn.Embedding"
        return _SplitEmbedding(module, axis)


class _SplitEmbedding(nn.Module):
    """Looks up the ids that this rank holds, and sums the rows over the ranks."""

    def __init__(self, embedding: nn.Embedding, axis: Axis) -> None:
        super().__init__()
        self.weight, self.axis = embedding.weight, axis
        self.shard = VocabularyShard(embedding.num_embeddings, axis)

    def forward(self, ids: Tensor) -> Tensor:
        places, is_here = self.shard.localise(ids)
        return exchange(look_up(places, self.weight) * is_here[..., None], "sum", self.axis)
