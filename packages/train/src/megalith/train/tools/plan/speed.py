"""Estimates what a step communicates, and a rough time for it, which serves only to rank layouts."""

from typing import NamedTuple

from megalith.train.tools.plan.placement import Placement

# Round figures for a node of recent data-centre GPUs. Only their ratios matter.
_FLOPS = 400e12
_BYTES_PER_SECOND_IN_NODE = 200e9
_BYTES_PER_SECOND_BETWEEN_NODES = 25e9
_SECONDS_PER_BLOCK_PASS = 1e-3  # For launching its kernels, however little they have to do.
_EXPOSED_SHARE = 0.5  # Of data-parallel traffic, which partly overlaps forward and backward.


class Traffic(NamedTuple):
    """Holds the bytes that a rank sends in one step along each axis, with ring collectives."""

    tensor: float
    context: float
    pipeline: float
    expert: float
    data: float


def bubble(place: Placement) -> float:
    """Returns the share of a step that a pipeline rank spends waiting for the pipeline to fill and drain."""
    ranks, per_rank, count = place.parallel.pipeline, place.parallel.virtual_stages, place.micro_batches
    # With fewer micro-batches than ranks, a rank also waits for each one to come round again.
    return 1 - per_rank * count / (per_rank * max(count, ranks) + min(count, ranks) - 1)


def traffic(place: Placement) -> Traffic:
    """Returns the traffic of the pipeline rank that sends the most."""
    ranks = range(place.parallel.pipeline)
    own = max((rank_traffic(place, rank) for rank in {*ranks[:2], ranks[-1]}), key=sum)
    if place.teacher is None:
        return own
    # A teacher has no backward pass, but its activations share the pipeline's buffers in both directions.
    tensor, context, pipeline, expert, _ = traffic(place.teacher)
    weights = place.teacher.parameters(place.teacher.stages(0))
    gathered = (sum(weights) - place.teacher.owned(weights)) * place.weight_bytes * place.micro_batches
    return Traffic(
        *map(sum, zip(own, (tensor / 2, context / 2, pipeline, expert / 2, gathered), strict=True))
    )


def rank_traffic(place: Placement, pipeline_rank: int) -> Traffic:
    """Returns the traffic of one pipeline rank."""
    work, layout, stages = place.work, place.parallel, place.stages(pipeline_rank)
    last_block = place.all_stages[-1][-1]
    row = place.micro_batches * place.samples * work.model.hidden_size
    summed = routed = traded = 0.0
    for stage in stages:
        redone = len(place.recomputed(stage, pipeline_rank)) / len(stage) * (place.memory.recompute == "full")
        for block, count in work.kinds(stage):
            # Each branch sums its output going forward, and its input's gradient going back.
            passes, cost, cross = count * (2 + redone), work.costs[block], work.is_cross_attending(block)
            summed += passes * cost.branches * work.tokens(block) + count * cross * work.length
            traded += passes * work.tokens(block) * cost.exchanged / work.model.hidden_size
            routed += passes * 2 * work.tokens(block) * cost.expert_visits
        summed += work.length * (stage.start == 0) + work.predicted * (stage[-1] == last_block)
    edges = [edge for stage in stages for edge in (stage.start, stage.stop) if edge <= last_block]
    passed = (
        row * place.residual_bytes * sum(work.received_rows(edge, place.sequence_ranks) for edge in edges)
    )
    if layout.pipeline > 1 and work.model.tie_embeddings and pipeline_rank in (0, layout.pipeline - 1):
        passed += (
            4 * (work.model.vocab_size or 0) * work.model.hidden_size / layout.tensor / place.shard_ranks
        )
    return Traffic(
        row * place.compute_bytes * summed * 2 * _ring(layout.tensor),
        row * place.compute_bytes * traded / layout.tensor * _ring(layout.context),
        passed,
        row * place.compute_bytes * routed * _ring(layout.expert),
        sum(_data_traffic(place, pipeline_rank)),
    )


def _data_traffic(place: Placement, pipeline_rank: int) -> tuple[float, float]:
    """Returns the data-parallel bytes sent within a group that shards the weights, and between such groups."""
    sharding, passes = place.parallel.sharding, place.micro_batches
    parameters = place.parameters(place.stages(pipeline_rank))
    reductions = passes if sharding in ("gradients", "full") else 1
    gathers = 2 * passes if sharding == "full" else 1
    elsewhere = sum(parameters) - place.owned(parameters)
    sharing = elsewhere * (gathers * place.weight_bytes + reductions * place.reduce_bytes)
    dense, expert = (place.owned(parameters._replace(**{other: 0})) for other in ("expert", "dense"))
    copies = place.replicas // place.shard_ranks
    if place.parallel.expert > 1:
        expert_copies = place.replicas // place.parallel.expert if sharding == "none" else 1
    else:
        expert_copies = copies
    return sharing, 2 * reductions * place.reduce_bytes * (
        dense * _ring(copies) + expert * _ring(expert_copies)
    )


def _ring(ranks: int) -> float:
    """Returns the share of a tensor that each rank sends in one ring all-gather or reduce-scatter."""
    return (ranks - 1) / ranks


def step_seconds(place: Placement) -> float:
    """Returns a rough time for one step, from its arithmetic, its traffic and the pipeline's bubble."""
    layout, sent = place.parallel, traffic(place)

    def seconds(size: float, span: int) -> float:
        """Returns the time to send `size` bytes in a group that is spread over `span` neighbouring ranks."""
        is_local = span <= place.ranks_per_node and (
            place.ranks_per_node % span == 0 or place.ranks == place.ranks_per_node
        )
        return size / (_BYTES_PER_SECOND_IN_NODE if is_local else _BYTES_PER_SECOND_BETWEEN_NODES)

    slowest = max(_pass_seconds(place, rank) for rank in {0, layout.pipeline - 1})
    busy = place.micro_batches * slowest + seconds(sent.tensor, layout.tensor)
    busy += seconds(sent.context, layout.tensor * layout.context)
    busy += seconds(sent.expert, layout.tensor * layout.expert) + seconds(sent.pipeline, place.ranks)
    sharing, between_copies = _data_traffic(place, 0)
    data = seconds(sharing, layout.tensor * place.shard_ranks)
    data += seconds(between_copies, layout.tensor * place.replicas)
    return busy / (1 - bubble(place)) + _EXPOSED_SHARE * data


def _pass_seconds(place: Placement, pipeline_rank: int) -> float:
    """Returns the time of one micro-batch's forward and backward passes through a rank's stages."""
    work, model, tensor = place.work, place.work.model, place.parallel.tensor
    per_product = 2 * place.samples / _FLOPS
    total = 0.0
    for stage in place.stages(pipeline_rank):
        redone = len(place.recomputed(stage, pipeline_rank)) / len(stage)
        for block, count in work.kinds(stage):
            dense, expert = work.parameters((range(block, block + 1),), tensor, True)
            moe, cost, tokens = work.layers[block].moe, work.costs[block], work.tokens(block)
            linear = tokens * (dense + (expert * cost.expert_visits / moe.num_experts if moe else 0))
            attention = 2 * tokens * work.visible_keys(block) * cost.attention_width / tensor
            again = redone * (attention + linear * (place.memory.recompute == "full"))
            total += count * (per_product * (3 * (linear + attention) + again) + _SECONDS_PER_BLOCK_PASS)
        if stage is place.all_stages[-1]:
            total += per_product * 3 * work.predicted * (model.vocab_size or 0) * model.hidden_size / tensor
    # A teacher makes only the forward pass, which is a third of the work.
    return total + (_pass_seconds(place.teacher, pipeline_rank) / 3 if place.teacher else 0)
