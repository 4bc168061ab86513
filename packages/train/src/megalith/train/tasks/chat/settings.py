"""The settings of chat and instruction tuning."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from megalith.models import ModelConfig
from megalith.train.config.scoring import MetricConfig, ScoredSets
from megalith.train.config.section import Section
from megalith.train.config.task_settings import (
    CONTINUED_TRAINING,
    FileList,
    FileWithTargets,
    SampleShape,
    Strings,
    TableData,
    check_probabilities,
)
from megalith.train.tasks.shared.chats.settings import DEFAULT_MAX_LENGTH, ChatColumns

PLACEHOLDER = re.compile(r"\{([\w. -]+)\}")
"""Matches a column's name in a prompt template."""


class ChatFiles(FileList):
    """Files of conversations."""

    files: Strings
    """CSV, TSV, JSON, JSON Lines or Parquet tables."""

    def sets(self) -> list[FileWithTargets]:
        """Returns each file with None, since a table holds its own answers."""
        return [(file, None) for file in self.files]


class ScoredChats(ScoredSets, ChatFiles):
    """The files of validation or the test. With a metric, each row's last answer is generated and scored too."""

    max_length: PositiveInt | None = None
    """Longer examples are cut to this many tokens; null is as in training."""
    global_batch_size: PositiveInt | None = None
    """Rows in a batch, for the limit on batches and for drop_last; null is the training size."""
    shuffle: bool = False
    """When the number of batches is limited, score a fixed random choice of rows and not the first ones."""
    drop_last: bool = False
    """Skip the rows that do not fill the last batch."""
    metric: MetricConfig | None = None
    max_new_tokens: PositiveInt | None = None
    """With a metric, decoding stops after this many tokens; null is max_length, or the file's longest answer."""


class ChatFormat(Section):
    """The settings that turn a row into tokens. They are stored with the model, for `test` and `predict`."""

    columns: ChatColumns = ChatColumns()
    max_length: int | None = Field(None, ge=4)
    """Longer examples are cut to this many tokens; null is the model's limit, and 2,048 at most."""
    cut: Literal["right", "left"] = "right"
    """Which end of an over-long text is lost."""
    answers_only: bool = True
    """Take the loss on the answers only. False trains on every token."""
    allow_special: bool | None = None
    """Read spellings such as </s> in the data as special tokens. Null: they are text, and files full of them stop."""
    prompt_template: str | None = None
    """In place of a chat template, a text with columns in braces that ends with the answer's: "Q: {q} A: {a}"."""
    cut_columns: Strings | None = None
    """The columns of prompt_template to shorten in an over-long example; null is its longest but the answer."""
    add_bos: bool = False
    """With prompt_template, put the start token first."""
    add_eos: bool = True
    """With prompt_template, put EOS after the answer, and train it."""
    sep_id: NonNegativeInt | None = None
    """With prompt_template, the id of a token to put before the answer."""

    @classmethod
    def of(cls, identity: Mapping[str, str | None]) -> Self:
        """Returns the format of a model with that `Task.identity`, which need not come from a chat run."""
        return cls.model_validate_json(identity.get("chat_format") or "{}")

    @staticmethod
    def template_columns(template: str) -> list[str]:
        """Returns the columns that a prompt template names, in order. The last holds the answer."""
        return PLACEHOLDER.findall(template)

    @model_validator(mode="after")
    def _check_format(self) -> Self:
        """Refuses columns that conflict, and a prompt template that does not end with the answer."""
        columns, template = self.columns, self.prompt_template
        if columns.messages and (columns.prompt or columns.response or columns.context):
            raise ValueError(
                "give `data.columns.messages`, or `data.columns.prompt` and its response, not both"
            )
        if template is None:
            self.refuse_changed(
                "data", ("cut_columns", "add_bos", "add_eos", "sep_id"), "needs `data.prompt_template`"
            )
            return self
        if columns != ChatColumns():
            raise ValueError("`data.prompt_template` names its own columns; remove data.columns")
        found = list(PLACEHOLDER.finditer(template))
        if not found or found[-1].end() < len(template):
            raise ValueError(
                '`data.prompt_template` must end with the answer\'s column, as "{input} {output}" does'
            )
        if unknown := set(self.cut_columns or ()) - {one[1] for one in found}:
            raise ValueError(f"`data.cut_columns` has {min(unknown)}, which is not in `data.prompt_template`")
        return self


class ChatData(ChatFormat, TableData):
    """The `data` section for chat and instruction tuning of a GPT."""

    families: ClassVar[tuple[str, ...]] = ("gpt",)
    example_model: ClassVar[str] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    predicts_tokens: ClassVar[bool] = True
    takes_teacher: ClassVar[bool] = True

    kind: Literal["chat"] = "chat"
    drop_last: bool = False
    """Skip the rows that do not fill an epoch's last batch."""
    train: ChatFiles
    validation: ScoredChats | None = None
    test: ScoredChats | None = None
    chat_template: str | None = None
    """A Jinja file, in place of the tokenizer's own chat template. The model keeps it."""
    add_special_tokens: bool | Strings | None = None
    """Tokens to add to the tokenizer and the model: a list, or true for the template's markers that it lacks."""
    allow_lossy_targets: bool = False
    """Train on answers that the tokenizer cannot give back as they are, such as capitals in an uncased one."""
    pack: bool = False
    """Make each training sample several examples that fill max_length. None attends to another."""
    probabilities: list[NonNegativeFloat] | None = None
    """Mix the training files in these proportions instead."""

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns one epoch at a low rate."""
        return CONTINUED_TRAINING

    def sample_shape(self, model: ModelConfig) -> SampleShape:
        """Returns the length to which examples are cut."""
        return SampleShape(self.max_length or min(DEFAULT_MAX_LENGTH, model.max_positions))

    @model_validator(mode="after")
    def _check_file_lists(self) -> Self:
        """Refuses two kinds of template at once, lists that do not match, and generation without a metric."""
        if self.prompt_template is not None and self.chat_template is not None:
            raise ValueError("`data.chat_template` and `data.prompt_template` are both set; keep one")
        check_probabilities(self.probabilities, self.train)
        for part, files in self.file_lists():
            if not isinstance(files, ScoredChats):
                continue
            files.check_sets(part, "files", has_metric=files.metric is not None)
            if not (files.metric or files.metrics):
                unused = ("max_new_tokens", "predictions_prefix")
                files.refuse_changed(f"data.{part}", unused, f"needs `data.{part}.metric.name`")
        return self


def is_chat_tuned(identity: Mapping[str, str | None]) -> bool:
    """Returns whether the model with that `Task.identity` comes from a chat run."""
    return "chat_format" in identity


def max_chat_length(model: ModelConfig, identity: Mapping[str, str | None]) -> int:
    """Returns the most tokens of a chat: the length that the model was tuned with, or else the default."""
    return int(identity.get("max_length") or min(DEFAULT_MAX_LENGTH, model.max_positions))
