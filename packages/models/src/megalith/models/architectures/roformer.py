"""RoFormer, which is Google's BERT with rotary positions and no sentence head."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ..config import BertConfig, HeadConfig
from ..config.limits import departures, require
from ..tensors.lazy import LazyTensor, Tensors
from ..tensors.renaming import transpose_rows
from .bert import Bert, encoder_departures, encoder_keys
from .common.base import Settings
from .common.names import Names

if TYPE_CHECKING:
    from torch import Tensor

_POOLERS = ("gelu", "gelu_tanh", "relu")
_TURNED = re.compile(r"\.attention\.self\.(query|key)\.")


class RoFormer(Bert):
    """Converts RoFormer's config and weight names to and from Hugging Face's."""

    name, model_type = "RoFormer", "roformer"
    kind: ClassVar[Settings] = {"family": "bert", "norm_position": "post", "positions": "rotary"}
    keys = encoder_keys((12, 768, 12, 3072, 50000), positions=1536)
    prefix = "roformer."
    lacks = ("sentence_head.", "pooler.")
    pooled_names: ClassVar[Names] = [
        ("head.pooler", "classifier.dense"),
        ("head.output", "classifier.out_proj"),
    ]

    def head(self, config: BertConfig, kind: Any, labels: Sequence[str]) -> HeadConfig:
        head = super().head(config, kind, labels)
        has_own = head.pooler and config.activation in _POOLERS
        return head.model_copy(update={"pooler": config.activation}) if has_own else head

    def names(self, config: BertConfig) -> Names:
        return [(ours, re.sub(r"^bert\.", self.prefix, theirs)) for ours, theirs in super().names(config)]

    def departures(self, config: BertConfig) -> list[str]:
        turning = departures(config, rotary_fraction=1, rotary_base=10000, rotary_interpolation=1)
        if config.head and config.head.pooler:
            turning += departures(config, activation=_POOLERS)
        return encoder_departures(config, "rotary") + self.head_departures(config) + turning

    def to_config(self, settings: Settings, stored: Tensors) -> BertConfig:
        config = super().to_config(settings, stored)
        require(
            {key: value for key, value in settings.items() if value is not None},
            rotary_value=False,
            embedding_size=config.hidden_size,
        )
        return config

    def class_name(self, config: BertConfig) -> str:
        return super().class_name(config.model_copy(update={"sentence_head_layers": 0}))

    def read(self, config: BertConfig, stored: Tensors) -> Tensors:
        return super().read(config, _regrouped(stored, config, config.head_width // 2, 2))

    def export(self, config: BertConfig, tensors: Tensors) -> Tensors:
        table = LazyTensor((config.max_positions, config.head_width), lambda: _sines_and_cosines(config))
        exported = _regrouped(super().export(config, tensors), config, 2, config.head_width // 2)
        return exported | {"roformer.encoder.embed_positions.weight": table}


def _regrouped(tensors: Tensors, config: BertConfig, first: int, second: int) -> Tensors:
    """Reorders the rows of Q and K, since RoFormer pairs neighbouring channels and we pair i with i + half."""
    turned = [
        name for name in tensors if _TURNED.search(name) and tensors[name].shape[0] == config.hidden_size
    ]
    return tensors | {name: transpose_rows(tensors[name], config.num_heads, first, second) for name in turned}


def _sines_and_cosines(config: BertConfig) -> "Tensor":
    """Returns the table of rotary angles that transformers saves among RoFormer's weights."""
    import torch

    from ..layers.positions import rotary_angles

    assert config.rotary is not None
    cos, sin = rotary_angles(config.rotary, torch.arange(config.max_positions))
    return torch.cat([sin, cos], dim=-1).squeeze(1)
