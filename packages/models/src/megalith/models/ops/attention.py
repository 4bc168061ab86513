"""softmax(QK')V, on a padded batch or on spans. It has no parameters, and selective recomputation repeats it."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..config import TransformerConfig
from .devices import is_eager_cpu
from .dropout import Dropout
from .flex_attention import flex_product
from .torch_internals import variable_length_attention
from .varlen import Spans

CAUSAL_BAND = 128


def causal_mask(length: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril()


class _Product(nn.Module):
    def __init__(self, config: TransformerConfig, number: int = 0) -> None:
        """`number` is the block's, from 0."""
        super().__init__()
        self.bias_scale = number + 1.0 if config.scale_by_layer else 1.0
        self.scale = config.head_width**-0.5 if config.scale_attention else self.bias_scale
        self.window: int | None = getattr(config, "window", None)
        self.dropout = Dropout(config.attention_dropout)

    @property
    def rate(self) -> float:
        return self.dropout.p if self.training else 0.0

    def _dense(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        """Takes [batch, heads, length, head size]; returns [batch, length, heads, head size]."""
        if causal and self.window and query.shape[2] > self.window:
            return self._in_windows(query, key, value, self.window)
        if mask is not None and mask.is_floating_point():
            mask = self._scaled(mask).to(query.dtype)
        if self.rate and is_eager_cpu(query):
            key, value = key.contiguous(), value.contiguous()
            if causal:
                return self._in_causal_bands(query, key, value)
            return self._spelled_out(query, key, value, mask).transpose(1, 2)
        grouped = query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, self.rate, causal, scale=self.scale, enable_gqa=grouped
        ).transpose(1, 2)

    def _scaled(self, bias: Tensor) -> Tensor:
        return bias if self.bias_scale == 1 else bias * self.bias_scale

    def _in_windows(self, query: Tensor, key: Tensor, value: Tensor, window: int) -> Tensor:
        """After the first, each run of `window` queries meets its own keys and the run before them."""
        batch, _, length, _ = query.shape
        first = self._dense(query[:, :, :window], key[:, :, :window], value[:, :, :window], None, True)

        def runs(part: Tensor, with_previous: bool) -> Tensor:
            cut = F.pad(part, (0, 0, 0, -length % window)).unflatten(2, (-1, window)).transpose(1, 2)
            return (torch.cat([cut[:, :-1], cut[:, 1:]], dim=3) if with_previous else cut[:, 1:]).flatten(
                0, 1
            )

        mask = torch.ones(window, 2 * window, dtype=torch.bool, device=query.device).tril(window).triu(1)
        others = self._dense(runs(query, False), runs(key, True), runs(value, True), mask, False)
        return torch.cat([first, others.unflatten(0, (batch, -1)).flatten(1, 2)[:, : length - window]], dim=1)

    def _in_causal_bands(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Each band of queries meets only the keys up to its end, which skips up to half of the scores."""
        mask = causal_mask(query.shape[2], query.device)
        mixed, end = [], 0
        for band in query.split(CAUSAL_BAND, dim=2):
            start, end = end, end + band.shape[2]
            seen = key[:, :, :end], value[:, :, :end], mask[start:end, :end]
            mixed.append(self._spelled_out(band, *seen).transpose(1, 2))
        return torch.cat(mixed, dim=1)

    def _spelled_out(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        """The CPU has no fused kernel with dropout, and torch's fallback draws its masks slowly."""
        if (repeats := query.shape[1] // key.shape[1]) > 1:
            key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
        scores = (query * self.scale) @ key.mT
        if mask is not None:
            scores += mask if mask.is_floating_point() else torch.where(mask, 0.0, -torch.inf)
        return self.dropout(scores.softmax(-1)) @ value


class DotProduct(_Product):
    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        return self._dense(query, key, value, mask, causal)


class SpanProduct(_Product):
    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, bias: Tensor | None, causal: bool
    ) -> Tensor:
        """Takes and returns [tokens, heads, head size]. `bias` is [1, heads, length, length]."""
        if spans.flex is not None:
            bias = None if bias is None else self._scaled(bias)
            return flex_product(query, key, value, spans.flex, bias, self.scale, self.rate)
        if spans.kernel == "loop":
            return self._one_by_one(query, key, value, spans, bias, causal)
        starts = spans.query_starts, spans.key_starts
        longest = spans.queries.real.shape[1], spans.keys.real.shape[1]
        return variable_length_attention(
            query, key, value, starts, longest, self.rate, causal, self.scale, self.window
        )

    def _one_by_one(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Spans, bias: Tensor | None, causal: bool
    ) -> Tensor:
        query_lengths, key_lengths = spans.query_starts.diff().tolist(), spans.key_starts.diff().tolist()
        mixed = []
        for parts in zip(
            query.split(query_lengths), key.split(key_lengths), value.split(key_lengths), strict=True
        ):
            corner = None if bias is None else bias[..., : len(parts[0]), : len(parts[1])]
            queries, keys, values = (part.transpose(0, 1)[None] for part in parts)
            mixed.append(self._dense(queries, keys, values, corner, causal))
        return torch.cat(mixed, dim=1).squeeze(0)
