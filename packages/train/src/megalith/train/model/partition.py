"""Decides which blocks each pipeline stage gets, and how many ranks share the sharded state."""

import itertools

from megalith.train.config.layout import ParallelConfig
from megalith.train.interfaces.spec import Layout


def shard_limit(layout: ParallelConfig, ranks_per_node: int) -> int | None:
    """Returns the most data-parallel ranks that may share one copy of the state, or None for all."""
    return max(1, ranks_per_node // layout.tensor) if layout.shard_within_node else None


def stage_blocks(parts: Layout, layout: ParallelConfig) -> list[range]:
    """Returns the blocks of each stage, in order. The last stages get the fewest, since the head is theirs too."""
    stages, blocks = layout.pipeline * layout.virtual_stages, range(len(parts.blocks))
    encoder = parts.stages.encoder_blocks if parts.stages else None
    if layout.encoder_stages is None or encoder is None:
        return _split_evenly(blocks, stages)
    in_encoder = layout.encoder_stages * layout.virtual_stages
    return _split_evenly(blocks[:encoder], in_encoder) + _split_evenly(blocks[encoder:], stages - in_encoder)


def _split_evenly(blocks: range, stages: int) -> list[range]:
    """Splits the blocks into consecutive ranges, of which the first may be one longer than the last."""
    size, extra = divmod(len(blocks), stages)
    ends = itertools.accumulate((size + (stage < extra) for stage in range(stages)), initial=0)
    return [blocks[start:stop] for start, stop in itertools.pairwise(ends)]
