"""Lets every rank of a pipeline call the whole model, as decoding does, although each has only some of the blocks."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from megalith.parallel import Axis
from megalith.train.interfaces.spec import Stages


@contextmanager
def relaying(
    blocks: Sequence[nn.Module],
    staging: Stages,
    stages: Sequence[range],
    own: Collection[int],
    pipeline: Axis,
) -> Iterator[None]:
    """Makes this rank skip the blocks outside its `own` stages, and take each stage's result from its owner."""
    originals = {block: block.forward for block in blocks}
    for stage, numbers in enumerate(stages):
        for number in numbers:
            forward = originals[blocks[number]] if stage in own else None
            ends_run = number == numbers[-1] or number + 1 == staging.encoder_blocks
            share = partial(pipeline.broadcast, source=stage % pipeline.size) if ends_run else None
            blocks[number].forward = partial(_relay, staging, forward, share)
    try:
        yield
    finally:
        for block, original in originals.items():
            block.forward = original


def _relay(
    staging: Stages,
    forward: Callable[..., Any] | None,
    share: Callable[[Tensor], Tensor] | None,
    x: Tensor,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Stands in for a block: runs it if this rank has it, and then shares the result if it ends a stage."""
    result = forward(x, *args, **kwargs) if forward else x
    x = result[0] if isinstance(result, tuple) else result
    return staging.block_result(share(x.clone()) if share else x)
