"""`StoredModel`, which the reader of every format returns."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from pydantic import ValidationError

from ..config import ModelConfig
from ..errors import ModelError
from ..tensors.accounting import left_out, tracked
from ..tensors.lazy import LazyTensor, LazyWeights, Tensors
from ..tensors.renaming import rename, with_mean_rows

BY_VOCABULARY = re.compile(r"embedding\.weight|token_head\.(vocabulary\.)?(weight|bias)")
"""The tensors that have a row for each token."""


class Folder(Protocol):
    """The files of a model that has a config.json, or of an adapter, on disk or on the Hugging Face hub."""

    name: str
    """What the user called it."""
    subfolder: str
    """Where config.json and the tokenizer are. It is empty except in sentence-transformers' oldest layout."""
    settings: Mapping[str, Any]
    """The content of config.json."""
    is_native: bool
    """Whether it is in our own format."""
    base: str | None
    """The model that it is an adapter for."""
    commit: str | None
    """On the hub, the commit that all its files are taken from."""

    def find(self, filename: str, download: bool = True) -> Path | None:
        """Returns the file of that name, or None if there is none."""

    def find_module_file(self, filename: str, download: bool = True) -> Path | None:
        """Does what `find` does, from the top of the folder even if it has a `subfolder`."""

    def read_module_tensors(self, subfolder: str) -> Tensors:
        """Returns the weights that one of sentence-transformers' modules keeps in a subfolder."""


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
    folder: Folder | None = None
    """Its files, if it has a config.json or is an adapter."""
    unread_modules: str | None = None
    """Why the modules that sentence-transformers keeps in its folder cannot be honoured, if it has such."""
    unread_weights: Sequence[str] = ()
    """Those of them that have weights."""

    @classmethod
    def of(cls, config: ModelConfig, read: Callable[[], LazyWeights]) -> "StoredModel":
        """Returns a model whose tensors have our names already. `read` is called when they are first needed."""
        tensors = cache(lambda: tracked(read().tensors))
        return cls(config, lambda _: tensors(), lambda: tensors().values())

    def weights(self, config: ModelConfig | None = None) -> LazyWeights:
        """Returns the tensors under our names, for this model or for one with the given config.

        For that one, padding beyond its vocabulary is left out, and a head's pretrained layers have the names that
        they have there.
        """
        tensors = dict(self._tensors(config))
        if config and (size := config.vocab_size) and self.is_padded_from(size):
            for name, tensor in tensors.items():
                if BY_VOCABULARY.fullmatch(name) and tensor.shape[:1] > (size,):
                    tensors[name] = tensor.rows(0, size)
        own, wanted = (getattr(one, "pooler_name", None) for one in (self.config, config))
        if own and wanted and own != wanted:
            tensors = rename(tensors, [(rf"^{wanted}\.", None), (rf"^{own}\.", f"{wanted}.")])
        if (head := getattr(config, "head", None)) and head.norm and "token_head.norm.weight" in tensors:
            # ModernBERT's task heads start from the hidden layer of its masked-token head.
            tensors = rename(
                tensors, [(r"^token_head\.layers\.0", "head.pooler"), (r"^token_head\.norm", "head.norm")]
            )
        return LazyWeights(tensors)

    def left_out(self, weights: LazyWeights) -> list[str]:
        """Returns the names of the stored weights that these, which were made from its `weights`, do not contain."""
        return left_out(self._stored(), weights.tensors) + list(self.unread_weights)

    def with_vocabulary(self, size: int) -> "StoredModel":
        """Returns the model with that many tokens. New rows are the mean of the others, as in transformers."""

        def tensors(config: ModelConfig | None) -> Tensors:
            """Returns the weights, with each vocabulary-sized one extended by copies of its mean row."""
            return {
                name: with_mean_rows(tensor, size) if BY_VOCABULARY.fullmatch(name) else tensor
                for name, tensor in self._tensors(config).items()
            }

        return replace(self, config=self.config.model_copy(update={"vocab_size": size}), _tensors=tensors)

    def is_padded_from(self, vocab_size: int) -> bool:
        """Returns whether the rows beyond that many can be padding. If there are more, some are another tokenizer's."""
        return 0 < (self.config.vocab_size or 0) - vocab_size <= self.most_padding


@contextmanager
def reading_settings(where: str) -> Iterator[None]:
    """Turns any error that a translation of settings raises into one `ModelError` about `where`."""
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
