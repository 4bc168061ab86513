"""What every reader returns."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, ValidationError

from ..config import ModelConfig
from ..errors import ModelError
from ..lazy import LazyWeights, Tensors

BY_VOCABULARY = re.compile(r"embedding\.weight|token_head\.(vocabulary\.)?(weight|bias)")
"""The tensors that have a row for each token."""


@dataclass(frozen=True)
class StoredModel:
    """A model in any format that can be read. Made by `open_model`."""

    config: ModelConfig
    _tensors: Callable[[ModelConfig | None], Tensors]
    origin: str | None = None
    """What kind of NeMo or Megatron-LM files these are; None for a folder with a config.json."""
    progress: str | None = None
    """How far its training had come, where the files tell."""
    most_padding: int = 0
    """How many rows, at most, `config.vocab_size` may count that no token has."""
    settings: Mapping[str, Any] = field(default_factory=dict)
    """NeMo's model config, or Megatron-LM's arguments. They name the tokenizer."""
    files: Mapping[str, Callable[[], bytes]] = field(default_factory=dict)
    """Readers of the other files that are packed with it, by name."""

    def weights(self, config: ModelConfig | None = None) -> LazyWeights:
        """Given the config of the model that they are for, padding beyond its vocabulary is left out."""
        tensors = dict(self._tensors(config))
        if config and (size := config.vocab_size) and self.is_padded_from(size):
            for name, tensor in tensors.items():
                if BY_VOCABULARY.fullmatch(name) and tensor.shape[:1] > (size,):
                    tensors[name] = tensor.rows(0, size)
        return LazyWeights(tensors)

    def is_padded_from(self, vocab_size: int) -> bool:
        """Whether the rows beyond that many can be padding. If there are more, some are another tokenizer's."""
        return 0 < (self.config.vocab_size or 0) - vocab_size <= self.most_padding


@contextmanager
def reading_settings(where: str) -> Iterator[None]:
    """Turns whatever a translation of settings trips over into one message."""
    try:
        yield
        return
    except ModelError:
        raise
    except ValidationError as error:
        problem = "; ".join(": ".join([*map(str, e["loc"][-1:]), e["msg"]]) for e in error.errors())
    except KeyError as error:
        problem = f"the key {error} is missing"
    except (ValueError, TypeError, AttributeError, IndexError, RecursionError) as error:
        problem = str(error)
    raise ModelError(f"{where} cannot be used: {problem}") from None


def require(settings: Mapping[str, object], **supported: object) -> None:
    for key, value in supported.items():
        if settings.get(key, value) != value:
            raise ValueError(f"models with {key} = {settings[key]!r} are not supported")


def departures(config: BaseModel, **allowed: object) -> list[str]:
    """The settings that a format cannot express. A tuple allows any of its values."""
    found = []
    for key, wanted in allowed.items():
        choices = wanted if isinstance(wanted, tuple) else (wanted,)
        if (value := getattr(config, key)) not in choices:
            only = " or ".join(map(str, choices))
            shown = "set" if isinstance(value, BaseModel) else value
            found.append(f"{_SPELLINGS.get(key, key)} is {shown}, not {only}")
    return found


def unusual(config: ModelConfig, *expressed: str) -> list[str]:
    """Departures in what few formats have, apart from the fields that this one does express."""
    plain = _PLAIN | {"norms_embeddings": config.norm_position == "post", "has_qkv_bias": config.bias}
    return departures(
        config, **{key: plain[key] for key in plain if key not in expressed and hasattr(config, key)}
    )


_PLAIN = dict.fromkeys(("rotary_scaling", "logit_softcap", "window", "moe", "head")) | {
    "norm_weights": True,
    "qk_norm": False,
    "branches": "sequential",
    "scale_by_layer": False,
}
_SPELLINGS = {
    "kv_heads": "num_kv_heads",
    "head_width": "head_size",
    "norms_embeddings": "embedding_norm",
    "has_qkv_bias": "qkv_bias",
}
