"""A user's own task, written in ways that work on a CPU and that torch treats differently on CUDA."""

from collections import UserDict
from dataclasses import dataclass

import torch
from torch import nn

from megalith.train import SimpleTask


@dataclass(frozen=True)
class Batch:
    """Torch's own helpers look into neither this nor a UserDict, which is what a transformers tokenizer returns."""

    inputs: UserDict
    target: torch.Tensor


class Block(nn.Linear):
    def forward(self, x, trace=None):
        if trace is not None:
            assert not trace["lengths"].is_cuda
            trace["blocks"] += 1
        return nn.functional.dropout(super().forward(x), 0.1, self.training)


class Network(nn.ModuleList):
    def forward(self, x, trace=None):
        for block in self:
            x = block(x=x, trace=trace)  # By keyword only.
        return x


class Regression(SimpleTask):
    metrics = {"error": "min"}  # noqa: RUF012

    def build_model(self):
        return Network([Block(4, 4), Block(4, 4)])

    def blocks(self, model):
        return list(model)

    def dataset(self, part):
        return None if part == "test" else torch.ones(4, 4)

    def collate(self, items):
        return Batch(UserDict(x=torch.stack(items)), torch.stack(items))

    def loss(self, model, batch):
        return (model(batch.inputs["x"]) - batch.target).square()

    def measure(self, model, batch):
        trace = {"lengths": torch.ones(2), "blocks": 0}
        error = (model(batch.inputs["x"], trace) - batch.target).abs()
        assert trace["blocks"] == len(model)
        return {"error": error}
