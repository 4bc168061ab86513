"""Applies the `memory` settings, which say what is recomputed or offloaded."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import nn

from megalith.parallel import Recomputation, offload_saved_tensors
from megalith.train.config.layout import MemoryConfig
from megalith.train.interfaces.transform import Site, Transform


class Recompute(Transform):
    """Wraps the blocks, or their attention, and decides for each micro-batch which of them recompute or offload."""

    def __init__(self, config: MemoryConfig) -> None:
        self._config = config

    def before_split(self, site: Site) -> None:
        config, layout, self._in_flight = self._config, site.layout, site.in_flight
        self._places = {
            layout.blocks[number]: (place, len(stage))
            for stage in site.stages
            for place, number in enumerate(stage)
        }
        self._usual_limit = config.recompute_layers - int(
            site.world.pipeline.rank * config.fewer_layers_per_stage
        )
        self._limit = len(layout.blocks)
        attentions = set(layout.attentions if config.recompute == "selective" else ())
        self._attentions = [
            (Recomputation(module), place)
            for block, (place, _) in self._places.items()
            for module in block.modules()
            if module in attentions
        ]
        if config.recompute == "full" or config.offload:
            groups = layout.group_blocks(config.group_size) if layout.group_blocks else ()
            for unit in groups or layout.blocks:
                recomputation = Recomputation(unit)
                unit.forward = partial(self._run_unit, unit.forward, recomputation, None if groups else unit)

    def forward(self, micro_batch: int) -> AbstractContextManager[object]:
        config = self._config
        partial_count = (
            self._in_flight if config.partial_micro_batches is None else config.partial_micro_batches
        )
        is_partial = config.recompute_method == "block" and micro_batch % self._in_flight < partial_count
        self._limit = self._usual_limit if is_partial else len(self._places)
        for recomputation, place in self._attentions:
            recomputation.on = place < self._limit
        return nullcontext()

    def _run_unit(
        self,
        forward: Callable[..., Any],
        recomputation: Recomputation,
        block: nn.Module | None,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Runs a block with its recomputation and offloading. If `block` is None, it runs a group of blocks."""
        config = self._config
        place, stage_length = self._places.get(
            next(iter(args[0].values())) if block is None else block, (0, 0)
        )
        recomputation.on = config.recompute == "full" and place < self._limit
        offloads = config.offload and place < (
            stage_length - 1 if config.offload_layers is None else config.offload_layers
        )
        hooks = offload_saved_tensors(activations=config.offload_activations, weights=config.offload_weights)
        with hooks if offloads else nullcontext():
            return forward(*args, **kwargs)
