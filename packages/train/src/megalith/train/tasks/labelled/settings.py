"""Settings for labelled texts: classes and numbers, tags, and answers to questions."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from megalith.train.config.rows import IgnoredColumns, Strings, TableData
from megalith.train.config.scoring import MetricConfig, ScoredSets, check_one_each
from megalith.train.config.section import Section

_USUAL = {
    "batch.micro_size": 32,
    "duration.epochs": 3,
    "optimizer.lr": 5e-5,
    "schedule.kind": "linear",
    "schedule.warmup_fraction": 0.1,
}
DEFAULTS: dict[str, dict[str, Any]] = {
    "classification": _USUAL,
    "tagging": _USUAL,
    "spans": _USUAL | {"batch.micro_size": 16, "duration.epochs": 2},
}
"""By kind, the native fields that a run gets unless it sets them."""


class LabelledFiles(Section):
    files: Strings
    """CSV, TSV, JSON, JSON Lines or Parquet tables; for tagging also CoNLL, and for spans SQuAD's JSON."""
    targets: Strings | None = None
    """tagging: for each file of sentences, one a line, a file with their tags."""


class ScoredLabelledFiles(LabelledFiles, ScoredSets):
    metric: MetricConfig | None = None


class HeadChoice(Section):
    pooler: Literal["usual", "none", "tanh", "relu", "gelu"] = "usual"
    """The activation of a dense layer before the head's output. transformers loads only the usual one."""
    dropout: float | None = Field(None, ge=0, lt=1)
    """Dropout before the head's output; null is the architecture's usual."""


class LabelledData(TableData):
    usual_length: ClassVar[int] = 512

    kind: str
    train: LabelledFiles
    validation: ScoredLabelledFiles | None = None
    test: ScoredLabelledFiles | None = None
    columns: Section
    head: HeadChoice = HeadChoice()
    header: bool | None = None
    """Whether CSV and TSV files name their columns; null is yes, unless data.columns gives only numbers."""
    max_length: PositiveInt | None = None
    """The most tokens of an example; null is 512 (for spans 384), or the model's limit if that is lower."""
    drop_last: bool = False
    """Skip the rows that do not fill an epoch's last batch."""

    @model_validator(mode="after")
    def _lists_agree(self) -> Self:
        for part in ("train", "validation", "test"):
            if (files := getattr(self, part)) is None:
                continue
            if self.kind != "tagging":
                files.refuse_changed(
                    f"data.{part}", ("targets",), "is for tagging; put the labels in the table"
                )
            check_one_each(files, part, "targets", "files")
            if isinstance(files, ScoredLabelledFiles):
                files.check_sets(part, "files", files.metric is not None)
        labels = getattr(self, "labels", None) or []
        if len(set(labels)) < len(labels):
            raise ValueError("`data.labels` has a name twice; remove one")
        return self


class ClassColumns(IgnoredColumns):
    text: str | None = None
    """The column of texts, by its name or its number from 0; null is `text`, `sentence` or one of GLUE's."""
    text_pair: str | None = None
    """The column of second texts; null is `text_pair` or one of GLUE's, if the table has it."""
    label: str | None = None
    """The column of labels; null is `label` or one of GLUE's. -1 is the last."""


class ClassificationData(LabelledData):
    """A class or a number for each text, or pair of texts."""

    kind: Literal["classification"] = "classification"
    columns: ClassColumns = ClassColumns()
    labels: list[str] | None = Field(None, min_length=2)
    """The classes or tags, in order; the files may give their numbers. Null finds them in the training files."""
    regression: bool | None = None
    """Predict a number. Null does so if all labels are numbers, and some are no integers."""
    cut: Literal["right", "left"] = "right"
    """Which end of an over-long text is lost."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if self.regression:
            self.refuse_changed(
                "data", ("labels",), "names classes, and `data.regression` has none; keep one"
            )
        return self


class TagColumns(Section):
    tokens: str | None = None
    """The column of words; null is `tokens` or `words`, and in CoNLL the first."""
    tags: str | None = None
    """The column of their tags; null is `tags`, `ner_tags` or `labels`, and in CoNLL the last."""


class TaggingData(LabelledData):
    """A tag for each word."""

    kind: Literal["tagging"] = "tagging"
    columns: TagColumns = TagColumns()
    labels: list[str] | None = Field(None, min_length=2)
    every_piece: bool = False
    """Train every token of a word on its tag, and not only the first. Validation and test still go by the first."""
    edge_tag: str | None = None
    """A tag that the special tokens around a sentence, such as [CLS], are trained on; null leaves them out."""


class SpanColumns(Section):
    question: str | None = None
    """The column of questions; null is `question`."""
    context: str | None = None
    """The column of the texts that answer them; null is `context`."""
    answers: str | None = None
    """The column of answers; null is `answers` or `answer`. An empty one says that the context has none."""


class SpanData(LabelledData):
    """For each question, the stretch of its context that answers it."""

    usual_length: ClassVar[int] = 384

    kind: Literal["spans"] = "spans"
    columns: SpanColumns = SpanColumns()
    stride: PositiveInt | None = None
    """Tokens from the start of one window on a long context to the next; null makes them overlap by 128."""
    max_question_length: PositiveInt = 64
    """Longer questions are cut to this many tokens."""
    max_answer_length: PositiveInt = 30
    """The most tokens of a predicted answer."""
    no_answer_threshold: float | None = None
    """Give no answer if that outscores the best span by more. Null is 0 if training has such questions, else never."""
