"""Runs micro-batches through pipeline stages, on torch's schedules, while their shapes vary."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megalith.parallel.communication.world import World

Activations = Mapping[str, Tensor]
Forward = Callable[[int, int, Activations], tuple[Activations, Tensor | None]]
"""Takes a stage, a micro-batch's number and what the stage received. Returns what it sends, and its loss."""
Shapes = Callable[[int, int], Mapping[str, Sequence[int]]]
"""Takes a stage and a micro-batch's number. Returns the shape of each activation that the stage receives."""


class Pipeline:
    """Runs stage s on pipeline rank s mod ranks, with 1F1B for one stage a rank and interleaved 1F1B for more.

    Torch's schedules need fixed shapes, so activations travel flattened in a buffer that fits the largest micro-
    batch so far, and the loss travels beside them. With one rank this is plain gradient accumulation.
    """

    def __init__(self, world: World, stages_per_rank: int = 1, dtype: torch.dtype = torch.float32) -> None:
        self._world, self._dtype = world, dtype
        self._total = world.pipeline.size * stages_per_rank
        self.stages = range(world.pipeline.rank, self._total, world.pipeline.size)
        """The numbers of this rank's stages."""
        self._buffer_sizes = [0] * (self._total + 1)
        self._modules = [_StageModule(stage, self._total, self._buffer_sizes, dtype) for stage in self.stages]
        self._schedules: dict[bool, tuple[Any, Any]] = {}

    def in_flight(self) -> int:
        """Returns how many forward passes this rank runs before its first backward pass."""
        ranks, later = self._world.pipeline.size, self._world.pipeline.size - self._world.pipeline.rank - 1
        return later + 1 if len(self.stages) == 1 else 2 * later + (len(self.stages) - 1) * ranks + 1

    def run(
        self,
        forward: Forward,
        shapes: Shapes,
        micro_batches: int,
        before_backward: Callable[[bool], None] | None = None,
    ) -> None:
        """Runs the micro-batches and differentiates the sum of their losses. Every pipeline rank must call this.

        `before_backward` is told whether a backward pass is this rank's last. Without it, no backward pass is run.
        """
        if self._total == 1:
            for number in range(micro_batches):
                loss = forward(0, number, {})[1]
                if before_backward and loss is not None:
                    before_backward(number == micro_batches - 1)
                    loss.backward()
            return
        for stage in range(1, self._total):
            sizes = (sum(map(math.prod, shapes(stage, number).values())) for number in range(micro_batches))
            self._buffer_sizes[stage] = max(self._buffer_sizes[stage], *sizes)
        # Counted, because some schedules run the backward passes in reverse order.
        passes_left = reversed(range(micro_batches * len(self._modules)))

        def announce() -> None:
            assert before_backward is not None
            before_backward(next(passes_left) == 0)

        for module in self._modules:
            module.bind(forward, shapes, announce)
        numbers = torch.arange(micro_batches)
        first_inputs = (numbers,) if self.stages[0] == 0 else ()
        is_training = before_backward is not None
        targets = {"target": numbers} if is_training and self.stages[-1] == self._total - 1 else {}
        with torch.set_grad_enabled(is_training):
            self._schedule(micro_batches, is_training).step(
                *first_inputs, number=numbers, return_outputs=False, **targets
            )

    def _schedule(self, micro_batches: int, is_training: bool) -> Any:
        """Returns the schedule for training or for evaluation. It is rebuilt when its sizes change."""
        from torch.distributed import pipelining  # It imports the compiler, which one stage does not need.

        key = (micro_batches, tuple(self._buffer_sizes))
        if self._schedules.get(is_training, (None,))[0] != key:
            stages = [
                self._stage(stage, is_training, module)
                for stage, module in zip(self.stages, self._modules, strict=True)
            ]
            options: dict[str, Any] = {"loss_fn": _total_loss if is_training else None, "scale_grads": False}
            ranks = self._world.pipeline.size
            # The 1F1B schedules do not take every count of micro-batches; the simpler ones do.
            if len(stages) == 1:
                single = (
                    pipelining.Schedule1F1B
                    if is_training and micro_batches >= ranks
                    else pipelining.ScheduleGPipe
                )
                schedule: Any = single(stages[0], micro_batches, **options)
            else:
                fits = is_training and micro_batches % ranks == 0
                looped = pipelining.ScheduleInterleaved1F1B if fits else pipelining.ScheduleLoopedBFS
                schedule = looped(list(stages), micro_batches, **options)
            self._schedules[is_training] = key, schedule
        return self._schedules[is_training][1]

    def _stage(self, stage: int, is_training: bool, module: nn.Module) -> Any:
        """Returns torch's stage for a module. It is given its shapes, so that it runs no pass to find them."""
        from torch.distributed import pipelining

        def examples(boundary: int) -> tuple[Tensor, ...]:
            """Returns meta tensors in the shapes that cross a boundary between stages, for torch's buffers."""
            if boundary == 0:
                return (torch.empty(1, dtype=torch.int64, device="meta"),)
            loss = torch.empty(1, device="meta", requires_grad=is_training)
            buffer = torch.empty(
                self._buffer_sizes[boundary], dtype=self._dtype, device="meta", requires_grad=is_training
            )
            return (loss,) if boundary == self._total else (buffer, loss)

        world = self._world
        return pipelining.PipelineStage(
            module,
            stage,
            self._total,
            world.device,
            examples(stage),
            examples(stage + 1),
            group=world.pipeline.group,
        )


def _total_loss(carried: Tensor, _: Tensor) -> Tensor:
    return carried.sum()


class _StageModule(nn.Module):
    """Unpacks what a stage receives, runs the stage, and packs what it sends.

    It holds no parameters, so that torch's schedule leaves the reduction of gradients to `before_backward`.
    """

    def __init__(self, stage: int, total: int, buffer_sizes: list[int], dtype: torch.dtype) -> None:
        super().__init__()
        self._stage, self._is_last, self._buffer_sizes, self._dtype = (
            stage,
            stage == total - 1,
            buffer_sizes,
            dtype,
        )

    def bind(self, forward: Forward, shapes: Shapes, announce: Callable[[], None]) -> None:
        """Sets the functions for the next run. `announce` is called as each backward pass begins."""
        self._forward, self._shapes, self._announce = forward, shapes, announce

    def forward(self, *inputs: Tensor, number: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """Unpacks the flat buffer that it received, runs the stage, and packs the activations for the next.

        The loss so far travels beside the buffer, and is all that the last stage returns.
        """
        micro_batch, received = int(number), {}
        if self._stage:
            shapes = self._shapes(self._stage, micro_batch)
            sizes = [math.prod(shape) for shape in shapes.values()]
            parts = inputs[0].split([*sizes, len(inputs[0]) - sum(sizes)])
            received = {
                name: part.view(*shape) for (name, shape), part in zip(shapes.items(), parts, strict=False)
            }
        activations, loss = self._forward(self._stage, micro_batch, received)

        sent = []
        if not self._is_last:
            shapes = self._shapes(self._stage + 1, micro_batch)
            if wrong := [name for name, shape in shapes.items() if activations[name].shape != tuple(shape)]:
                raise ValueError(f"stage {self._stage} sends {wrong[0]} in another shape than was announced")
            sent = [activations[name].flatten().to(self._dtype) for name in shapes]
            sent.append(sent[0].new_zeros(self._buffer_sizes[self._stage + 1] - sum(map(len, sent))))
        # With a gradient, so that a stage whose weights are all frozen still has a backward pass.
        carried = inputs[1] if self._stage else torch.zeros(1, device=sent[0].device, requires_grad=True)
        carried = carried + (0 if loss is None else loss.float())
        outputs = _Announce.apply(self._announce, carried, *([torch.cat(sent)] if sent else []))
        return outputs[0] if self._is_last else (outputs[1], outputs[0])


class _Announce(torch.autograd.Function):
    """Passes a stage's outputs through, and calls a function as their backward pass begins."""

    @staticmethod
    def forward(ctx: Any, announce: Callable[[], None], *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.announce = announce
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.announce()
        return None, *gradients
