"""Opens a model or an adapter in a folder with a config.json, on disk or on the Hugging Face hub."""

import itertools
import json
import os
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from ..architectures.common.base import Settings
from ..config import ModelConfig
from ..errors import ModelError
from ..tensors.accounting import tracked
from ..tensors.lazy import LazyTensor, Tensors
from .byte_ranges import ByteRange
from .checkpoints import open_checkpoint
from .hf import as_transformers, config_from_hf, weights_from_hf, with_model_type
from .hub import hub_file, where_hub_files_are
from .other_kinds import other_kind
from .peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS, BASE_FILE, GENERATION_FILE, HEAD_FILE
from .peft.fingerprint import Fingerprint
from .peft.merging import with_adapter
from .safetensors_files import read_safetensors
from .sentence_transformers.names import MODULES_FILE
from .sentence_transformers.reading import transformer_subfolder, with_sentence_modules
from .stored import StoredModel, reading_settings
from .torch_files import read_torch_file, tensors_in
from .writing import CONFIG_FILE, WEIGHTS_FILE, Source

VERSION_KEY = "megalith_format"
VERSION = 1

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(@\w[\w./-]*)?", re.ASCII)
_PICKLED_WEIGHTS_FILE = "pytorch_model.bin"
_FIRST_BERT_CONFIG = "bert_config.json"
_MOST_ADAPTERS = 8
_KINDS = (
    "give a folder with config.json and weights, a Hugging Face name, a .nemo or .ckpt file, "
    "or a Megatron-LM checkpoint folder"
)


def expanded(source: Source) -> Path:
    """Returns the path with a leading ~ expanded."""
    return Path(os.path.expanduser(source))  # noqa: PTH111  Path's own raises for an unknown user.


class ModelFolder:
    """A folder with a config.json, on disk or on the Hugging Face hub."""

    def __init__(self, source: Source, depth: int = 0) -> None:
        """Finds and reads the config. `depth` counts the adapters whose bases have led here."""
        self.name = os.fspath(source)
        path = expanded(source)
        if path.is_file():
            raise ModelError(other_kind(path) or f"{self.name} is a file of no known kind; {_KINDS}")
        self.folder = path if self.name and path.is_dir() else None
        is_name = (
            isinstance(source, str) and _HUB_NAME.fullmatch(source) and path.suffix not in (".nemo", ".ckpt")
        )
        if self.folder is None and not is_name:
            raise ModelError(f"{self.name} does not exist; {_KINDS}")
        self.subfolder = transformer_subfolder(self.folder) if self.folder else ""
        self._repository, _, self._revision = self.name.partition("@")
        config_file = (
            self._adapter_config(download=False)
            or self.find(CONFIG_FILE)
            or self._adapter_config()
            or self.find(_FIRST_BERT_CONFIG)
        )
        if config_file is None:
            raise self._lacks(f"{CONFIG_FILE}; {_KINDS}")
        self.commit = None if self.folder else config_file.parent.name
        """On the hub, the commit that all its files are taken from."""
        self._revision = self.commit or ""
        self.settings: Settings = _read_json(config_file)
        self.is_native = VERSION_KEY in self.settings
        self.base: str | None = None
        """The model that it is an adapter for."""
        self._base_model: StoredModel | None = None
        self._fingerprint: Fingerprint | None = None
        if config_file.name == ADAPTER_CONFIG:
            with reading_settings(f"the adapter {self.name}"):
                self._merge_into_base(depth)
        elif not self.is_native:
            with reading_settings(f"{self.name}/{config_file.name}"):
                self.settings = with_model_type(self.settings, lambda: self._tensors)

    def open(self) -> StoredModel:
        """Returns the model. Its weights are read only when they are asked for."""
        config = self._config()
        model = StoredModel(config, lambda _: self._weights(config), self._everything, folder=self)
        return model if self.is_native else with_sentence_modules(model, self)

    def find(self, filename: str, download: bool = True) -> Path | None:
        """Returns the file of that name, or None if there is none. A hub that fails to answer raises."""
        return self.find_module_file(Path(self.subfolder, filename).as_posix(), download)

    def find_module_file(self, filename: str, download: bool = True) -> Path | None:
        """Does what `find` does, from the top of the folder even if it has a `subfolder`."""
        if self.folder is None:
            return hub_file(self._repository, self._revision or None, filename, download=download)
        path = self.folder / filename
        return path if path.is_file() else None

    def read_module_tensors(self, subfolder: str) -> Tensors:
        """Returns the weights that one of sentence-transformers' modules keeps in a subfolder."""
        for download, name in itertools.product((False, True), (WEIGHTS_FILE, _PICKLED_WEIGHTS_FILE)):
            if path := self.find_module_file(f"{subfolder}/{name}", download):
                return _read_tensors(path)
        raise ModelError(f"{self.name} lacks {subfolder}/{WEIGHTS_FILE}; copy the model again")

    def _adapter_config(self, download: bool = True) -> Path | None:
        """Returns the adapter's config file if the folder has an adapter's weights, and no whole model's."""
        path = self.find(ADAPTER_CONFIG, download)
        if not path or self._weight_files(downloads=[False]):
            return None
        return path if self._adapter_weights() else None

    def _adapter_weights(self) -> Path | None:
        found = (self.find(name, download) for download in (False, True) for name in ADAPTER_WEIGHTS)
        return next(filter(None, found), None)

    def _merge_into_base(self, depth: int) -> None:
        """Opens the adapter's base, and makes this folder's settings and tensors those of the merged model."""
        adapter, named = self.settings, self.settings.get("base_model_name_or_path")
        if not named or depth == _MOST_ADAPTERS:
            raise ValueError(
                f"it names no whole model as its base; set base_model_name_or_path in {ADAPTER_CONFIG}"
            )
        beside = self.folder and self.folder / named
        if beside and not expanded(named).exists() and beside.exists():
            named = str(beside)
        elif adapter.get("revision") and not expanded(named).exists():
            named = f"{named}@{adapter['revision']}"
        self.base = named
        try:
            base = open_checkpoint(expanded(named), None) or ModelFolder(named, depth + 1).open()
        except ModelError as error:
            raise (
                error if depth else ValueError(f"its base_model_name_or_path is {named}, and {error}")
            ) from None
        self._base_model = base
        self.find(GENERATION_FILE)  # Fetched, so that `_all_settings` finds it.
        if path := self.find(BASE_FILE):
            self._fingerprint = Fingerprint.from_json(_read_json(path))
        if isinstance(base.folder, ModelFolder) and not base.folder.is_native:
            settings, stored = base.folder._all_settings(), base.folder._stored()
        else:
            settings, stored = as_transformers(base.config, base.weights())
        weights_file = self._adapter_weights()
        assert weights_file is not None
        self._own = tracked(_read_tensors(weights_file))
        path = self.find(HEAD_FILE) if adapter.get("modules_to_save") else None
        head = _read_json(path) if path else {}
        self.settings, self._tensors = with_adapter(settings, stored, adapter, self._own, head)

    def _check_base(self) -> None:
        """Raises if this is an adapter that records its base, and the base is another model now."""
        if self._base_model is None:
            return
        if isinstance(self._base_model.folder, ModelFolder):
            self._base_model.folder._check_base()
        if self._fingerprint and (change := self._fingerprint.difference(self._base_model)):
            raise ModelError(
                f"{self.base} is no longer the model that the adapter {self.name} was trained on: {change}. Name a "
                f"copy of that model as base_model_name_or_path in {ADAPTER_CONFIG}, with its commit as revision "
                "if it is on the hub"
            )
        self._fingerprint = None  # The check reads the whole base, so it is done once.

    def _config(self) -> ModelConfig:
        """Returns our config, from our own format or from transformers'."""
        with reading_settings(f"{self.name}/{CONFIG_FILE}"):
            if not self.is_native:
                config_from_hf(self.settings, {})  # Refuses what it can before any weights are fetched.
                tensors = self._tensors  # This fetches the generation file too.
                return config_from_hf(self._all_settings(), tensors)
            if str(version := self.settings[VERSION_KEY]) != str(VERSION):
                raise ValueError(f"its format is {version!r}, but this reads {VERSION}; upgrade Megalith")
            return TypeAdapter(ModelConfig).validate_python(self.settings["model"])

    def _weights(self, config: ModelConfig) -> Tensors:
        """Returns the tensors under our names."""
        self._check_base()
        with reading_settings(f"the weights of {self.name}"):
            return (
                self._stored() if self.is_native else weights_from_hf(self.settings, config, self._stored())
            )

    def _everything(self) -> list[LazyTensor]:
        """Returns every stored tensor, with those of an adapter's base."""
        if self._base_model:
            return [*self._base_model._stored(), *self._own.values()]
        return list(self._tensors.values())

    def _stored(self) -> Tensors:
        """Returns the tensors under their stored names, or raises if there are none."""
        if not self._tensors:
            raise self._lacks(
                f"{WEIGHTS_FILE} and no {_PICKLED_WEIGHTS_FILE}, whole or sharded"
                + "; copy the model again" * bool(self.folder)
            )
        return self._tensors

    def _lacks(self, what: str) -> ModelError:
        """Returns the error for a missing file."""
        if self.folder:
            return ModelError(other_kind(self.folder) or f"{self.name} has no {what}")
        return ModelError(
            f"{self.name} does not exist as a folder, and {where_hub_files_are()} has no such model with {what}"
        )

    def _all_settings(self) -> Settings:
        """Returns the config with the start and end tokens of generation_config.json, which win in transformers."""
        path = self.find(GENERATION_FILE, download=False)
        generation = _read_json(path) if path else {}
        keys = ("eos_token_id", "decoder_start_token_id")
        return {**self.settings, **{key: generation[key] for key in keys if generation.get(key) is not None}}

    @cached_property
    def _tensors(self) -> Tensors:
        """Returns the tensors under their stored names, or none if the folder has only a config."""
        if not (self.is_native or self._weight_files(downloads=[False])):
            # The weights are fetched last, so that a cache that has them has all that the hub had.
            for name in (GENERATION_FILE, MODULES_FILE):
                self.find(name)
        return tracked(
            {name: one for path in self._weight_files() for name, one in _read_tensors(path).items()}
        )

    def _weight_files(self, downloads: Sequence[bool] = (False, True)) -> list[Path]:
        """Returns the files that hold the weights, preferring safetensors."""
        # Any cached form of the weights comes before a question to the hub.
        for download, filename in itertools.product(downloads, (WEIGHTS_FILE, _PICKLED_WEIGHTS_FILE)):
            if single := self.find(filename, download):
                return [single]
            if index := self.find(f"{filename}.index.json", download):
                return self._shards(index)
        return []

    def _shards(self, index: Path) -> list[Path]:
        """Returns the files that an index of shards names."""
        places = _read_json(index).get("weight_map")
        if not isinstance(places, dict) or any(Path(str(name)).name != name for name in places.values()):
            raise ModelError(f"{index}: weight_map should name, for each tensor, a file in the same folder")
        shards = {name: self.find(name) for name in sorted(set(places.values()))}
        if missing := [name for name, path in shards.items() if path is None]:
            raise ModelError(f"{self.name} lacks the shards {', '.join(missing)}; copy the model again")
        return [path for path in shards.values() if path]


def _read_tensors(path: Path) -> Tensors:
    return (
        tensors_in(read_torch_file(ByteRange.of(path))) if path.suffix == ".bin" else read_safetensors(path)
    )


def _read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or raises a `ModelError`."""
    try:
        # From bytes, json detects UTF-16 and byte-order marks itself.
        content = json.loads(path.read_bytes())
    except (ValueError, OSError) as error:
        raise ModelError(f"{path} cannot be read as JSON ({error}); mend it or copy it again") from None
    if not isinstance(content, dict):
        raise ModelError(f"{path} should hold a JSON object; copy it again")
    return content
