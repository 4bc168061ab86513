"""The settings that preference tuning and reward models share."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from megalith.models import ModelConfig
from megalith.train.config.scoring import ScoredSets
from megalith.train.config.section import Section
from megalith.train.config.task_settings import (
    FileList,
    FileWithTargets,
    IgnoredColumns,
    SampleShape,
    Strings,
    TableData,
)
from megalith.train.tasks.shared.chats.settings import DEFAULT_MAX_LENGTH

FORMAT_KEY = "preference_format"
"""The key of `Task.identity` under which a model keeps its `ComparisonFormat`."""
TIME_KEY = "chat_time"
"""The key under which it keeps the time that its chat template wrote."""


class ComparisonColumns(IgnoredColumns):
    """The columns of a table of preferences."""

    prompt: str | None = None
    """The column of prompts; null is `prompt`, `instruction`, `question`, `input` or `query`, or the answers' start."""
    chosen: str | None = None
    """The column of the better answers; null is `chosen` or `chosen_response`."""
    rejected: str | None = None
    """The column of the worse answers; null is `rejected` or `rejected_response`."""
    context: str | None = None
    """The column of texts that follow the question, after a blank line; null is `input`, `context` or `passage`."""


class ComparisonFiles(FileList):
    """Files of preferences."""

    files: Strings
    """CSV, TSV, JSON, JSON Lines or Parquet tables."""

    def sets(self) -> list[FileWithTargets]:
        """Returns each file with None, since a row holds both of its answers."""
        return [(file, None) for file in self.files]


class ScoredComparisons(ScoredSets, ComparisonFiles):
    """The preferences of validation or the test."""


class ComparisonFormat(Section):
    """The settings that turn a row into tokens. They are stored with the model, for `test` and `predict`."""

    columns: ComparisonColumns = ComparisonColumns()
    max_length: int | None = Field(None, ge=4)
    """The most tokens of a prompt with one answer; null is the model's limit, and 2,048 at most."""
    cut: Literal["right", "left", "drop"] = "right"
    """What an over-long pair loses: the ends of its answers, or first the start of its prompt; drop leaves it out."""
    allow_special: bool | None = None
    """Read spellings such as </s> in the data as special tokens. Null: they are text, and files full of them stop."""
    plain_text: bool | None = None
    """Join a prompt and an answer that are texts as they are, with no chat template. Null: formatted prompts stop."""
    add_bos: bool = True
    """With plain_text, put the start token first, if the tokenizer does so."""
    add_eos: bool = True
    """With plain_text, put EOS after the answer."""

    def length_for(self, model: ModelConfig) -> int:
        """Returns `max_length`, with its default filled in."""
        return self.max_length or min(DEFAULT_MAX_LENGTH, model.max_positions)


class ComparisonData(ComparisonFormat, TableData):
    """The base of the `data` section of a task that trains on preferences. A subclass narrows `kind`."""

    example_model: ClassVar[str] = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # Dropout would add noise to the small difference between two answers' scores, which is all that is learnt from.
    model_defaults: ClassVar[Mapping[str, Any]] = {
        "model.hidden_dropout": 0.0,
        "model.attention_dropout": 0.0,
        "model.ffn_dropout": 0.0,
        "model.embedding_dropout": None,
        "model.z_loss": 0.0,
    }

    families_by_field: ClassVar[Mapping[str, tuple[str, ...]]] = dict.fromkeys(
        ("add_bos", "add_eos", "chat_template"), ("gpt",)
    )

    kind: str
    drop_last: bool = False
    """Skip the rows that do not fill an epoch's last batch."""
    train: ComparisonFiles
    validation: ScoredComparisons | None = None
    test: ScoredComparisons | None = None
    chat_template: str | None = None
    """A Jinja file, in place of the tokenizer's own chat template. The model keeps it."""

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns one epoch of eight pairs a step, without dropout."""
        return {
            **cls.model_defaults,
            "batch.micro_size": 8,
            "duration.epochs": 1,
            "schedule.kind": "linear",
            "schedule.warmup_fraction": 0.1,
        }

    def check_model(self, model: ModelConfig) -> None:
        """Makes the base class's checks, and refuses a z-loss, which only the next-token loss has."""
        super().check_model(model)
        if model.z_loss:
            raise ValueError(f"`model.z_loss` means nothing to {self.kind} data; remove it")

    def sample_shape(self, model: ModelConfig) -> SampleShape:
        """Returns the tokens of a pair whose two sequences both have the greatest length."""
        return SampleShape(2 * self.length_for(model))

    @model_validator(mode="after")
    def _check_file_lists(self) -> Self:
        """Refuses a choice of metrics, and lists that do not have one entry for each file."""
        for part, files in self.file_lists():
            if isinstance(files, ScoredComparisons):
                files.refuse_changed(f"data.{part}", ("metrics",), f"means nothing to {self.kind} data")
                files.check_sets(part, "files", has_metric=False)
        return self
