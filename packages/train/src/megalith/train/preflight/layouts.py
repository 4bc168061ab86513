"""Checks whether a parallel layout can run a model, and finds the nearest layouts that can."""

import itertools
import math
import re
from collections.abc import Iterator

from megalith.train.config.layout import ParallelConfig
from megalith.train.config.optimization import BatchConfig
from megalith.train.errors import TrainError
from megalith.train.model.blueprint import Blueprint
from megalith.train.model.frozen import frozen_layout
from megalith.train.model.partition import stage_blocks

_SIZES = ("tensor", "pipeline", "virtual_stages", "expert", "context")


def data_ranks(layout: ParallelConfig, ranks: int) -> int:
    """Returns the number of data-parallel ranks, which each take their own share of a batch."""
    return ranks // (layout.tensor * layout.pipeline * layout.context)


def fewest_ranks(layout: ParallelConfig) -> int:
    """Returns the smallest number of ranks on which the layout can run."""
    return layout.tensor * layout.pipeline * math.lcm(layout.expert, layout.context)


def _model_problems(model: Blueprint, layout: ParallelConfig) -> Iterator[str]:
    """Yields the reasons why the model cannot be split this way, whatever the number of ranks is."""
    parts, name = model.layout, model.spec.name
    undeclared = {
        "tensor": (not layout.sequence and parts.tensor_plan is None, "tensor plan"),
        "pipeline": (parts.stages is None, "stages"),
        "context": (parts.context_plan is None, "context plan"),
        "expert": (not any(one.layout.experts for one in (model, *model.frozen_models.values())), "experts"),
    }
    for field, (is_missing, part) in undeclared.items():
        if is_missing and getattr(layout, field) > 1:
            yield f"`parallel.{field}` is {getattr(layout, field)}, but {name} declares no {part}"
    if layout.sequence and parts.sequence_plan is None:
        yield f"`parallel.sequence` is on, but {name} declares no plan for it"
    yield from model.spec.layout_problems(layout)
    if layout.encoder_stages and not (parts.stages and parts.stages.encoder_blocks):
        yield "`parallel.encoder_stages` is for T5 only, or another model with an encoder and a decoder"
    elif parts.stages and layout.pipeline > 1 and not all(stage_blocks(parts, layout)):
        stages = layout.pipeline * layout.virtual_stages
        yield f"`parallel.pipeline` ({layout.pipeline}) makes {stages} stages, and some would have no layer"
    for frozen in model.frozen_models.values():
        for problem in _model_problems(frozen, frozen_layout(frozen.layout, layout)):
            yield f"for {frozen.spec.name}, " + re.sub(r"`model\.([\w.]+)`", r"its \1", problem)


def layout_problems(
    model: Blueprint, layout: ParallelConfig, batch: BatchConfig, ranks: int
) -> Iterator[str]:
    """Yields the reasons why this layout cannot run the model and its batches on so many ranks."""
    yield from _model_problems(model, layout)
    if ranks % (layout.tensor * layout.pipeline):
        yield (
            f"`parallel.tensor` x `parallel.pipeline` ({layout.tensor} x {layout.pipeline}) does not divide the "
            f"{ranks} ranks of `hardware.devices`"
        )
        return
    copies, replicas = ranks // (layout.tensor * layout.pipeline), data_ranks(layout, ranks)
    for field in ("expert", "context"):
        if copies % (size := getattr(layout, field)):
            yield f"`parallel.{field}` ({size}) does not divide the {copies} data-parallel ranks"
    if copies % layout.context:
        return
    unit = batch.micro_size * replicas
    multiple = f"a multiple of `batch.micro_size` x data-parallel ranks ({batch.micro_size} x {replicas})"
    if batch.global_size and (surplus := batch.global_size % unit):
        near = " or ".join(
            str(size) for size in (batch.global_size - surplus, batch.global_size - surplus + unit) if size
        )
        yield f"`batch.global_size` ({batch.global_size}) must be {multiple}, such as {near}"
    if batch.ramp and (batch.ramp[0] % unit or batch.ramp[1] % unit):
        yield f"the start and the increment of `batch.ramp` must each be {multiple}"
    if any(size % unit for _, size in batch.stages or ()):
        yield f"each size of `batch.stages` must be {multiple}"


def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def _suits(model: Blueprint, field: str, size: int) -> bool:
    is_sane = field != "pipeline" or size <= max(1, len(model.layout.blocks))
    return is_sane and not any(_model_problems(model, ParallelConfig().model_copy(update={field: size})))


def possible_layouts(
    model: Blueprint, wanted: ParallelConfig, batch: BatchConfig, ranks: int, any_context: bool = False
) -> list[ParallelConfig]:
    """Returns the working layouts that differ from `wanted` only in their sizes, the nearest first."""
    tensors, pipelines, experts, contexts = (
        [size for size in _divisors(ranks) if _suits(model, field, size)]
        for field in ("tensor", "pipeline", "expert", "context")
    )
    virtual = range(1, max(1, min(wanted.virtual_stages, len(model.layout.blocks))) + 1)
    found = []
    for sizes in itertools.product(
        tensors, pipelines, virtual, experts, contexts if wanted.context > 1 or any_context else [1]
    ):
        layout = wanted.model_copy(update=dict(zip(_SIZES, sizes, strict=True)))
        needs_pipeline = layout.virtual_stages > 1
        if (layout.encoder_stages or needs_pipeline) < layout.pipeline and not any(
            layout_problems(model, layout, batch, ranks)
        ):
            found.append(layout)
    return sorted(
        found, key=lambda layout: sum(abs(math.log(getattr(layout, n) / getattr(wanted, n))) for n in _SIZES)
    )


def check_layout(model: Blueprint, layout: ParallelConfig, batch: BatchConfig, ranks: int) -> None:
    """Raises if the layout cannot run, and names some changes that would work."""
    problems = "; ".join(layout_problems(model, layout, batch, ranks))
    if not problems:
        return
    changes = [
        " ".join(
            f"`parallel.{name}`={getattr(other, name)}"
            for name in _SIZES
            if getattr(other, name) != getattr(layout, name)
        )
        for other in possible_layouts(model, layout, batch, ranks)[:3]
    ]
    if not any(layout_problems(model, layout, batch, needed := fewest_ranks(layout))):
        changes.append(f"`hardware.devices`={needed}")
    raise TrainError(f"{problems}." + "".join(f"\n    This would work: {change}" for change in changes))
