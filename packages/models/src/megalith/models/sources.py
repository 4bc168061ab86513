"""Finding a model's files, and reading its config, without torch."""

import itertools
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from .config import ModelConfig
from .errors import ModelError
from .formats.checkpoints import open_checkpoint
from .formats.hf import config_from_hf, weights_from_hf
from .formats.hf.bert import with_pooler_for
from .formats.other_kinds import other_kind
from .formats.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, HEAD_FILE, as_transformers, with_adapter
from .formats.spans import Span
from .formats.stored import StoredModel, reading_settings
from .formats.torch_files import read_torch_file, tensors_in
from .lazy import LazyWeights, Tensors
from .tensor_files import read_safetensors

Source = str | os.PathLike[str]

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
VERSION_KEY = "megalith_format"
VERSION = 1

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
_PICKLED_WEIGHTS_FILE = "pytorch_model.bin"
_GENERATION_FILE = "generation_config.json"
_MOST_ADAPTERS = 8
_KINDS = (
    "give a folder with config.json and weights, a Hugging Face name, a .nemo or .ckpt file, "
    "or a Megatron-LM checkpoint folder"
)


def open_model(source: Source, *, hparams: Source | None = None) -> StoredModel:
    """Opens one of our folders, a Hugging Face folder or name, or NeMo's or Megatron-LM's files.

    A LoRA adapter of peft's is merged into its base, as each tensor is read.
    A Hugging Face name may end in @REVISION: a branch, a tag or a commit.
    `hparams` is a YAML file with NeMo's keys, to use in place of the settings that a checkpoint holds.
    """
    if hparams is not None and not _path(hparams).is_file():
        raise ModelError(f"the hparams file {hparams} does not exist")
    if os.fspath(source) and (model := open_checkpoint(_path(source), _path(hparams) if hparams else None)):
        return model
    folder = _ModelFolder(source)
    if hparams is not None:
        raise ModelError(
            f"{source} has its settings in {CONFIG_FILE}, and no use for {hparams}; leave that out"
        )
    config = folder.config()
    return StoredModel(config, lambda wanted: folder.weights(with_pooler_for(wanted, config)))


def read_config(source: Source) -> ModelConfig:
    """The architecture of anything that `open_model` opens."""
    return open_model(source).config


def adapter_base(source: Source) -> str | None:
    """The model that a folder or Hugging Face name is an adapter for; None if it is a model itself."""
    return _ModelFolder(source).base


def _path(source: Source) -> Path:
    return Path(os.path.expanduser(source))  # noqa: PTH111  Path's own raises for an unknown user.


class _ModelFolder:
    """A folder with a config.json, on disk or on the Hugging Face hub."""

    def __init__(self, source: Source, depth: int = 0) -> None:
        """`depth` counts the adapters that have led here."""
        self.name = os.fspath(source)
        path = _path(source)
        if path.is_file():
            raise ModelError(other_kind(path) or f"{self.name} is a file of no known kind; {_KINDS}")
        self.folder = path if self.name and path.is_dir() else None
        is_name = (
            isinstance(source, str) and _HUB_NAME.fullmatch(source) and path.suffix not in (".nemo", ".ckpt")
        )
        if self.folder is None and not is_name:
            raise ModelError(f"{self.name} does not exist; {_KINDS}")
        self._repository, _, self._revision = self.name.partition("@")
        config_file = (
            self._adapter_config(download=False) or self._find(CONFIG_FILE) or self._adapter_config()
        )
        if config_file is None:
            raise self._lacks(f"{CONFIG_FILE}; {_KINDS}")
        self._revision = config_file.parent.name  # On the hub, the other files must be of the same commit.
        self.settings = _read_json(config_file)
        self.base: str | None = None
        if config_file.name == ADAPTER_CONFIG:
            with reading_settings(f"the adapter {self.name}"):
                self._merge_into_base(depth)
        self.is_native = VERSION_KEY in self.settings

    def _adapter_config(self, download: bool = True) -> Path | None:
        """Where the folder has an adapter's weights, and no whole model's."""
        path = self._find(ADAPTER_CONFIG, download)
        if not path or self._weight_files(downloads=[False]):
            return None
        return path if any(self._find(name) for name in ADAPTER_WEIGHTS) else None

    def _merge_into_base(self, depth: int) -> None:
        """Its settings and tensors become those of a whole model."""
        adapter, named = self.settings, self.settings.get("base_model_name_or_path")
        if not named or depth == _MOST_ADAPTERS:
            raise ValueError(
                f"it names no whole model as its base; set base_model_name_or_path in {ADAPTER_CONFIG}"
            )
        beside = self.folder and self.folder / named
        if beside and not _path(named).exists() and beside.exists():
            named = str(beside)
        elif adapter.get("revision") and not _path(named).exists():
            named = f"{named}@{adapter['revision']}"
        self.base = named
        try:
            foreign = open_checkpoint(_path(named), None)
            base = foreign or _ModelFolder(named, depth + 1)
        except ModelError as error:
            raise (
                error if depth else ValueError(f"its base_model_name_or_path is {named}, and {error}")
            ) from None
        if isinstance(base, StoredModel):
            settings, stored = as_transformers(base.config, base.weights())
        elif base.is_native:
            settings, stored = as_transformers(config := base.config(), LazyWeights(base.weights(config)))
        else:
            settings, stored = base.settings | base._generation_ids(), base.stored()
        own = _read_tensors(next(filter(None, map(self._find, ADAPTER_WEIGHTS))))
        has_head = adapter.get("modules_to_save") and (path := self._find(HEAD_FILE))
        head = _read_json(path) if has_head and path else {}
        self.settings, self._tensors = with_adapter(settings, stored, adapter, own, head)

    def config(self) -> ModelConfig:
        with reading_settings(f"{self.name}/{CONFIG_FILE}"):
            if not self.is_native:
                config_from_hf(self.settings, {})  # Refuses what it can before any weights are fetched.
                return config_from_hf(self.settings | self._generation_ids(), self._tensors)
            if str(version := self.settings[VERSION_KEY]) != str(VERSION):
                raise ValueError(f"its format is {version!r}, but this reads {VERSION}; upgrade Megalith")
            return TypeAdapter(ModelConfig).validate_python(self.settings["model"])

    def weights(self, config: ModelConfig) -> Tensors:
        return self.stored() if self.is_native else weights_from_hf(self.settings, config, self.stored())

    def stored(self) -> Tensors:
        if not self._tensors:
            fix = "copy the model again" if self.folder else "check the name and the connection"
            raise self._lacks(f"{WEIGHTS_FILE} and no {_PICKLED_WEIGHTS_FILE}, whole or sharded; {fix}")
        return self._tensors

    def _lacks(self, what: str) -> ModelError:
        return ModelError((self.folder and other_kind(self.folder)) or f"{self.name} has no {what}")

    def _generation_ids(self) -> dict[str, Any]:
        """Where that file has them, transformers starts and ends with its tokens, and not the config's."""
        # The weights are fetched last, so a cache that has them has all that the hub had.
        path = self._find(_GENERATION_FILE, download=not (self.base or self._weight_files(downloads=[False])))
        settings = _read_json(path) if path else {}
        return {
            key: settings[key]
            for key in ("eos_token_id", "decoder_start_token_id")
            if settings.get(key) is not None
        }

    @cached_property
    def _tensors(self) -> Tensors:
        """Empty for a config alone."""
        return {name: tensor for path in self._weight_files() for name, tensor in _read_tensors(path).items()}

    def _weight_files(self, downloads: Sequence[bool] = (False, True)) -> list[Path]:
        # Any cached form of the weights comes before a question to the hub.
        for download, filename in itertools.product(downloads, (WEIGHTS_FILE, _PICKLED_WEIGHTS_FILE)):
            if single := self._find(filename, download):
                return [single]
            if index := self._find(f"{filename}.index.json", download):
                return self._shards(index)
        return []

    def _shards(self, index: Path) -> list[Path]:
        places = _read_json(index).get("weight_map")
        if not isinstance(places, dict) or any(Path(str(name)).name != name for name in places.values()):
            raise ModelError(f"{index}: weight_map should name, for each tensor, a file in the same folder")
        shards = {name: self._find(name) for name in sorted(set(places.values()))}
        if missing := [name for name, path in shards.items() if path is None]:
            raise ModelError(f"{self.name} lacks the shards {', '.join(missing)}; copy the model again")
        return [path for path in shards.values() if path]

    def _find(self, filename: str, download: bool = True) -> Path | None:
        if self.folder is None:
            return _from_hub(self._repository, self._revision or None, filename, download)
        path = self.folder / filename
        return path if path.is_file() else None


def _read_tensors(path: Path) -> Tensors:
    return tensors_in(read_torch_file(Span.of(path))) if path.suffix == ".bin" else read_safetensors(path)


def _from_hub(name: str, revision: str | None, filename: str, download: bool) -> Path | None:
    """What is cached is used as it is, without asking the hub for anything newer."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        found = try_to_load_from_cache(name, filename, revision=revision)
        if found is None and download:
            found = hf_hub_download(name, filename, revision=revision)
        return Path(found) if isinstance(found, str) else None
    except Exception as error:  # The HTTP client, and so its errors, differ between versions of the library.
        absent = isinstance(error, EntryNotFoundError)
        # Offline, an uncached file may not exist at all: a sharded model has no model.safetensors.
        if absent and not (isinstance(error, LocalEntryNotFoundError) and filename == CONFIG_FILE):
            return None
        raise ModelError(
            f"{name} does not exist as a folder, and its {filename} could not be had from the Hugging Face "
            f"hub ({type(error).__name__}); check the spelling, any @revision, the connection and your access to it"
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
