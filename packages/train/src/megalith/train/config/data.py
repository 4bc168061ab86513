"""The `tokenizer` section of a run's settings, and its `data` section, whose class depends on the task."""

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, Union

from pydantic import Discriminator, NonNegativeInt, PositiveInt, Tag, model_validator

from megalith.train.config.registry import TASKS, settings_class
from megalith.train.config.section import PluginSection, Section, tag_of
from megalith.train.config.task_settings import EpochData, TaskData


class TokenizerConfig(Section):
    """Names a tokenizer, either by its source or by Megatron's type and files."""

    source: str | None = None
    """A saved tokenizer's folder, a Hugging Face name or folder, or one tokenizer file. Instead of `type`."""
    type: str | None = None
    """Megatron's name for the kind of tokenizer, such as BertWordPieceLowerCase or GPT2BPETokenizer."""
    vocab_file: str | None = None
    """The vocabulary of that type; null downloads the usual one."""
    merge_file: str | None = None
    """The merges of a GPT2BPETokenizer."""
    model: str | None = None
    """The model file of a SentencePieceTokenizer, or the source of a HuggingFaceTokenizer."""
    extra_ids: NonNegativeInt = 0
    """Sentinel tokens to add to that type, which T5 pretraining needs."""
    own_ends: bool = False
    """Add a BOS and an EOS token to a WordPiece vocabulary, before the sentinels, as Megatron's T5 does."""
    vocab_size: PositiveInt | None = None
    """The size of a NullTokenizer or a TikTokenizer."""
    eod_id: NonNegativeInt | None = None
    """The end-of-document id of a NullTokenizer; null adds one after the others."""
    pattern: Literal["v1", "v2"] | None = None
    """How a TikTokenizer cuts text into words."""
    reserved_ids: PositiveInt | None = None
    """How many special tokens come before a TikTokenizer's own; null is 1,000."""

    @model_validator(mode="after")
    def _check_source_or_type(self) -> Self:
        if self.source is not None:
            names = tuple(name for name in type(self).model_fields if name != "source")
            self.refuse_changed("tokenizer", names, "cannot be combined with `tokenizer.source`; keep one")
        elif self.type is None:
            raise ValueError("set `tokenizer.type` or `tokenizer.source`")
        return self


class PluginData(EpochData, PluginSection):
    """The settings of a task of the user's own, which `data.kind` names as module:Class."""

    model_config = PluginSection.model_config


DATA_CLASSES: dict[str, type[TaskData]] = {kind: settings_class(kind) for kind in TASKS}
"""The settings class of each built-in task, by its `data.kind`."""

if TYPE_CHECKING:
    DataConfig = TaskData
else:
    _BUILT_IN = [Annotated[settings, Tag(kind)] for kind, settings in DATA_CLASSES.items()]
    DataConfig = Annotated[Union[*_BUILT_IN, Annotated[PluginData, Tag("plug-in")]], Discriminator(tag_of)]


def implied_kind(keys: Collection[str]) -> str:
    """Returns the kind of a `data` section that has these keys and no `kind`."""
    implied = [kind for kind, settings in DATA_CLASSES.items() if settings.implied_by in keys]
    return [*implied, *DATA_CLASSES][0]


def data_class(values: Mapping[str, Any]) -> type[TaskData]:
    """Returns the settings class that these dotted fields select. An unknown kind is taken as a plug-in's."""
    keys = {field.split(".")[1] for field in values if field.startswith("data.")}
    return DATA_CLASSES.get(str(values.get("data.kind") or implied_kind(keys)), PluginData)
