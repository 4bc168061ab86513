"""The weights that a LoRA run trained. Its export keeps them beside the merged weights, for `convert --to peft`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megalith import models
from megalith.models import LazyWeights
from megalith.train.checkpoint.files import read_json, write_json
from megalith.train.config.lora import LoraConfig

_RECORD, _WEIGHTS = "lora.json", "lora.safetensors"
_FORMAT_VERSION = 1


def resolved(source: str) -> str:
    """Returns a local model's absolute path, or a hub name as it is."""
    path = Path(source).expanduser()
    return str(path.resolve()) if path.exists() else source


@dataclass(frozen=True)
class Adapter:
    """Holds a LoRA run's settings and trained weights."""

    config: LoraConfig
    base: str | None
    """The model that was adapted, which is the run's `init_from`."""
    weights: LazyWeights
    """The low-rank factors, and the heads and embeddings that were trained in full."""

    @classmethod
    def of(cls, settings: Mapping[str, Any], weights: LazyWeights, frozen: Collection[str]) -> "Adapter":
        """Returns the adapter among a run's weights. `settings` is the run's config, as nested plain data."""
        base = settings["init_from"] and resolved(settings["init_from"])
        trained = {name: tensor for name, tensor in weights.tensors.items() if name not in frozen}
        return cls(LoraConfig(**settings["lora"]), base, LazyWeights(trained))

    def save(self, folder: Path) -> None:
        """Writes lora.json and lora.safetensors into a model folder."""
        models.write_safetensors(self.weights, folder / _WEIGHTS)
        write_json(folder / _RECORD, _FORMAT_VERSION, {"lora": self.config.model_dump(), "base": self.base})

    @classmethod
    def read(cls, folder: Path) -> "Adapter | None":
        """Returns the adapter in a model folder, or None if it has none."""
        if not (folder / _RECORD).is_file():
            return None
        record = read_json(folder / _RECORD, _FORMAT_VERSION)
        weights = LazyWeights(models.read_safetensors(folder / _WEIGHTS))
        return cls(LoraConfig(**record["lora"]), record["base"], weights)
