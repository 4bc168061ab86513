"""mT5, which is T5 v1.1 with other defaults."""

from ..config import T5Config
from ..tensors.lazy import Tensors
from .common.base import Settings
from .t5 import T5

_DEFAULTS = {
    "vocab_size": 250112,
    "d_ff": 1024,
    "num_layers": 8,
    "num_heads": 6,
    "feed_forward_proj": "gated-gelu",
    "decoder_start_token_id": 0,
}


class Mt5(T5):
    """Converts mT5 as T5, with mT5's defaults and without scaling the decoder's output."""

    name, model_type = "MT5", "mt5"

    def to_config(self, settings: Settings, stored: Tensors) -> T5Config:
        return super().to_config({**_DEFAULTS, **settings, "scale_decoder_outputs": False}, stored)
