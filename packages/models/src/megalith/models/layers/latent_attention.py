"""Multi-head latent attention, as in DeepSeek-V2 and V3."""

import torch
from torch import Tensor, nn

from ..config import GptConfig, LatentAttentionConfig, LayerDescription, TransformerConfig
from ..packing import Selection
from .attention import Attention, Context
from .norms import make_norm
from .parts import Cost, Part

# DeepSeek's code and transformers' use this for the latents, whatever epsilon the other norms have.
_LATENT_NORM_EPSILON = 1e-6


class LatentAttention(Attention):
    """Computes self-attention whose keys, values and optionally queries are projected up from narrow latents.

    Each head's query and key have channels without positions, and then channels with rotary positions. The key's
    rotary channels come straight from the input, and all heads share them.
    """

    def __init__(self, config: TransformerConfig, layer: LayerDescription) -> None:
        super().__init__(config, layer)
        self.latent = latent = _latent(config)
        hidden, heads = config.hidden_size, config.num_heads

        def norm(width: int | None) -> nn.Module:
            return (
                make_norm(config, width, _LATENT_NORM_EPSILON) if width and config.qk_norm else nn.Identity()
            )

        self.query_down = nn.Linear(hidden, latent.query_rank, bias=False) if latent.query_rank else None
        self.query_norm = norm(latent.query_rank)
        self.query = nn.Linear(latent.query_rank or hidden, heads * config.head_width, bias=False)
        self.key_value_down = nn.Linear(hidden, latent.kv_rank + latent.rotary_size, bias=False)
        self.key_value_norm = norm(latent.kv_rank)
        self.key_value = nn.Linear(latent.kv_rank, heads * (latent.key_size + latent.value_size), bias=False)
        self.rotary_key = nn.Identity()
        self.output = nn.Linear(heads * latent.value_size, hidden, config.bias)
        self.parts |= {
            "query_down": Part("per_token", lora="attention_qkv"),
            "query_norm": Part("per_token"),
            "query": Part("column", lora="attention_qkv"),
            "key_value_down": Part("per_token", lora="attention_qkv"),
            "key_value_norm": Part("per_token"),
            "key_value": Part(
                "column", lora="attention_qkv", fused_rows=(latent.key_size, latent.value_size)
            ),
            "rotary_key": Part("feeds_shards"),
        }

    @staticmethod
    def cost(config: TransformerConfig) -> Cost:
        latent, hidden, heads = _latent(config), config.hidden_size, config.num_heads
        queries, values = heads * config.head_width, heads * latent.value_size
        latents = (latent.query_rank or 0) + latent.kv_rank
        up = (latent.query_rank or hidden) * queries + latent.kv_rank * (heads * latent.key_size + values)
        return Cost(
            weights=hidden * (latents + latent.rotary_size) + up + values * hidden,
            attention_width=(queries + values) / 2,
            exchanged=2 * (queries + values),
            saved_split=2 * (queries + values) + heads * latent.key_size,
            saved_whole=latents * (1 + config.qk_norm),
            split_sizes={"num_heads": heads},
        )

    def forward(self, x: Tensor, context: Context, selection: Selection | None = None) -> Tensor:
        """Maps [tokens, hidden] to the same shape, or to [selected, hidden]."""
        latent = self.latent
        query = self.query(x if self.query_down is None else self.query_norm(self.query_down(x)))
        query = query.unflatten(-1, (-1, latent.key_size + latent.rotary_size))
        query, rotary_query = query.split([latent.key_size, latent.rotary_size], dim=-1)

        compressed, rotary_key = self.key_value_down(x).split([latent.kv_rank, latent.rotary_size], dim=-1)
        both = self.key_value(self.key_value_norm(compressed))
        both = both.unflatten(-1, (-1, latent.key_size + latent.value_size))
        key, value = both.split([latent.key_size, latent.value_size], dim=-1)
        rotary_key = self._in_halves(self.rotary_key(rotary_key.contiguous()))

        # The rotary channels go first, where `attend` rotates them. The order does not change a dot product.
        query = torch.cat([self._in_halves(rotary_query), query], dim=-1)
        key = torch.cat([rotary_key[:, None].expand(-1, key.shape[1], -1), key], dim=-1)
        return self.attend(query, key, value, context, selection)

    def _in_halves(self, x: Tensor) -> Tensor:
        """Reorders rotary channels so that channel i pairs with channel i + half."""
        return x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.latent.interleaved else x


def _latent(config: TransformerConfig) -> LatentAttentionConfig:
    assert isinstance(config, GptConfig) and config.latent is not None
    return config.latent
