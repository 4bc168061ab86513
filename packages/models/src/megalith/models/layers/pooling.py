"""Pools a text's token states into one, and holds the head that turns that state into the text's embedding."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..config import EmbeddingConfig, HeadConfig, TransformerConfig
from ..errors import ModelError
from ..ops.activations import ACTIVATIONS
from ..packing import Packing
from .heads import TaskHead


def states_for_head(head: HeadConfig | None, x: Tensor, packing: Packing, predicted: Tensor) -> Tensor:
    """Returns [n, hidden]: the rows `predicted` of the packed [tokens, hidden].

    If the head pools by the mean or the maximum, each of those rows is replaced by that of its whole sequence.
    """
    if head is None or not head.pools_all_tokens:
        return x.index_select(0, predicted)
    # Reducing a padded batch is deterministic on a GPU, which a scatter is not.
    padded, real = packing.pad(x), packing.real[..., None]
    if head.pooling == "mean":
        pooled = (padded.sum(1, dtype=torch.float32) / real.sum(1).clamp(min=1)).to(x.dtype)
    else:
        pooled = padded.masked_fill(~real, torch.finfo(x.dtype).min).amax(1)
    return pooled.index_select(0, packing.slots.index_select(0, predicted) // real.shape[1])


class EmbeddingHead(TaskHead):
    """Passes a text's pooled state through any dense layers, and may normalise it."""

    def __init__(self, width: int, config: HeadConfig) -> None:
        nn.Module.__init__(self)  # It has none of a classifier's layers.
        self.config = config
        self.settings = config.embedding or EmbeddingConfig()
        self.dense = nn.ModuleList()
        for layer in self.settings.dense:
            self.dense.append(nn.Linear(width, layer.width, layer.bias))
            width = layer.width

    def forward(self, hidden: Tensor, packing: Packing) -> Tensor:
        """Returns the embeddings, [texts, width] in fp32, of the pooled [texts, hidden]."""
        for linear, layer in zip(self.dense, self.settings.dense, strict=True):
            hidden = linear(hidden)
            if layer.activation:
                hidden = ACTIVATIONS.get(layer.activation, torch.tanh)(hidden)
        vectors = F.normalize(hidden.float()) if self.settings.normalize else hidden.float()
        return vectors[:, : self.settings.width]

    def loss(self, logits: Tensor, labels: Tensor, *_: object, **__: object) -> Tensor:
        """Raises, since the loss of embeddings compares texts, which only a task knows how to pair."""
        raise ModelError("an embedding model has no loss of its own; `predict` gives its vectors")


def make_task_head(model: TransformerConfig, config: HeadConfig, *, bias: bool) -> TaskHead:
    """Returns the module for a task's head. `bias` says whether a classifier's output has one."""
    return (
        EmbeddingHead(model.hidden_size, config) if config.embedding else TaskHead(model, config, bias=bias)
    )
