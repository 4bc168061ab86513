"""Parallel training for any nn.Module, on PyTorch's distributed engine."""

from megalith.parallel.launcher import RankError, launch
from megalith.parallel.replicas import Replicas, local_tensor
from megalith.parallel.world import World, join_world, launcher_world_size

__all__ = ["RankError", "Replicas", "World", "join_world", "launch", "launcher_world_size", "local_tensor"]
