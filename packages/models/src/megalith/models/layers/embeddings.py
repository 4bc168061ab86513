"""Embedding layers."""

import torch
from torch import nn


def make_embedding(rows: int, width: int) -> nn.Embedding:
    """Returns an embedding with no initial values, since drawing them on the meta device imports the compiler."""
    return nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)
