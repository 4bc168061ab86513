"""What every reader returns."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ValidationError

from ..config import ModelConfig
from ..errors import ModelError
from ..tensors.accounting import left_out, tracked
from ..tensors.lazy import LazyTensor, LazyWeights, Tensors
from ..tensors.renaming import rename, with_mean_rows

if TYPE_CHECKING:
    from .folders import ModelFolder

BY_VOCABULARY = re.compile(r"embedding\.weight|token_head\.(vocabulary\.)?(weight|bias)")
"""The tensors that have a row for each token."""


@dataclass(frozen=True)
class StoredModel:
    """A model in any format that can be read. Made by `open_model`."""

    config: ModelConfig
    _tensors: Callable[[ModelConfig | None], Tensors]
    _stored: Callable[[], Iterable[LazyTensor]]
    """Every weight in its files, as `tracked` gave it."""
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
    folder: "ModelFolder | None" = None
    """Its files, if it has a config.json or is an adapter."""

    @classmethod
    def of(cls, config: ModelConfig, read: Callable[[], LazyWeights]) -> "StoredModel":
        """A model whose tensors have our names already. `read` is called when they are first needed."""
        tensors = cache(lambda: tracked(read().tensors))
        return cls(config, lambda _: tensors(), lambda: tensors().values())

    def weights(self, config: ModelConfig | None = None) -> LazyWeights:
        """The tensors under our names, for this model or for one with the given config.

        For that one, padding beyond its vocabulary is left out, and a pooler has the name that it has there.
        """
        tensors = dict(self._tensors(config))
        if config and (size := config.vocab_size) and self.is_padded_from(size):
            for name, tensor in tensors.items():
                if BY_VOCABULARY.fullmatch(name) and tensor.shape[:1] > (size,):
                    tensors[name] = tensor.rows(0, size)
        own, wanted = (getattr(one, "pooler_name", None) for one in (self.config, config))
        if own and wanted and own != wanted:
            tensors = rename(tensors, [(rf"^{wanted}\.", None), (rf"^{own}\.", f"{wanted}.")])
        return LazyWeights(tensors)

    def left_out(self, weights: LazyWeights) -> list[str]:
        """Names the weights in its files that these, which were made from its `weights`, do not carry on."""
        return left_out(self._stored(), weights.tensors) + (
            self.folder.further_weights() if self.folder else []
        )

    def with_vocabulary(self, size: int) -> "StoredModel":
        """The model with rows for that many tokens. New rows are the mean of the others, as in transformers."""

        def tensors(config: ModelConfig | None) -> Tensors:
            return {
                name: with_mean_rows(tensor, size) if BY_VOCABULARY.fullmatch(name) else tensor
                for name, tensor in self._tensors(config).items()
            }

        return replace(self, config=self.config.model_copy(update={"vocab_size": size}), _tensors=tensors)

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
