"""A stack of blocks, with its positions and its one further norm."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ..config import LayerDescription, TransformerConfig
from ..ops.dropout import Dropout
from ..ops.sequences import Sequences
from ..packing import Selection
from .attention import Context
from .block import Block
from .embeddings import make_embedding
from .norms import make_norm
from .parts import Part
from .positions import alibi_slopes, relative_buckets, rotary_angles
from .routing import RouterStats

Stats = dict[int, RouterStats]
"""By the number of the block that has the experts."""


class BlockGroup(nn.Module):
    """Runs consecutive blocks. It has no parameters, and is the unit that full recomputation repeats."""

    def forward(
        self, blocks: dict[int, nn.Module], x: Tensor, context: Context, selection: Selection | None
    ) -> tuple[Tensor, Stats]:
        """Returns the output of these blocks, and their routers' statistics. `selection` applies to the last block."""
        all_stats = {}
        for number, block in blocks.items():
            x, stats = block(x, context, selection if number == max(blocks) else None)
            if stats is not None:
                all_stats[number] = stats
        return x, all_stats


class Stack(nn.Module):
    """Adds positions and runs the blocks. Its own norm follows pre-norm blocks, or precedes post-norm ones."""

    def __init__(
        self,
        config: TransformerConfig,
        layers: Sequence[LayerDescription],
        *,
        final_dropout: bool = False,
        has_table: bool = True,
    ) -> None:
        super().__init__()
        self.config = config
        self.two_sided = not layers[0].causal
        self.rotaries = {repr(layer.rotary): layer.rotary for layer in layers if layer.rotary}
        if config.positions == "learned" and has_table:
            self.position_embedding = make_embedding(config.max_positions, config.hidden_size)
        elif config.positions == "relative":
            self.relative_bias = make_embedding(config.relative_buckets, config.num_heads)
        self.dropout = Dropout(
            config.hidden_dropout if config.embedding_dropout is None else config.embedding_dropout
        )
        self.blocks = nn.ModuleList(Block(config, layer) for layer in layers)
        is_post = config.norm_position == "post"
        self.norm = nn.Identity() if is_post and not config.norms_embeddings else make_norm(config)
        self.embedding_norm = make_norm(config) if config.norms_embeddings and not is_post else nn.Identity()
        self.final_dropout = Dropout(config.hidden_dropout if final_dropout else 0.0)
        self.group, self.group_size = BlockGroup(), 1
        # The two ends of the residual stream, for whatever would split or widen it.
        self.enter, self.leave = nn.Identity(), nn.Identity()
        self.slopes, self.bias_heads = (
            nn.Identity(),
            nn.Identity(),
        )  # Likewise, for the heads of a position bias.
        self.parts = {
            "dropout": Part("residual_dropout"),
            "final_dropout": Part("residual_dropout"),
            "norm": Part("per_token"),
            "embedding_norm": Part("per_token"),
            "enter": Part("scatter_tokens", "own_rows"),
            "leave": Part("gather_tokens", "all_rows"),
            "slopes": Part("own_heads"),
            "bias_heads": Part(context="own_heads"),
            **({"relative_bias": Part("head_columns")} if config.positions == "relative" else {}),
        }
        self.selects_early = not config.has_position_bias and layers[-1].window is None
        """Whether the last block computes only the selected tokens."""

    def forward(
        self,
        x: Tensor,
        context: Context,
        *,
        positions: Tensor | None = None,
        selection: Selection | None = None,
        stage: range | None = None,
        table: nn.Module | None = None,
    ) -> tuple[Tensor, Stats]:
        """Maps embedded [tokens, hidden] to the final states of all tokens, or of the selected ones.

        With `stage`, only those blocks run, and `x` is what the block before them gave.
        `table` has the learned positions, if they are another stack's.
        """
        config, count = self.config, len(self.blocks)
        stage = stage or range(count)
        if positions is None:
            positions = context.packing.positions()
        if config.positions == "rotary":
            angles = {key: rotary_angles(rotary, positions) for key, rotary in self.rotaries.items()}
            context = context._replace(rotary=angles)
        is_post, early = config.norm_position == "post", selection if self.selects_early else None
        if context.cache is None:
            sequences = self._with_position_bias(context.sequences or Sequences.within(context.packing))
            selected = sequences.asked_by(early.packing) if early else None
            context = context._replace(sequences=sequences, selected_sequences=selected)

        if stage.start == 0:
            if config.scale_embeddings:  # The factor is rounded to the embeddings' dtype, as in Gemma.
                x = x * x.new_full((), config.hidden_size**0.5)
            if config.positions == "learned":
                x = x + (table or self.position_embedding)(positions)
            x = self.dropout((self.norm if is_post else self.embedding_norm)(self.enter(x)))
        all_stats: Stats = {}
        for first in stage[:: self.group_size]:
            blocks = {
                number: self.blocks[number]
                for number in range(first, min(first + self.group_size, stage.stop))
            }
            x, stats = self.group(blocks, x, context, early if count - 1 in blocks else None)
            all_stats |= stats
        if stage.stop == count:
            x = self.leave(self.final_dropout(x if is_post else self.norm(x)))
            x = (early.packing if early else context.packing).trim(x)
            x = x.index_select(0, selection.rows) if selection and not early else x
        return x, all_stats

    def position_bias(self, offsets: Tensor) -> Tensor:
        """Returns the [batch, heads, queries, keys] bias for [batch, queries, keys] key minus query positions."""
        if self.config.positions == "alibi":
            return -self._own_slopes(offsets.device)[..., None, None] * offsets.abs()[:, None]
        buckets = relative_buckets(self.config, offsets, two_sided=self.two_sided)
        return self.bias_heads(self.relative_bias(buckets).permute(0, 3, 1, 2)).contiguous()

    def _own_slopes(self, device: torch.device) -> Tensor:
        """Returns ALiBi's slopes for this rank's heads, [1, heads]."""
        return self.bias_heads(self.slopes(alibi_slopes(self.config.num_heads, device)[None]))

    def _with_position_bias(self, sequences: Sequences) -> Sequences:
        """Returns the sequences with the stack's ALiBi or relative bias, if it has one."""
        real = sequences.keys.real
        if self.config.positions == "alibi":
            return sequences.with_alibi(self._own_slopes(real.device)[0], causal=not self.two_sided)
        if self.config.positions != "relative":
            return sequences
        positions = torch.arange(real.shape[1], device=real.device)[None]
        bias = self.position_bias(positions[:, None] - positions[:, :, None])
        return sequences.with_bias(bias, causal=not self.two_sided)
