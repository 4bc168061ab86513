"""The settings of classification and regression."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from megalith.train.config.task_settings import IgnoredColumns
from megalith.train.tasks.labelled.settings import ClassData, check_distinct_labels


class ClassColumns(IgnoredColumns):
    """The columns of a table of classified texts."""

    text: str | None = None
    """The column of texts, by its name or its number from 0; null is `text`, `sentence` or one of GLUE's."""
    text_pair: str | None = None
    """The column of second texts; null is `text_pair` or one of GLUE's, if the table has it."""
    label: str | None = None
    """The column of labels; null is `label` or one of GLUE's. -1 is the last."""


class ClassificationData(ClassData):
    """The `data` section for learning a class, several labels or a number for each text, or pair of texts."""

    families: ClassVar[tuple[str, ...]] = ("bert", "gpt")

    kind: Literal["classification"] = "classification"
    columns: ClassColumns = ClassColumns()
    labels: list[str] | None = Field(None, min_length=2)
    """The classes or tags, in order; the files may give their numbers. Null finds them in the training files."""
    regression: bool | None = None
    """Predict a number. Null does so if all labels are numbers, and some are not integers."""
    cut: Literal["right", "left"] = "right"
    """Which end of an over-long text is lost."""
    label_separator: str | None = Field(None, min_length=1)
    """What stands between a row's labels, as in joy|fear. With it, a row may have any number of labels."""
    threshold: float | None = Field(None, gt=0, lt=1)
    """Several labels: predict those above this probability; null takes the best for validation's micro F1."""
    validation_share: Literal["auto"] | Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the training texts to validate on instead; auto is a tenth, if there is no data.validation."""

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds validation on a share of the training files, if there are no other files for it."""
        share = {} if values.get("data.validation.files") else {"data.validation_share": "auto"}
        return {**super().defaults(values), **share}

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        """Refuses repeated labels, settings for classes in a regression, and two sources of validation rows."""
        check_distinct_labels(self.labels)
        if self.regression and self.labels is not None:
            raise ValueError("`data.labels` names classes, and `data.regression` has none; keep one")
        if self.regression:
            fields = ("label_separator", "threshold", "class_weights", "label_smoothing")
            self.refuse_changed("data", fields, "is for classes, and `data.regression` has none; keep one")
        if self.validation and self.validation_share != "auto":
            self.refuse_changed(
                "data", ("validation_share",), "is for a run without `data.validation.files`; keep one"
            )
        return self
