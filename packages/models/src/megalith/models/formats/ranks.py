"""Reads the folders in which NeMo and Megatron-LM put each rank's file."""

import itertools
import re
from collections.abc import Mapping
from typing import Any

from ..errors import ModelError
from ..tensors.accounting import tracked
from .byte_ranges import ByteRange
from .megatron_weights import Stage
from .torch_files import read_torch_file, tensors_in

Ranks = dict[tuple[int, int], dict[str, Any]]
"""What each rank saved, by its tensor and pipeline ranks."""

RANK_FOLDER = re.compile(r"(?:mp|tp)_rank_(\d\d)(?:_(?:pp_rank_)?(\d{3}))?")


def read_ranks(members: Mapping[str, ByteRange], *filenames: str) -> Ranks:
    """Reads the files of those names that lie in rank folders."""
    ranks = {}
    for path, region in members.items():
        folder, _, filename = path.rpartition("/")
        if filename in filenames and (match := RANK_FOLDER.fullmatch(folder)):
            ranks[int(match[1]), int(match[2] or 0)] = read_rank(region)
    return dict(sorted(ranks.items()))


def read_rank(region: ByteRange) -> dict[str, Any]:
    """Returns the dict in one rank's file, with lazy tensors."""
    content = read_torch_file(region)
    if not isinstance(content, dict):
        raise ModelError(
            f"{region.name} holds a pickled object, not a checkpoint; save its state_dict instead"
        )
    return content


def stages_of(name: str, ranks: Ranks, tensor_size: int, pipeline_size: int) -> list[Stage]:
    """Returns the pipeline stages in the order of their layers.

    Raises if a rank is missing; the sizes are the least that there should be.
    """
    tensor_ranks = range(max(tensor_size, *(tensor + 1 for tensor, _ in ranks)))
    pipeline_ranks = range(max(pipeline_size, *(pipeline + 1 for _, pipeline in ranks)))
    if missing := [rank for rank in itertools.product(tensor_ranks, pipeline_ranks) if rank not in ranks]:
        shards = "; ".join(
            f"tensor rank {tensor} of pipeline rank {pipeline}" for tensor, pipeline in missing
        )
        raise ModelError(f"{name} lacks the shards of {shards}. Copy the folders of all its ranks")
    first = ranks[0, 0]
    virtual = list(itertools.takewhile(first.__contains__, (f"model{n}" for n in itertools.count())))
    keys: list[str | None] = [*virtual] or [next((k for k in ("state_dict", "model") if k in first), None)]
    return [
        [
            tracked(tensors_in(ranks[tensor, pipeline].get(key) if key else ranks[tensor, pipeline]))
            for tensor in tensor_ranks
        ]
        for key in keys
        for pipeline in pipeline_ranks
    ]
