"""Estimates the memory that a rank's tensors take at the peak of a training step."""

from typing import NamedTuple

from megalith.train.tools.plan import activations
from megalith.train.tools.plan.placement import Placement


class Memory(NamedTuple):
    """Holds a rank's memory in bytes. Each part is at its own peak."""

    weights: float
    """The fp32 master weights, and any half-precision copies."""
    gradients: float
    optimizer: float
    activations: float
    """With the pipeline's buffers and the scratch space of forward and backward."""
    total: float
    """The peak, which is below the parts' sum where activations are freed as gradients appear."""


def fullest_rank(place: Placement) -> Memory:
    """Returns the memory of the pipeline rank that needs the most."""
    # Of stages that are alike the earliest holds the most, so only the first two and the last two can be it.
    ranks = range(place.parallel.pipeline)
    return max((rank_memory(place, rank) for rank in {*ranks[:2], *ranks[-2:]}), key=lambda m: m.total)


def rank_memory(place: Placement, pipeline_rank: int) -> Memory:
    """Returns the memory of one pipeline rank."""
    stages, sharding = place.stages(pipeline_rank), place.parallel.sharding
    parameters = place.parameters(stages)
    held, owned = sum(parameters), place.owned(parameters)
    outside = sum(place.parameters(stages, inside=False))
    block = max(sum(place.parameters((range(n, n + 1),), outside=False)) for n in stages[-1][-2:])

    # Frozen weights have no gradients and no state.
    trained = place.parameters(stages, of="gradients")
    largest_unit = max(
        sum(place.parameters(stages, inside=False, of="gradients")),
        *(sum(place.parameters((range(n, n + 1),), outside=False, of="gradients")) for n in stages[-1][-2:]),
    )
    reduced = 4 * place.owned(trained)

    is_sharded, is_half = place.shard_ranks > 1, place.weight_bytes < 4
    if is_sharded and sharding in ("gradients", "full"):
        # With full sharding only the block that runs and the next one are whole.
        working = min(held, outside + 2 * block) if sharding == "full" else held
        frozen, accumulated, is_flat = owned - place.owned(trained), reduced, False
    else:
        working = sum(trained) * (is_half or is_sharded)
        frozen, accumulated = held - sum(trained), 4 * sum(trained)
        is_flat = place.on_gpu or is_half or place.replicas > 1  # Then the gradients are never freed.
    # A unit's gradient may be copied into a buffer, whose reduction overlaps the next unit's backward pass.
    is_staged = is_sharded or (place.replicas > 1 and place.reduce_bytes < 4)
    in_transit = (2 * place.reduce_bytes * is_staged + place.weight_bytes) * largest_unit

    saved, scratch, buffers = _activations(place, pipeline_rank)
    in_flight = _in_flight(place, pipeline_rank)
    # Unless every forward pass comes first, a later one starts when all the gradients already exist.
    alternates = in_flight < place.micro_batches * len(stages)
    freed = 1 if alternates else 1 + (len(stages) - 1) * min(place.micro_batches, place.parallel.pipeline)
    still_saved = saved * (1 - freed / in_flight)
    as_backward_starts = (accumulated * (alternates or is_flat), saved + scratch + buffers)
    as_backward_ends = (max(accumulated, reduced) + in_transit, still_saved + buffers)
    weights = 4 * place.owned(trained) + (frozen + working) * place.weight_bytes
    optimizer = 4 * place.owned(place.parameters(stages, of="state"))
    weights += _frozen_weights(place.teacher, pipeline_rank) if place.teacher else 0
    peak = weights + optimizer + max(sum(as_backward_starts), sum(as_backward_ends))
    return Memory(weights, as_backward_ends[0], optimizer, as_backward_starts[1], peak)


def _frozen_weights(place: Placement, pipeline_rank: int) -> float:
    """Returns the bytes of a frozen model's weights, which have no fp32 masters beside half-precision ones."""
    stages = place.stages(pipeline_rank)
    parameters = place.parameters(stages)
    count = place.owned(parameters)
    if place.shard_ranks > 1:  # The block that runs and the next one are whole.
        block = max(sum(place.parameters((range(n, n + 1),), outside=False)) for n in stages[-1][-2:])
        count += min(sum(parameters), sum(place.parameters(stages, inside=False)) + 2 * block)
    return count * place.weight_bytes


def _in_flight(place: Placement, pipeline_rank: int) -> int:
    """Returns how many forward passes through a stage a rank makes before its first backward pass."""
    ranks, per_rank, count = place.parallel.pipeline, place.parallel.virtual_stages, place.micro_batches
    later = ranks - pipeline_rank - 1
    if per_rank == 1:
        return count if count < ranks else later + 1
    return (
        count * per_rank if count % ranks else min(count * per_rank, 2 * later + (per_rank - 1) * ranks + 1)
    )


def _activations(place: Placement, pipeline_rank: int) -> tuple[float, float, float]:
    """Returns the bytes saved for backward, the temporary bytes on top of them, and the pipeline's buffers."""
    stages, last_block = place.stages(pipeline_rank), place.all_stages[-1][-1]
    in_flight = _in_flight(place, pipeline_rank)
    saved = sum(_stage_saves(place, stage, pipeline_rank) for stage in stages) * in_flight / len(stages)
    scratch = max(activations.backward_scratch(place, n) + _redone(place, n) for n in stages[-1][-2:])
    if stages[-1][-1] == last_block:
        of_rows, of_matrix = activations.head_saves(place)
        waiting = place.micro_batches - 1 if in_flight >= place.micro_batches * len(stages) else 0
        saved += of_matrix + waiting * (of_rows + of_matrix)
        # A teacher's chunk of logits stands beside the student's.
        of_teacher = activations.head_scratch(place.teacher) if place.teacher else 0
        scratch = max(scratch, of_rows + activations.head_scratch(place) + of_teacher)
    if (
        teacher := place.teacher
    ):  # Its forward pass holds one block's activations, before the student's begins.
        blocks = teacher.stages(pipeline_rank)[-1][-2:]
        scratch = max(scratch, max(activations.block_saves(teacher, n) for n in blocks) - saved / in_flight)

    # The pipeline engine keeps a buffer for every micro-batch of a step, in each direction.
    exchanged = sum(_exchanged(one, pipeline_rank) for one in (place, place.teacher) if one)
    return saved, scratch, exchanged * (place.micro_batches + in_flight / len(stages))


def _exchanged(place: Placement, pipeline_rank: int) -> float:
    """Returns the bytes of one micro-batch's activations that a pipeline rank receives and sends."""
    stages, last_block = place.stages(pipeline_rank), place.all_stages[-1][-1]
    edges = [edge for stage in stages for edge in (stage.start, stage.stop) if edge <= last_block]
    rows = sum(place.work.received_rows(edge, place.sequence_ranks) for edge in edges)
    return rows * place.batch.micro_size * place.work.model.hidden_size * place.residual_bytes


def _stage_saves(place: Placement, stage: range, pipeline_rank: int) -> float:
    """Returns the bytes that one micro-batch leaves on the device in a stage, after recomputation and offloading."""
    memory, recomputed = place.memory, place.recomputed(stage, pipeline_rank)
    offloads = memory.offload and memory.offload_activations and place.on_gpu
    on_host = (len(stage) - 1 if memory.offload_layers is None else memory.offload_layers) * offloads
    total = 0.0
    for block, count in place.work.kinds(recomputed[on_host:]):
        if memory.recompute == "full":
            total += count * activations.block_input(place, block) / _group_size(place)
        else:
            total += count * activations.block_saves(place, block)
    for block, count in place.work.kinds(stage[max(on_host, len(recomputed)) :]):
        total += count * (activations.block_saves(place, block) + activations.attention_saves(place, block))
    return total


def _redone(place: Placement, block: int) -> float:
    """Returns the bytes that recomputation, or a fetch from the host, brings back at once."""
    attention = activations.attention_saves(place, block)
    if place.memory.recompute == "full" or place.memory.offload:
        return _group_size(place) * (activations.block_saves(place, block) + attention)
    return attention * (place.memory.recompute == "selective")


def _group_size(place: Placement) -> int:
    """Returns how many blocks are recomputed as one unit."""
    is_grouped = place.memory.recompute == "full" and place.memory.recompute_method == "uniform"
    return min(max(1, place.memory.recompute_layers), len(place.all_stages[0])) if is_grouped else 1
