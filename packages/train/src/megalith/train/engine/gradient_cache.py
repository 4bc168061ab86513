"""Gradient caching: differentiates a loss over a whole global batch in the memory of one micro-batch.

A first pass finds the head's outputs without gradients. The loss, and its gradient by those outputs, follow from the
outputs of all ranks. A second pass repeats each micro-batch with the same dropout, and backpropagates its slice.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from megalith.models import FinalStates
from megalith.parallel import World
from megalith.train.engine.loader import RankBatch
from megalith.train.interfaces.joint_loss import GRADIENT, LOSS
from megalith.train.model.staged import StagedModel, Watch


@dataclass(frozen=True)
class GradientCache:
    """Runs one rank's share of a batch that has a joint loss. Every rank must call the same method."""

    model: StagedModel
    world: World
    batch: RankBatch

    def evaluate(self, watch: Watch | None = None) -> dict[str, Tensor]:
        """Returns this rank's share of the summed loss, without dropout. Only the head can be watched."""
        found = self.model.outputs(
            self.batch.micro_batches, _head_outputs, replays=bool(self.batch.replayable)
        )
        outputs = [one["outputs"] for one in found]
        if watch and watch.module == "head":
            for output in outputs:
                watch.keep(output)
        return self._loss(outputs)

    def train(self, factors: Mapping[str, Tensor], seed: Callable[[int, int], None]) -> dict[str, Tensor]:
        """Does what `StagedModel.run` does with these factors. `seed(stage, micro-batch)` seeds the dropout."""
        model, batches = self.model, self.batch.micro_batches
        gradients = [torch.zeros_like(inputs[GRADIENT], device=self.world.device) for inputs in batches]
        second_pass = [{**inputs, GRADIENT: own} for inputs, own in zip(batches, gradients, strict=True)]

        # The first micro-batch needs no first pass: its second waits at the head while the loss is computed.
        # A CUDA graph cannot wait.
        skipped = int(not model.replays_graphs)
        outputs: list[Tensor] = []
        if batches[skipped:]:
            first_pass = model.outputs(
                batches[skipped:],
                _head_outputs,
                True,
                lambda stage, number: seed(stage, number + skipped),
                replays=bool(self.batch.replayable),
            )
            outputs = [found["outputs"] for found in first_pass]
        loss: dict[str, Tensor] = {}

        def wait_for_loss(states: FinalStates, _: Mapping[str, Any]) -> dict[str, Tensor]:
            """Computes the joint loss with this micro-batch's output, and returns a stand-in with its gradient."""
            own = states.head_logits()
            loss.update(self._loss([own.detach(), *outputs], gradients))
            return {LOSS: (own * gradients[0]).sum()}

        if skipped:
            second_pass[0]["readout"] = wait_for_loss
        else:
            loss = self._loss(outputs, gradients)
        sums = model.run(second_pass, factors, self.batch.fillers, seed, replayed=self.batch.replayable)
        return {name: total for name, total in sums.items() if name != LOSS} | loss

    def _loss(self, outputs: Sequence[Tensor], gradients: Sequence[Tensor] = ()) -> dict[str, Tensor]:
        """Returns this rank's share of the loss, and writes the whole loss's gradient into `gradients`, if given.

        Both sequences have a [rows, width] for each of this rank's micro-batches, where filler rows may come last.
        All data-parallel ranks of the last pipeline stage must call it.
        """
        world, joint = self.world, self.batch.joint
        assert joint is not None
        if world.pipeline.rank < world.pipeline.size - 1:
            return {}
        bounds = list(pairwise(accumulate(joint.sizes, initial=0)))
        own_bounds = bounds[world.data.rank :: world.data.size]
        everything = outputs[0].new_zeros(sum(joint.sizes), outputs[0].shape[1])
        for (start, stop), own in zip(own_bounds, outputs, strict=True):
            everything[start:stop] = own[: stop - start]
        world.data.sum(everything)

        total = everything.new_zeros((), dtype=torch.float64)
        gradient = everything.grad = torch.zeros_like(everything.requires_grad_())
        with torch.set_grad_enabled(bool(gradients)), torch.autocast(world.device.type, enabled=False):
            for part in joint.loss_parts(everything, self.batch.samples) if self.batch.samples else ():
                total += part.detach()
                if gradients:
                    part.backward()
        if gradients:
            world.data.sum(gradient)
            for (start, stop), own in zip(own_bounds, gradients, strict=True):
                own[: stop - start] = gradient[start:stop]
        return {LOSS: total}


def _head_outputs(states: FinalStates, _: Mapping[str, Any]) -> dict[str, Tensor]:
    return {"outputs": states.head_logits()}
