"""What a layer declares about itself, as plain data: how it is split, what LoRA adapts, and what it costs.

This package does no communication. The trainer turns the roles here into a parallel plan, and the costs into its
estimates of FLOPs and memory, so a new kind of layer needs no change there.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Literal, NamedTuple

from torch import nn

TensorRole = Literal[
    "column",  # A linear layer that is split by output.
    "row",  # A linear layer that is split by input, and whose results are summed over the ranks.
    "shared_input",  # Applies several layers to one input, which is exchanged once for all of them.
    "shared_column",  # One of those layers, split by output.
    "stacked_column",  # The experts' matrices [experts, out, in], split by output.
    "stacked_row",  # The same, split by input.
    "feeds_shards",  # Its input is needed whole by every rank's shard, so the input's gradient is summed.
    "sums_shards",  # Its output is a partial sum.
    "per_head",  # Every rank has its weights, and applies them to its own heads.
    "per_token",  # Every rank has its weights, and under sequence parallelism applies them to its own tokens.
    "all_tokens",  # It needs whole sequences, so under sequence parallelism its input is gathered.
    "residual_dropout",  # Ranks that hold the same tokens must drop the same entries.
    "scatter_tokens",  # Sequence parallelism starts here.
    "gather_tokens",  # Sequence parallelism ends here.
    "own_heads",  # Each rank keeps its own heads of dimension 1.
    "head_columns",  # An embedding with a column for each head.
]
ContextRole = Literal[
    "own_rows",  # Each rank keeps its own tokens.
    "all_rows",  # The ranks' tokens are joined again.
    "own_heads",  # Each rank keeps its own heads.
    "to_heads",  # Each rank trades all heads of its own tokens for its own heads of all tokens.
    "to_rows",  # The trade back.
]
LoraTarget = Literal["attention_qkv", "attention_output", "mlp_in", "mlp_out"]


class Part(NamedTuple):
    """Describes one child of a layer. A layer lists them in its attribute `parts`, by the child's name."""

    tensor: TensorRole | None = None
    context: ContextRole | None = None
    lora: LoraTarget | None = None
    whole_sequences: bool = False
    """Whether it and its children see all the tokens, even under sequence parallelism."""
    fused_rows: tuple[int, ...] = ()
    """For several projections in one matrix: the rows of each, in a pattern that repeats."""


def named_parts(module: nn.Module, prefix: str = "", whole: bool = False) -> Iterator[tuple[str, Part]]:
    """Yields the full name and the `Part` of every described module inside this one, parents first."""
    parts: Mapping[str, Part] = getattr(module, "parts", {})
    for name in parts:
        getattr(module, name)  # An optional child is None. A misspelt one must not go unsplit in silence.
    for name, child in module.named_children():
        part = parts.get(name)
        sees_all = whole or (part is not None and part.whole_sequences)
        if part is not None:
            yield prefix + name, part._replace(whole_sequences=sees_all)
        yield from named_parts(child, f"{prefix}{name}.", sees_all)


@dataclass(frozen=True)
class Cost:
    """Counts what a layer costs for one token, in numbers of values, before any split. The costs of layers add up."""

    weights: float = 0
    """The entries of matrices that the token is multiplied with."""
    attention_width: float = 0
    """Heads x the mean of the key's and the value's width, in self-attention."""
    exchanged: float = 0
    """The queries, keys, values and results that context parallelism sends between ranks."""
    inner_width: float = 0
    """The width of all the MLPs that the token passes."""
    expert_visits: float = 0
    """The routed experts that the token passes."""
    saved_split: float = 0
    """Activations that are kept for backward, in the compute dtype, and split among tensor-parallel ranks."""
    saved_masks: float = 0
    """Entries of dropout masks, which are split likewise."""
    saved_whole: float = 0
    """Activations in the compute dtype that every tensor-parallel rank keeps whole."""
    saved_fp32: float = 0
    """The same, in fp32."""
    norms: int = 0
    """Norms of the residual stream's width, each of which keeps its input."""
    branches: int = 0
    """Residual branches. Each keeps its input, and the mask of the dropout on its output."""
    encoder_weights: float = 0
    """As `weights`, for each token of the encoder's output that cross-attention reads."""
    encoder_saved: float = 0
    """As `saved_split`, for each of those tokens."""
    split_sizes: Mapping[str, int] = field(default_factory=dict)
    """The sizes that tensor parallelism divides, by the config field that sets them."""

    def __add__(self, other: "Cost") -> "Cost":
        counts = (one.name for one in fields(self) if one.name != "split_sizes")
        sums = {name: getattr(self, name) + getattr(other, name) for name in counts}
        return Cost(**sums, split_sizes={**self.split_sizes, **other.split_sizes})
