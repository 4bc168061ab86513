"""The settings of classification and regression."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from megalith.train.config.task_settings import IgnoredColumns
from megalith.train.tasks.labelled.settings import LabelledData, check_distinct_labels


class ClassColumns(IgnoredColumns):
    """The columns of a table of classified texts."""

    text: str | None = None
    """The column of texts, by its name or its number from 0; null is `text`, `sentence` or one of GLUE's."""
    text_pair: str | None = None
    """The column of second texts; null is `text_pair` or one of GLUE's, if the table has it."""
    label: str | None = None
    """The column of labels; null is `label` or one of GLUE's. -1 is the last."""


class ClassificationData(LabelledData):
    """The `data` section for learning a class or a number for each text, or pair of texts."""

    families: ClassVar[tuple[str, ...]] = ("bert", "gpt")

    kind: Literal["classification"] = "classification"
    columns: ClassColumns = ClassColumns()
    labels: list[str] | None = Field(None, min_length=2)
    """The classes or tags, in order; the files may give their numbers. Null finds them in the training files."""
    regression: bool | None = None
    """Predict a number. Null does so if all labels are numbers, and some are not integers."""
    cut: Literal["right", "left"] = "right"
    """Which end of an over-long text is lost."""

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        check_distinct_labels(self.labels)
        if self.regression and self.labels is not None:
            raise ValueError("`data.labels` names classes, and `data.regression` has none; keep one")
        return self
