"""The settings of tagging."""

from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from megalith.train.config.section import Section
from megalith.train.tasks.labelled.settings import ClassData, check_distinct_labels


class TagColumns(Section):
    """The columns of a table or a CoNLL file of tagged words."""

    tokens: str | None = None
    """The column of words; null is `tokens` or `words`, and in CoNLL the first."""
    tags: str | None = None
    """The column of their tags; null is `tags`, `ner_tags` or `labels`, and in CoNLL the last."""


class TaggingData(ClassData):
    """The `data` section for learning a tag for each word."""

    takes_target_files: ClassVar[bool] = True

    kind: Literal["tagging"] = "tagging"
    columns: TagColumns = TagColumns()
    labels: list[str] | None = Field(None, min_length=2)
    """The tags, in order; the files may give their numbers. Null finds them in the training files."""
    every_piece: bool = False
    """Train every token of a word on its tag, and not only the first. Validation and test still go by the first."""
    edge_tag: str | None = None
    """A tag that the special tokens around a sentence, such as [CLS], are trained on; null leaves them out."""

    @model_validator(mode="after")
    def _check_labels(self) -> Self:
        check_distinct_labels(self.labels)
        return self
