"""Tries the layouts of a run on some GPUs, and keeps the quickest that fits for each way to split the model."""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from megalith.tokenize import TokenizerError
from megalith.train.config.data import PluginData
from megalith.train.config.layout import MemoryConfig, ParallelConfig
from megalith.train.config.run import RunConfig
from megalith.train.errors import TrainError
from megalith.train.model.specs.pretrained import without_unused_heads
from megalith.train.model.specs.workload import Workload, usual_vocabulary
from megalith.train.preflight.layouts import data_ranks, layout_problems, possible_layouts
from megalith.train.preflight.timeline import BatchSizes
from megalith.train.tasks.distillation.teacher import open_teacher
from megalith.train.tasks.shared.text import check_length, named_model, open_tokenizer
from megalith.train.tools.plan.memory import Memory, fullest_rank
from megalith.train.tools.plan.placement import Placement
from megalith.train.tools.plan.speed import step_seconds

logger = logging.getLogger("megalith.train")

_MICRO_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
_LONG = 8192  # Shorter sequences are not worth sharing among ranks.
_VIRTUAL_STAGES = (1, 2, 4)


class Candidate(NamedTuple):
    """Holds a placement with its estimated peak memory and step time."""

    place: Placement
    memory: Memory
    seconds: float

    @classmethod
    def of(cls, place: Placement) -> "Candidate":
        return cls(place, fullest_rank(place), step_seconds(place))


def workload(config: RunConfig) -> Workload:
    """Returns the run's model and sample size. If no tokenizer opens, it warns and assumes the usual vocabulary."""
    if isinstance(data := config.data, PluginData):
        raise TrainError(f"`data.kind` is {data.kind}, and only the built-in tasks' memory can be estimated.")
    model = named_model(config)
    if model.vocab_size is None:
        try:
            size = open_tokenizer(config).vocab_size
        except (TrainError, TokenizerError, OSError):
            size = usual_vocabulary(model)
            logger.warning(
                f"No tokenizer could be opened, so {size:,} tokens are assumed; set `model.vocab_size`."
            )
        model = model.model_copy(update={"vocab_size": size})
    shape = data.sample_shape(model)
    if shape.length_field:
        check_length(model, shape.length, shape.length_field)
    teacher = without_unused_heads(open_teacher(config.teacher).config) if config.teacher else None
    return Workload(model, shape.length, shape.target_length, shape.masked_share, config, teacher)


def own_placement(
    config: RunConfig, work: Workload, ranks: int, ranks_per_node: int, on_gpu: bool = True
) -> Placement:
    """Returns the layout that the settings give, which may be an impossible one."""
    replicas = max(1, data_ranks(config.parallel, ranks))
    batch = config.batch.on(replicas)
    batch = batch.model_copy(update={"global_size": BatchSizes.of(batch, replicas).final, "accumulation": 1})
    precision = config.precision
    if precision.dtype == "auto":
        precision = precision.model_copy(update={"dtype": "bf16"})
    flash = config.hardware.attention in ("auto", "flash")
    return Placement(
        work, config.parallel, config.memory, batch, precision, ranks, ranks_per_node, on_gpu, flash
    )


def is_possible(place: Placement) -> bool:
    """Returns whether `megalith check` would accept the layout."""
    return not any(layout_problems(place.work.blueprint, place.parallel, place.batch, place.ranks))


def fitting_layouts(own: Placement, room: float) -> list[Candidate]:
    """Returns the layouts that fit in `room` bytes, fastest first. They all give the same result as `own`."""
    found = [best for split in _splits(own) if (best := _best_of(split, room))]
    return sorted(found, key=_merit)


def leanest_layout(own: Placement) -> Candidate | None:
    """Returns the layout that needs the least memory, or None if none can run on so many ranks."""
    lean = (
        replace(split, parallel=split.parallel.model_copy(update={"sharding": sharding}), memory=memory)
        for split in _splits(own)
        for sharding in (["optimizer", "full"] if split.replicas > 1 else ["none"])
        for memory in [MemoryConfig(recompute="full")]
    )
    return min(map(Candidate.of, lean), key=lambda candidate: candidate.memory.total, default=None)


def _merit(candidate: Candidate) -> tuple[float, float]:
    return round(candidate.seconds, 6), candidate.memory.total


def _splits(own: Placement) -> Iterator[Placement]:
    """Yields every possible combination of tensor, context, pipeline and expert sizes, with micro-batches of one."""
    single = own.batch.model_copy(update={"micro_size": 1})
    for layout in possible_layouts(
        own.work.blueprint, ParallelConfig(), single, own.ranks, own.work.length >= _LONG
    ):
        if own.ranks_per_node % layout.tensor == 0:  # Between nodes it is too slow to consider.
            yield replace(
                own, parallel=layout.model_copy(update={"sequence": layout.tensor > 1}), batch=single
            )


def _best_of(split: Placement, room: float) -> Candidate | None:
    """Returns the fastest sharding, micro-batch size and recomputation that fit with this split, if any does."""
    shardings: list[dict[str, object]] = [{}]
    if split.replicas > 1:
        has_nodes = 1 < split.ranks_per_node // split.parallel.tensor < split.replicas
        scopes = (False, True) if has_nodes and split.parallel.expert == 1 else (False,)
        shardings += [
            {"sharding": sharding, "shard_within_node": within}
            for sharding, within in itertools.product(("optimizer", "gradients", "full"), scopes)
        ]
    virtual = _VIRTUAL_STAGES if split.parallel.pipeline > 1 else (1,)
    memories = [MemoryConfig(recompute=kind) for kind in ("none", "selective", "full")]
    batches = [split.batch.model_copy(update={"micro_size": size}) for size in _MICRO_SIZES]
    fitting = []
    for stages, sharding in itertools.product(virtual, shardings):
        layout = split.parallel.model_copy(update={"virtual_stages": stages, **sharding})
        tries = list(memories)
        for batch in batches:
            if not is_possible(place := replace(split, parallel=layout, batch=batch)):
                break
            # More recomputation is only slower, and a larger micro-batch needs no less of it.
            while tries and (needed := fullest_rank(place := replace(place, memory=tries[0]))).total > room:
                del tries[0]
            if not tries:
                break
            fitting.append(Candidate(place, needed, step_seconds(place)))
    return min(fitting, key=_merit, default=None)
