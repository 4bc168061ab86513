"""Finding a model's files, and reading its config, without torch."""

import json
import os
import re
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from .config import ModelConfig
from .errors import ModelError
from .hf_configs import config_from_hf
from .lazy import LazyTensor
from .tensor_files import read_safetensors

Source = str | os.PathLike[str]

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
VERSION_KEY = "megalith_format"
VERSION = 1

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_KINDS = "give a folder with config.json and model.safetensors, or a Hugging Face name"


def read_config(source: Source) -> ModelConfig:
    """The architecture of a folder that `save_model` wrote, a Hugging Face folder or a hub name."""
    return ModelFiles(source).config()


class ModelFiles:
    """A model's folder, on disk or on the Hugging Face hub."""

    def __init__(self, source: Source) -> None:
        self.name = os.fspath(source)
        path = Path(os.path.expanduser(self.name))  # noqa: PTH111  Path's own raises for an unknown user.
        if path.suffix in (".nemo", ".ckpt") and not path.is_dir():
            raise ModelError(f"{self.name}: {path.suffix} files cannot be read yet; {_KINDS}")
        if path.is_file():
            raise ModelError(f"{self.name} is a file; {_KINDS}")
        self.folder = path if self.name and path.is_dir() else None
        if self.folder is None and not (isinstance(source, str) and _HUB_NAME.fullmatch(source)):
            raise ModelError(f"{self.name} does not exist; {_KINDS}")
        config_file = self._find(CONFIG_FILE)
        if config_file is None:
            raise ModelError(f"{self.name} has no {CONFIG_FILE}; {_KINDS}")
        self.settings = _read_json(config_file)
        self.is_native = VERSION_KEY in self.settings

    def config(self) -> ModelConfig:
        try:
            if not self.is_native:
                return config_from_hf(self.settings, self._tensor_names)
            if str(version := self.settings[VERSION_KEY]) != str(VERSION):
                raise ValueError(f"its format is {version!r}, but this reads {VERSION}; upgrade Megalith")
            return TypeAdapter(ModelConfig).validate_python(self.settings["model"])
        except ModelError:
            raise
        except ValidationError as error:
            problem = "; ".join(": ".join([*map(str, e["loc"][-1:]), e["msg"]]) for e in error.errors())
        except KeyError as error:
            problem = f"the key {error} is missing"
        except (ValueError, TypeError, AttributeError) as error:
            problem = str(error)
        raise ModelError(f"{self.name}/{CONFIG_FILE} cannot be used: {problem}")

    def weight_files(self) -> list[Path]:
        if single := self._find(WEIGHTS_FILE):
            return [single]
        index = self._find(INDEX_FILE)
        if index is None:
            raise ModelError(
                f"{self.name} has no {WEIGHTS_FILE}. Pickled weights such as pytorch_model.bin cannot be "
                "read yet; save the model again as safetensors"
            )
        places = _read_json(index).get("weight_map")
        if not isinstance(places, dict) or any(Path(str(name)).name != name for name in places.values()):
            raise ModelError(f"{index}: weight_map should name, for each tensor, a file in the same folder")
        shards = {name: self._find(name) for name in sorted(set(places.values()))}
        if missing := [name for name, path in shards.items() if path is None]:
            raise ModelError(f"{self.name} lacks the shards {', '.join(missing)}; copy the model again")
        return [path for path in shards.values() if path]

    def tensors(self) -> dict[str, LazyTensor]:
        return {
            name: tensor for path in self.weight_files() for name, tensor in read_safetensors(path).items()
        }

    def _tensor_names(self) -> set[str]:
        return set(self.tensors())

    def _find(self, filename: str) -> Path | None:
        if self.folder is None:
            return _download(self.name, filename)
        path = self.folder / filename
        return path if path.is_file() else None


def _download(name: str, filename: str) -> Path | None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(name, filename))
    except Exception as error:  # The HTTP client, and so its errors, differ between versions of the library.
        absent = isinstance(error, EntryNotFoundError)
        # Offline, an uncached file may not exist at all: a sharded model has no model.safetensors.
        if absent and not (isinstance(error, LocalEntryNotFoundError) and filename != WEIGHTS_FILE):
            return None
        raise ModelError(
            f"{name} does not exist as a folder, and its {filename} could not be had from the Hugging Face "
            f"hub ({type(error).__name__}); check the spelling, the connection and your access to it"
        ) from None


def _read_json(path: Path) -> dict[str, Any]:
    try:
        # From bytes, json detects UTF-16 and byte-order marks itself.
        content = json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise ModelError(f"{path} cannot be read as JSON ({error}); mend it or copy it again") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object; copy it again")
    return content
