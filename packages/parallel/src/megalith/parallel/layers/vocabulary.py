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
    """This rank's run of token ids. All ranks of the axis must call each method that communicates."""

    def __init__(self, vocab_size: int, axis: Axis) -> None:
        self._size, self._axis = vocab_size, axis
        ids = axis.part(vocab_size)
        self.first_id, self._stop = ids.start, ids.stop

    def localise(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's place in this shard (0 if it has none), and whether it has one."""
        is_here = (ids >= self.first_id) & (ids < self._stop)
        return (ids - self.first_id) * is_here, is_here

    def combine(self, log_sums: Tensor, label_logits: Tensor) -> tuple[Tensor, Tensor]:
        """From this shard's log-sum-exp and label logit (0 if elsewhere) of each row, the vocabulary's."""
        every = exchange(torch.stack([log_sums, label_logits])[None], "gather", self._axis)
        return every[:, 0].logsumexp(0), every[:, 1].sum(0)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Each row's loss from [rows, this shard] logits. Only two numbers a row are communicated."""
        places, is_here = self.localise(labels)
        logits = logits.float()
        log_sums, label_logits = self.combine(
            logits.logsumexp(1), logits.gather(1, places[:, None])[:, 0] * is_here
        )
        return log_sums - label_logits

    def whole(self, logits: Tensor) -> Tensor:
        """[rows, this shard] to [rows, vocabulary], for decoding."""
        widest = -(-self._size // self._axis.size)
        every = self._axis.stack(F.pad(logits, (0, widest - logits.shape[1])))
        return every.transpose(0, 1).flatten(1)[:, : self._size]


class VocabularyEmbedding(Style):
    """An embedding split by token id. Every rank gets the whole result."""

    def split_dims(self) -> Mapping[str, int]:
        return {"weight": 0}

    def apply(self, module: nn.Module, axis: Axis) -> nn.Module:
        assert isinstance(module, nn.Embedding), "VocabularyEmbedding is for nn.Embedding"
        return _SplitEmbedding(module, axis)


class _SplitEmbedding(nn.Module):
    def __init__(self, embedding: nn.Embedding, axis: Axis) -> None:
        super().__init__()
        self.weight, self.axis = embedding.weight, axis
        self.shard = VocabularyShard(embedding.num_embeddings, axis)

    def forward(self, ids: Tensor) -> Tensor:
        places, is_here = self.shard.localise(ids)
        return exchange(look_up(places, self.weight) * is_here[..., None], "sum", self.axis)
