"""Scaled dot-product attention on packed tokens, which picks a kernel for the device and the sequences."""

from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from . import devices
from .biased_attention import biased_attention, fits_biased_attention
from .cpu_attention import attend_on_cpu
from .dropout import Dropout
from .padded_attention import AttentionRule, attend_in_rows, repeat_key_heads
from .sequences import Sequences
from .torch_internals import flash_attention


class DotProductAttention(nn.Module):
    """Computes softmax(QK' x scale + bias) V for one layer. Selective recomputation repeats this module.

    With a `window`, a query sees only the keys that are less than that far from it.
    """

    def __init__(
        self, scale: float, dropout: float, causal: bool, window: int | None = None, bias_scale: float = 1.0
    ) -> None:
        super().__init__()
        self.rule = AttentionRule(scale, causal, window, 0.0, bias_scale)
        self.dropout = Dropout(dropout)
        self.reference = False
        """Whether to use the plain version, which pads the rows and masks them."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, sequences: Sequences) -> Tensor:
        """Maps queries [tokens, heads, width] to outputs [tokens, heads, value width].

        Keys and values are [keys, key heads, width or value width]. Consecutive query heads share a key head.
        """
        scale, causal, window, _, bias_scale = self.rule
        rule = AttentionRule(
            scale, causal, window, self.dropout.p if self.dropout.training else 0.0, bias_scale
        )
        if self.reference:
            key, value = repeat_key_heads(query, key, value)
            # Recomputed, so that only one layer's mask exists at a time.
            return checkpoint(attend_in_rows, query, key, value, sequences, rule, use_reentrant=False)
        if (value_width := value.shape[2]) == query.shape[2]:
            return _attend(query, key, value, sequences, rule)
        # Fused kernels take one width, and channels of zeros change no product.
        width = max(value_width, query.shape[2])
        query, key, value = (_widened(part, width) for part in (query, key, value))
        return _attend(query, key, value, sequences, rule)[..., :value_width]


def _widened(part: Tensor, width: int) -> Tensor:
    return part if part.shape[2] == width else F.pad(part, (0, width - part.shape[2]))


def _attend(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, rule: AttentionRule) -> Tensor:
    """Runs the fastest kernel that serves the case. On a GPU the choice depends on shapes, and never on values."""
    has_bias = sequences.bias is not None or sequences.slopes is not None
    if sequences.has_flash and query.dtype in devices.FLASH_DTYPES:
        if has_bias:
            if sequences.has_triton and fits_biased_attention(query, sequences):
                keys_and_values = sequences.gather_keys(key), sequences.gather_keys(value)
                return biased_attention(query, *keys_and_values, sequences, rule)
        elif _fits_flash(query.shape[2], rule) and not _is_whole_rows(sequences, rule):
            return _attend_with_flash(query, key, value, sequences, rule)
    elif devices.is_free_to_read(query):
        return attend_on_cpu(query, key, value, sequences, rule)
    return attend_in_rows(query, key, value, sequences, rule)


def _fits_flash(width: int, rule: AttentionRule) -> bool:
    """Returns whether every card with flash attention can train heads of this width."""
    return width % 8 == 0 and (width <= 192 or (width == 256 and not rule.dropout))


def _is_whole_rows(sequences: Sequences, rule: AttentionRule) -> bool:
    """Returns whether the rows need no mask but the causal one. Torch's own choice of kernel is then the fastest."""
    return rule.causal and not (rule.window or sequences.has_documents) and sequences.queries.is_full()


def _attend_with_flash(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, rule: AttentionRule
) -> Tensor:
    """Runs variable-length FlashAttention on the packed [tokens, heads, width] tensors."""
    return flash_attention(
        query,
        sequences.gather_keys(key),
        sequences.gather_keys(value),
        (sequences.query_starts, sequences.key_starts),
        (sequences.queries.real.shape[1], sequences.keys.real.shape[1]),
        rule.dropout,
        rule.causal,
        rule.scale,
        rule.window,
    )
