"""A run's settings on a number of ranks, and the sizes that follow from them."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from megalith.models import BIASED_ATTENTION_MAX_WIDTH
from megalith.train.config.layout import MemoryConfig, ParallelConfig
from megalith.train.config.optimization import BatchConfig, PrecisionConfig
from megalith.train.model.frozen import frozen_layout
from megalith.train.model.partition import shard_limit, stage_blocks
from megalith.train.model.specs.workload import Counted, Parameters, Workload
from megalith.train.preflight.layouts import data_ranks


@dataclass(frozen=True)
class Placement:
    """Describes a run on some ranks. Its layout must be possible, and its batch size and dtype settled."""

    work: Workload
    parallel: ParallelConfig
    memory: MemoryConfig
    batch: BatchConfig
    precision: PrecisionConfig
    ranks: int
    ranks_per_node: int
    on_gpu: bool = True
    allows_flash: bool = True

    @property
    def data_ranks(self) -> int:
        return data_ranks(self.parallel, self.ranks)

    @property
    def replicas(self) -> int:
        """Returns the number of ranks that have the same weights, or shard them among themselves."""
        return self.data_ranks * self.parallel.context

    @property
    def samples(self) -> float:
        """Returns how many samples' worth of a micro-batch's tokens one rank holds."""
        return self.batch.micro_size / self.parallel.context

    @property
    def micro_batches(self) -> int:
        assert self.batch.global_size is not None
        return self.batch.global_size // (self.batch.micro_size * self.data_ranks)

    @property
    def sequence_ranks(self) -> int:
        return self.parallel.tensor if self.parallel.sequence else 1

    @property
    def shard_ranks(self) -> int:
        """Returns the number of ranks among which the weights outside the experts are sharded."""
        if self.parallel.sharding == "none":
            return 1
        return math.gcd(shard_limit(self.parallel, self.ranks_per_node) or 0, self.replicas)

    @property
    def fuses_bias(self) -> bool:
        """Returns whether the Triton kernel takes a position bias, so that no scores are stored."""
        model = self.work.model
        fits = model.has_position_bias and model.head_width <= BIASED_ATTENTION_MAX_WIDTH
        return fits and self.on_gpu and self.allows_flash and self.compute_bytes == 2

    @property
    def compute_bytes(self) -> int:
        return 4 if self.precision.dtype == "fp32" else 2

    @property
    def weight_bytes(self) -> int:
        return self.compute_bytes if self.precision.half_weights else 4

    @property
    def residual_bytes(self) -> int:
        return 4 if self.precision.fp32_residual else self.weight_bytes

    @property
    def reduce_bytes(self) -> int:
        return 4 if self.precision.reduce_dtype == "fp32" else 2

    @cached_property
    def all_stages(self) -> list[range]:
        return stage_blocks(self.work.blueprint.layout, self.parallel)

    @cached_property
    def teacher(self) -> "Placement | None":
        """Returns the same for the run's frozen teacher, if it has one."""
        work = self.work.teacher
        if work is None:
            return None
        return replace(
            self,
            work=work,
            parallel=frozen_layout(work.blueprint.layout, self.parallel),
            memory=MemoryConfig(),
        )

    def stages(self, pipeline_rank: int) -> tuple[range, ...]:
        """Returns the ranges of blocks that one pipeline rank runs."""
        return tuple(self.all_stages[pipeline_rank :: self.parallel.pipeline])

    def parameters(
        self, stages: tuple[range, ...], *, inside: bool = True, outside: bool = True, of: Counted = "weights"
    ) -> Parameters:
        """Counts the parameters that one rank computes with, inside those stages' blocks and outside them."""
        places = [True] * inside + [False] * outside
        parts = [self.work.parameters(stages, self.parallel.tensor, place, of) for place in places]
        return Parameters(sum(p.dense for p in parts), sum(p.expert for p in parts) / self.parallel.expert)

    def owned(self, parameters: Parameters) -> float:
        """Returns how many of these parameters a rank keeps the fp32 master weights of."""
        is_apart = self.parallel.expert > 1 and self.parallel.sharding != "none"
        expert_ranks = self.replicas // self.parallel.expert if is_apart else self.shard_ranks
        return parameters.dense / self.shard_ranks + parameters.expert / expert_ranks

    def recomputed(self, stage: range, pipeline_rank: int) -> range:
        """Returns the blocks of a stage that recompute, wholly or selectively."""
        memory = self.memory
        if memory.recompute_method == "block":
            return stage[
                : max(0, memory.recompute_layers - int(pipeline_rank * memory.fewer_layers_per_stage))
            ]
        return stage[:0] if memory.recompute == "none" else stage
