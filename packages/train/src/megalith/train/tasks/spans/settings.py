"""The settings of extractive question answering."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from megalith.train.config.section import Section
from megalith.train.tasks.labelled.settings import LabelledData


class SpanColumns(Section):
    """The columns of a table of questions."""

    question: str | None = None
    """The column of questions; null is `question`."""
    context: str | None = None
    """The column of the texts that answer them; null is `context`."""
    answers: str | None = None
    """The column of answers; null is `answers` or `answer`. An empty one says that the context has none."""


class SpanData(LabelledData):
    """The `data` section for learning which span of a context answers a question."""

    default_max_length: ClassVar[int] = 384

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

    @classmethod
    def defaults(cls, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the usual recipe for SQuAD."""
        return {**super().defaults(values), "batch.micro_size": 16, "duration.epochs": 2}
