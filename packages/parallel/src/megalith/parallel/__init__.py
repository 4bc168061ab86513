"""Parallel training for any nn.Module, on PyTorch's distributed engine."""

from megalith.parallel.checkpoint import SavedTensors, Shard, load_shards, save_shards
from megalith.parallel.cluster import Node, launcher_ranks, this_node
from megalith.parallel.errors import CheckpointError, PeerError, RankError
from megalith.parallel.launcher import launch
from megalith.parallel.memory import Recomputation, offload_saved_tensors
from megalith.parallel.model import ParallelModel
from megalith.parallel.pipeline import Pipeline
from megalith.parallel.tensor import (
    Column,
    Exchange,
    PartialGradients,
    Row,
    SharedDropout,
    Split,
    Style,
)
from megalith.parallel.vocabulary import VocabularyEmbedding, VocabularyShard
from megalith.parallel.world import Axis, World, join_world

__all__ = [
    "Axis",
    "CheckpointError",
    "Column",
    "Exchange",
    "Node",
    "ParallelModel",
    "PartialGradients",
    "PeerError",
    "Pipeline",
    "RankError",
    "Recomputation",
    "Row",
    "SavedTensors",
    "Shard",
    "SharedDropout",
    "Split",
    "Style",
    "VocabularyEmbedding",
    "VocabularyShard",
    "World",
    "join_world",
    "launch",
    "launcher_ranks",
    "load_shards",
    "offload_saved_tensors",
    "save_shards",
    "this_node",
]
