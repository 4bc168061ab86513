"""NanoChat: norms without weights, also on the embeddings and on Q and K; no gate; capped logits."""

import re
from typing import ClassVar

from ..config import GptConfig
from ..config.limits import require
from ..tensors.lazy import Tensors
from .common.base import Settings
from .common.decoder import Decoder, decoder_keys

_TURNED = re.compile(r"\.self_attn\.[qk]_proj\.")


class NanoChat(Decoder):
    """Converts NanoChat's config and weight names to and from Hugging Face's."""

    name, model_type, heads = "NanoChat", "nanochat", ()
    keys = (
        *decoder_keys((12, 768, 6, 8192, 50304), positions=2048, kv_heads=None, activation="relu2"),
        ("final_logit_softcapping", "logit_softcap", 15.0),
    )
    form: ClassVar[Settings] = {
        **Decoder.form,
        "gated": False,
        "norm_weights": False,
        "qk_norm": True,
        "embedding_norm": True,
    }
    expresses = (*Decoder.expresses, "norms_embeddings")

    def block_names(self) -> list[tuple[str, str]]:
        return [("mlp.up", "mlp.fc1"), ("mlp.down", "mlp.fc2"), *super().block_names()]

    def to_config(self, settings: Settings, stored: Tensors) -> GptConfig:
        require(settings, attention_bias=False)
        return super().to_config(settings, stored)

    def read(self, config: GptConfig, stored: Tensors) -> Tensors:
        return super().read(config, _halves_swapped(config, stored))

    def export(self, config: GptConfig, tensors: Tensors) -> Tensors:
        return _halves_swapped(config, super().export(config, tensors))


def _halves_swapped(config: GptConfig, tensors: Tensors) -> Tensors:
    """Swaps the two halves of each query and key head, since NanoChat rotates in the opposite direction."""
    shape = -1, 2, config.head_width // 2
    return tensors | {
        name: tensors[name].then(lambda rows: rows.unflatten(0, shape).flip(1).flatten(0, 2))
        for name in filter(_TURNED.search, tensors)
    }
