"""Which layers recompute or offload what they save, micro-batch by micro-batch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from torch import nn

from megalith.models import Model
from megalith.parallel import Recomputation, offload_saved_tensors
from megalith.train.config.layout import MemoryConfig


class ActivationPolicy:
    def __init__(
        self, model: Model, config: MemoryConfig, stages: Sequence[range], pipeline_rank: int, in_flight: int
    ) -> None:
        """`stages` are this rank's. `in_flight` is how many micro-batches it holds at once."""
        self._config, self._in_flight = config, in_flight
        blocks = model.blocks()
        self._places = {
            blocks[number]: (place, len(stage)) for stage in stages for place, number in enumerate(stage)
        }
        self._usual_limit = config.recompute_layers - int(pipeline_rank * config.fewer_layers_per_stage)
        self._limit = len(blocks)
        self._attentions: list[tuple[Recomputation, int]] = []
        if config.recompute == "selective":
            for block, (place, _) in self._places.items():
                products = (module for name, module in block.named_modules() if name.endswith("_product"))
                self._attentions += [(Recomputation(module), place) for module in products]
        if config.recompute == "full" or config.offload:
            for stack in model.stacks():
                if config.recompute == "full" and config.recompute_method == "uniform":
                    stack.group_size = max(1, config.recompute_layers)
                group: nn.Module = stack.group
                recomputation = Recomputation(group)
                group.forward = partial(self._run_group, group.forward, recomputation)

    def start(self, micro_batch: int) -> None:
        """Call before each forward pass."""
        config = self._config
        partial_count = (
            self._in_flight if config.partial_micro_batches is None else config.partial_micro_batches
        )
        is_partial = config.recompute_method == "block" and micro_batch % self._in_flight < partial_count
        self._limit = self._usual_limit if is_partial else len(self._places)
        for recomputation, place in self._attentions:
            recomputation.on = place < self._limit

    def _run_group(
        self,
        forward: Callable[..., Any],
        recomputation: Recomputation,
        blocks: dict[int, nn.Module],
        *args: Any,
    ) -> Any:
        config = self._config
        place, stage_length = self._places.get(next(iter(blocks.values())), (0, 0))
        recomputation.on = config.recompute == "full" and place < self._limit
        offloads = config.offload and place < (
            stage_length - 1 if config.offload_layers is None else config.offload_layers
        )
        hooks = offload_saved_tensors(activations=config.offload_activations, weights=config.offload_weights)
        with hooks if offloads else nullcontext():
            return forward(blocks, *args)
