"""Settings that spread a run over ranks or save memory. None of them changes the result."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from megalith.train.config.section import Section


class ParallelConfig(Section):
    """Says how the model is split. The ranks that tensor x context x pipeline leave over are data parallel."""

    tensor: PositiveInt = 1
    """Ranks that split each layer's heads, MLP and vocabulary."""
    sequence: bool = False
    """Tensor-parallel ranks also split norms, dropout and the residual stream by token."""
    context: PositiveInt = 1
    """Ranks that share each sequence: each holds a slice of its tokens, and attends with some of the heads."""
    pipeline: PositiveInt = 1
    """Pipeline stages: ranks that each hold some consecutive layers."""
    virtual_stages: PositiveInt = 1
    """Groups of consecutive layers on each pipeline rank; more of them shrink the pipeline's idle time."""
    encoder_stages: PositiveInt | None = None
    """T5: how many of the pipeline's stages hold the encoder; null divides all the layers evenly."""
    expert: PositiveInt = 1
    """Data- and context-parallel ranks among which the experts are divided."""
    sharding: Literal["none", "optimizer", "gradients", "full"] = "none"
    """What data-parallel ranks split: optimizer state (ZeRO-1), gradients too (2), or weights too (3)."""
    shard_within_node: bool = False
    """Shard only among the ranks of a node, and keep a copy on each node."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Refuses details of pipelines or sharding without them, and encoder stages that leave the decoder none."""
        if self.pipeline == 1:
            self.refuse_changed(
                "parallel", ("virtual_stages", "encoder_stages"), "needs `parallel.pipeline` above 1"
            )
        elif (self.encoder_stages or 0) >= self.pipeline:
            raise ValueError(
                "`parallel.encoder_stages` must be below `parallel.pipeline`, to leave the decoder a stage"
            )
        if self.sharding == "none":
            self.refuse_changed("parallel", ("shard_within_node",), "needs `parallel.sharding` too")
        return self


class MemoryConfig(Section):
    """Says which activations are recomputed or offloaded. Layers are counted within each pipeline stage."""

    recompute: Literal["none", "selective", "full"] = "none"
    """What backward computes again instead of saving: nothing, the attention probabilities, or whole layers."""
    recompute_method: Literal["uniform", "block"] = "uniform"
    """uniform: every layer, in groups of recompute_layers. block: only the first recompute_layers."""
    recompute_layers: NonNegativeInt = 1
    """The layers in each recomputed group (uniform), or the layers that are recomputed (block)."""
    fewer_layers_per_stage: NonNegativeFloat = 0
    """block: each later pipeline rank, having fewer micro-batches in flight, recomputes this many fewer layers."""
    partial_micro_batches: NonNegativeInt | None = None
    """block: of the micro-batches in flight, only this many keep to recompute_layers; the others recompute all."""
    offload: bool = False
    """Keep the tensors that are saved for backward in host memory."""
    offload_layers: NonNegativeInt | None = None
    """How many of the first layers are offloaded; null is all but the last."""
    offload_activations: bool = True
    """Offloading moves saved activations."""
    offload_weights: bool = False
    """Offloading moves saved copies of weights, such as autocast's."""

    @property
    def group_size(self) -> int:
        """Returns how many blocks are recomputed as one group."""
        is_grouped = self.recompute == "full" and self.recompute_method == "uniform"
        return max(1, self.recompute_layers) if is_grouped else 1

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        """Refuses details of recomputation or offloading that would have no effect."""
        if self.recompute == "none":
            self.refuse_changed(
                "memory", ("recompute_method", "recompute_layers"), "needs `memory.recompute` too"
            )
        if self.recompute_method != "block":
            names = ("fewer_layers_per_stage", "partial_micro_batches")
            self.refuse_changed("memory", names, "needs `memory.recompute_method` to be block")
        if not self.offload:
            details = ("offload_layers", "offload_activations", "offload_weights")
            self.refuse_changed("memory", details, "needs `memory.offload` too")
        return self
