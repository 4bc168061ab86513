"""Parallel training for any nn.Module, on PyTorch's distributed engine."""

from megalith.parallel.activations import Recomputation, offload_saved_tensors
from megalith.parallel.checkpoint import FROZEN_PART, SavedTensors, Shard, deal_out, load_shards, save_shards
from megalith.parallel.cluster.environment import Node, is_first_process, launcher_ranks, this_node
from megalith.parallel.cluster.launcher import launch
from megalith.parallel.cluster.rendezvous import join_world
from megalith.parallel.cluster.roll_call import first_difference
from megalith.parallel.communication.peers import Peers
from megalith.parallel.communication.world import Axis, World
from megalith.parallel.errors import CheckpointError, ClusterError, PeerError, RankError
from megalith.parallel.layers.context import AllRows, DealtSum, HeadsForRows, OwnHeads, OwnRows, RowsForHeads
from megalith.parallel.layers.fp8_layers import Fp8Layers, wide_layers
from megalith.parallel.layers.placement import Plan
from megalith.parallel.layers.tensor import (
    Column,
    Exchange,
    PartialGradients,
    Row,
    SharedDropout,
    SharedInput,
    Split,
    Style,
)
from megalith.parallel.layers.vocabulary import VocabularyEmbedding, VocabularyShard
from megalith.parallel.model import ParallelModel
from megalith.parallel.pipeline import Pipeline

__all__ = [
    "FROZEN_PART",
    "AllRows",
    "Axis",
    "CheckpointError",
    "ClusterError",
    "Column",
    "DealtSum",
    "Exchange",
    "Fp8Layers",
    "HeadsForRows",
    "Node",
    "OwnHeads",
    "OwnRows",
    "ParallelModel",
    "PartialGradients",
    "PeerError",
    "Peers",
    "Pipeline",
    "Plan",
    "RankError",
    "Recomputation",
    "Row",
    "RowsForHeads",
    "SavedTensors",
    "Shard",
    "SharedDropout",
    "SharedInput",
    "Split",
    "Style",
    "VocabularyEmbedding",
    "VocabularyShard",
    "World",
    "deal_out",
    "first_difference",
    "is_first_process",
    "join_world",
    "launch",
    "launcher_ranks",
    "load_shards",
    "offload_saved_tensors",
    "save_shards",
    "this_node",
    "wide_layers",
]
