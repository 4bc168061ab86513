"""The settings that the tasks with a head share."""

import itertools
from collections.abc import Mapping
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator

from megalith.models import ModelConfig
from megalith.train.config.scoring import MetricConfig, ScoredSets, check_one_for_each_file
from megalith.train.config.section import Section
from megalith.train.config.task_settings import FileList, FileWithTargets, SampleShape, Strings, TableData

ClassWeights = Literal["balanced"] | list[NonNegativeFloat] | dict[str, NonNegativeFloat]


class LabelledFiles(FileList):
    """Files of labelled examples."""

    files: Strings
    """CSV, TSV, JSON, JSON Lines or Parquet tables; for tagging also CoNLL, and for spans SQuAD's JSON."""
    targets: Strings | None = None
    """tagging: for each file of sentences, one a line, a file with their tags."""

    def sets(self) -> list[FileWithTargets]:
        """Returns each file with its file of labels, or with None."""
        return list(itertools.zip_longest(self.files, self.targets or ()))


class ScoredLabelledFiles(LabelledFiles, ScoredSets):
    """The files of validation or the test. `metric` adds a score to those that the head always gets."""

    metric: MetricConfig | None = None


class HeadSettings(Section):
    """How the head departs from the one that transformers gives the architecture."""

    pooler: Literal["usual", "none", "tanh", "relu", "gelu"] = "usual"
    """The activation of a dense layer before the head's output. transformers loads only the usual one."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """Dropout before the head's output; null is the architecture's usual."""


class LabelledData(TableData):
    """The base of the `data` section of a task with a head. A subclass narrows `kind` and `columns`."""

    families: ClassVar[tuple[str, ...]] = ("bert",)
    default_max_length: ClassVar[int] = 512
    takes_target_files: ClassVar[bool] = False
    """Whether the labels may be in a file of their own, which `targets` names."""

    kind: str
    train: LabelledFiles
    validation: ScoredLabelledFiles | None = None
    test: ScoredLabelledFiles | None = None
    columns: Section
    head: HeadSettings = HeadSettings()
    header: bool | None = None
    """Whether CSV and TSV files name their columns; null is yes, unless data.columns gives only numbers."""
    max_length: PositiveInt | None = None
    """The most tokens of an example; null is 512 (for spans 384), or the model's limit if that is lower."""
    drop_last: bool = False
    """Skip the rows that do not fill an epoch's last batch."""

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the usual recipe for fine-tuning BERT."""
        return {
            "batch.micro_size": 32,
            "duration.epochs": 3,
            "optimizer.lr": 5e-5,
            "schedule.kind": "linear",
            "schedule.warmup_fraction": 0.1,
        }

    def sample_shape(self, model: ModelConfig) -> SampleShape:
        """Returns the length to which examples are cut."""
        return SampleShape(self.max_length or min(self.default_max_length, model.max_positions))

    @model_validator(mode="after")
    def _check_file_lists(self) -> Self:
        """Refuses target files where the task takes none, and lists that do not have one entry for each file."""
        for part, files in self.file_lists():
            if not self.takes_target_files:
                reason = "is for tagging; put the labels in the table"
                files.refuse_changed(f"data.{part}", ("targets",), reason)
            check_one_for_each_file(files, part, "targets", "files")
            if isinstance(files, ScoredLabelledFiles):
                files.check_sets(part, "files", has_metric=files.metric is not None)
        return self


class ClassData(LabelledData):
    """The base of the `data` section of a task whose head chooses among classes or tags."""

    takes_teacher: ClassVar[bool] = True

    class_weights: ClassWeights | None = None
    """Each class's weight in the training loss: a list in the labels' order, a mapping by name, or balanced."""
    label_smoothing: float = Field(0, ge=0, lt=1)
    """The share of each training target that is spread evenly over all classes."""


def check_distinct_labels(labels: list[str] | None) -> None:
    """Raises a ValueError if `data.labels` repeats a name."""
    if labels and len(set(labels)) < len(labels):
        raise ValueError("`data.labels` has a name twice; remove one")
