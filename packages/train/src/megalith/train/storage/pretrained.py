"""Opens a model wherever it is: a run folder, a checkpoint, an export, or a Hugging Face name or folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import TypeAdapter

from megalith import models
from megalith.tokenize import Tokenizer, load_tokenizer
from megalith.train.errors import TrainError
from megalith.train.storage.checkpoints import find_checkpoint
from megalith.train.storage.prompts import PromptFormat

if TYPE_CHECKING:
    from torch import Tensor

EXPORT = "model"


class Pretrained:
    """A run folder stands for its export or, while the run is unfinished, for its newest checkpoint."""

    def __init__(self, source: str | Path) -> None:
        path = Path(source).expanduser()
        has_export = (path / EXPORT / "config.json").is_file()
        self._checkpoint = None if has_export else find_checkpoint(path)
        self._location = str(
            path / EXPORT if has_export else self._checkpoint.path if self._checkpoint else source
        )
        if not has_export and not self._checkpoint and (path / "metrics.jsonl").exists():
            raise TrainError(f"the run in {path} has saved no checkpoint or model yet; let it train further.")

    def config(self) -> models.ModelConfig:
        if self._checkpoint:
            return TypeAdapter(models.ModelConfig).validate_python(self._checkpoint.config["model"])
        return models.read_config(self._location)

    def weights(self) -> "Mapping[str, Tensor]":
        """Each tensor is read when it is asked for, and none is kept."""
        from megalith.train.storage.tensors import read_checkpoint_weights

        if self._checkpoint:
            return read_checkpoint_weights(self._checkpoint.path)
        return models.read_weights(self._location)

    def tokenizer(self) -> Tokenizer:
        return load_tokenizer(self._location)

    def prompts(self) -> PromptFormat | None:
        """None for a model that was not trained here."""
        return PromptFormat.read(Path(self._location))
