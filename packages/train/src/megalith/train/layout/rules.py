"""Which layouts can run a model, and which blocks go where. Imports no torch."""

import itertools
import math
from collections.abc import Iterator

from megalith.models import GptConfig, ModelConfig, T5Config
from megalith.train.config.layout import ParallelConfig
from megalith.train.config.optimization import BatchConfig
from megalith.train.errors import TrainError

_SIZES = ("tensor", "pipeline", "virtual_stages", "expert")


def data_ranks(layout: ParallelConfig, ranks: int) -> int:
    return ranks // (layout.tensor * layout.pipeline)


def fewest_ranks(layout: ParallelConfig) -> int:
    return layout.tensor * layout.pipeline * layout.expert


def block_count(model: ModelConfig) -> int:
    return model.num_layers + (model.decoder_layers if isinstance(model, T5Config) else 0)


def shard_limit(layout: ParallelConfig, ranks_per_node: int) -> int | None:
    """The most data-parallel ranks that may share one copy of the state, or None for all."""
    return max(1, ranks_per_node // layout.tensor) if layout.shard_within_node else None


def stage_blocks(model: ModelConfig, layout: ParallelConfig) -> list[range]:
    """The blocks of each stage, in order. The last stages get the fewest, since the head is theirs too."""
    stages = layout.pipeline * layout.virtual_stages
    if layout.encoder_stages is None:
        return _deal(range(block_count(model)), stages)
    in_encoder = layout.encoder_stages * layout.virtual_stages
    decoder = range(model.num_layers, block_count(model))
    return _deal(range(model.num_layers), in_encoder) + _deal(decoder, stages - in_encoder)


def _deal(blocks: range, stages: int) -> list[range]:
    size, extra = divmod(len(blocks), stages)
    ends = itertools.accumulate((size + (stage < extra) for stage in range(stages)), initial=0)
    return [blocks[start:stop] for start, stop in itertools.pairwise(ends)]


def layout_problems(
    model: ModelConfig, layout: ParallelConfig, batch: BatchConfig, ranks: int
) -> Iterator[str]:
    """Why this layout cannot run on so many ranks, if it cannot."""
    for field, size in (
        ("num_heads", model.num_heads),
        ("num_kv_heads", model.num_kv_heads),
        ("ffn_size", model.ffn_width),
    ):
        if size and size % layout.tensor:
            yield f"`parallel.tensor` ({layout.tensor}) does not divide `model.{field}` ({size})"
    if layout.encoder_stages and not isinstance(model, T5Config):
        yield "`parallel.encoder_stages` is for T5 only"
    elif not all(stage_blocks(model, layout)):
        stages = layout.pipeline * layout.virtual_stages
        yield f"`parallel.pipeline` ({layout.pipeline}) makes {stages} stages, and some would have no layer"
    moe = model.moe if isinstance(model, GptConfig) else None
    if _expert_count(model) % layout.expert:
        yield f"`parallel.expert` ({layout.expert}) does not divide `model.moe.num_experts` ({moe and moe.num_experts})"
    if moe and model.ffn_width % (8 * layout.tensor):
        yield f"experts need `model.ffn_size` ({model.ffn_width}) to be a multiple of 8 x `parallel.tensor`"
    if ranks % (layout.tensor * layout.pipeline):
        yield (
            f"`parallel.tensor` x `parallel.pipeline` ({layout.tensor} x {layout.pipeline}) does not divide the "
            f"{ranks} ranks of `hardware.devices`"
        )
        return
    replicas = data_ranks(layout, ranks)
    if replicas % layout.expert:
        yield f"`parallel.expert` ({layout.expert}) does not divide the {replicas} data-parallel ranks"
    unit = batch.micro_size * replicas
    multiple = f"a multiple of `batch.micro_size` x data-parallel ranks ({batch.micro_size} x {replicas})"
    if batch.global_size and (surplus := batch.global_size % unit):
        near = " or ".join(
            str(size) for size in (batch.global_size - surplus, batch.global_size - surplus + unit) if size
        )
        yield f"`batch.global_size` ({batch.global_size}) must be {multiple}, such as {near}"
    if batch.ramp and (batch.ramp[0] % unit or batch.ramp[1] % unit):
        yield f"the start and the increment of `batch.ramp` must each be {multiple}"


def _divisors(number: int) -> list[int]:
    small = [size for size in range(1, math.isqrt(number) + 1) if number % size == 0]
    return sorted({*small, *(number // size for size in small)})


def _expert_count(model: ModelConfig) -> int:
    return model.moe.num_experts if isinstance(model, GptConfig) and model.moe else 1


def possible_layouts(
    model: ModelConfig, wanted: ParallelConfig, batch: BatchConfig, ranks: int
) -> list[ParallelConfig]:
    """Those that differ from `wanted` in their sizes alone, the nearest first."""
    tensors, experts = (_divisors(math.gcd(ranks, size)) for size in (model.num_heads, _expert_count(model)))
    pipelines = [size for size in _divisors(ranks) if size <= block_count(model)]
    virtual = range(1, min(wanted.virtual_stages, block_count(model)) + 1)
    found = []
    for sizes in itertools.product(tensors, pipelines, virtual, experts):
        layout = wanted.model_copy(update=dict(zip(_SIZES, sizes, strict=True)))
        needs_pipeline = layout.virtual_stages > 1
        if (layout.encoder_stages or needs_pipeline) < layout.pipeline and not any(
            layout_problems(model, layout, batch, ranks)
        ):
            found.append(layout)
    return sorted(
        found, key=lambda layout: sum(abs(math.log(getattr(layout, n) / getattr(wanted, n))) for n in _SIZES)
    )


def check_layout(model: ModelConfig, layout: ParallelConfig, batch: BatchConfig, ranks: int) -> None:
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
