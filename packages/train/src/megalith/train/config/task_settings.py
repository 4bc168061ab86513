"""The base classes of a task's settings, which are the `data` section of a run.

Besides its fields, such a class tells the rest of Megalith what can be known of the task without importing torch.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

from pydantic import BeforeValidator, Field, NonNegativeInt

from megalith.models import ModelConfig
from megalith.train.config.section import Section


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Strings = Annotated[list[str], BeforeValidator(_as_list), Field(min_length=1)]
"""One string or a list of them, which is always read as a list."""

FileWithTargets = tuple[str, str | None]
"""A file of examples, and the file that has their targets line for line, or None if they are in the first."""

CONTINUED_TRAINING: Mapping[str, Any] = {
    "batch.micro_size": 4,
    "duration.epochs": 1,
    "optimizer.lr": 5e-5,
    "schedule.kind": "cosine",
    "schedule.warmup_fraction": 0.03,
}
"""The defaults of the tasks that go on training a pretrained model to write text."""


class SampleShape(NamedTuple):
    """The size of a task's longest sample, from which `plan` estimates memory."""

    length: int
    target_length: int = 0
    """The tokens that a T5's decoder reads."""
    masked_share: float = 0
    """The share of the tokens that a masked language model predicts."""
    length_field: str | None = None
    """The setting that gives every sample this length, which must then be within the model's positions."""


class TaskData(Section):
    """The settings that every task has. A subclass adds `kind`, a literal that is its key in the registry."""

    families: ClassVar[tuple[str, ...]] = ()
    """The model families that the task trains. If there are none, it takes any."""
    families_by_field: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The fields that only some of the families read, each with those families."""
    implied_by: ClassVar[str | None] = None
    """A key of `data` that selects this task when `data.kind` is left out."""
    example_model: ClassVar[str] = "google-bert/bert-base-uncased"
    """The model that messages suggest as `init_from`."""
    predicts_tokens: ClassVar[bool] = False
    """Whether the task trains the vocabulary head, and so drops any task head that `init_from` has."""
    takes_teacher: ClassVar[bool] = False
    """Whether the task trains the model's own head by its usual loss, so that `teacher` can add distillation."""
    is_tokenized: ClassVar[bool] = False
    """Whether the task's files hold token ids already, so that no setting changes what they contain."""
    builds_indices: ClassVar[bool] = False
    """Whether the task keeps sample indices in `data.cache_dir`, which `check --build-indices` builds."""
    model_defaults: ClassVar[Mapping[str, Any]] = {}
    """The fields of `model` that replace a pretrained model's, unless the run sets them."""
    lora_defaults: ClassVar[Mapping[str, Any]] = {"optimizer.lr": 3e-4}
    """The native fields that a run with LoRA gets unless it sets them. They win over those of `defaults`."""

    if TYPE_CHECKING:  # Each subclass declares the field itself, which decides its place in a stored config.
        kind: str

    workers: NonNegativeInt = 0
    """Processes that build batches for each rank; 0 uses a background thread."""
    restart: bool = False
    """On a resume with other data or another order, go on from the start of the new data, and do not refuse."""

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the native fields that a run of this task gets unless it sets them.

        `values` has the fields that are set, by their dotted names, with those of any pretrained model.
        """
        return {}

    def check_model(self, model: ModelConfig) -> None:
        """Raises a ValueError if the task cannot train that model, or has a field set that its family does not read."""
        if self.families and model.family not in self.families:
            needed = " or ".join(self.families)
            raise ValueError(f"{self.kind} data trains a {needed} model, but this one is a {model.family}")
        unread = tuple(
            field for field, readers in self.families_by_field.items() if model.family not in readers
        )
        self.refuse_changed("data", unread, f"means nothing to a {model.family} model; remove it")

    def sample_shape(self, model: ModelConfig) -> SampleShape:
        """Returns the size of the longest sample that the task gives this model."""
        return SampleShape(model.max_positions)


class EpochData(TaskData):
    """The settings of a task that has a fixed number of rows, and visits each once in an epoch."""

    shuffle: bool = True
    """Reshuffle the rows each epoch."""
    drop_last: bool = True
    """Skip the rows that do not fill an epoch's last batch."""


class FileList(Section):
    """The base of `data.train`, `data.validation` and `data.test`, which each list files."""

    def sets(self) -> list[FileWithTargets]:
        """Returns each file with its file of targets."""
        raise NotImplementedError


class TableData(EpochData):
    """The settings of a fine-tuning task, whose files are tokenized when the run starts.

    A subclass adds the `FileList` fields `train` and, if it can be evaluated, `validation` and `test`.
    """

    cache_dir: str | None = None
    """Where the examples of a file of 4 MB or more are kept once they are tokenized; null is ~/.cache/megalith."""

    def file_lists(self) -> Iterator[tuple[str, Any]]:
        """Yields each of `train`, `validation` and `test` that is set, with its name."""
        for part in ("train", "validation", "test"):
            if (files := getattr(self, part, None)) is not None:
                yield part, files

    def all_sets(self) -> list[FileWithTargets]:
        """Returns the files of training, validation and the test."""
        return [paths for _, files in self.file_lists() for paths in files.sets()]


class IgnoredColumns(Section):
    """The base of a `data.columns` section that lets the user declare columns irrelevant."""

    ignore: Strings | None = None
    """Columns that do not matter, although their names suggest that they change what a row means."""


def check_probabilities(probabilities: list[float] | None, train: FileList) -> None:
    """Raises a ValueError unless `data.probabilities` is unset, or gives each training file a share."""
    if probabilities is not None and (len(probabilities) != len(train.sets()) or not any(probabilities)):
        raise ValueError("`data.probabilities` needs a number for each training file, not all of them 0")
