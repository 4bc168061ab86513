"""Trains a head that finds a question's answer in its context."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megalith.models import HeadConfig
from megalith.train.tasks.labelled.input_format import InputFormat
from megalith.train.tasks.labelled.task import LabelledTask
from megalith.train.tasks.shared.showing import marked
from megalith.train.tasks.spans.processor import UNANSWERED, SpanProcessor, allowing_no_answer


class SpanTask(LabelledTask):
    """Trains extractive question answering. The loss is the cross-entropy of the answer's first and last position."""

    processor_class = SpanProcessor
    row_count_fields = ("data.max_length", "data.stride", "data.max_question_length")

    def choose_head(self, existing: HeadConfig | None) -> tuple[str, Sequence[str]]:
        """Returns a span head, which has no labels. Raises if no question has an answer."""
        if all(seen.name == UNANSWERED for seen in self.labels):
            raise self.labels[0].first.error(
                "neither this question nor any other has an answer. Name the column that has them in "
                "`data.columns.answers`."
            )
        return "spans", ()

    def final_format(self, form: InputFormat) -> InputFormat:
        """Lets the model give no answer if some training questions have none."""
        return allowing_no_answer(form) if self._count_unanswered() else form

    def describe_labels(self) -> Iterator[str]:
        """Yields how many questions there are, and how many have no answer."""
        questions = sum(seen.times for seen in self.labels)
        yield f"{questions:,} questions, of which {self._count_unanswered():,} have no answer"

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        """Yields the row's text, with its answer marked."""
        ids, (first, last) = sample["tokens"][: sample["lengths"]], sample["labels"]
        yield marked(
            self.processor.tokenizer, ids, [first <= position <= last for position in range(len(ids))]
        )

    def _count_unanswered(self) -> int:
        return sum(seen.times for seen in self.labels if seen.name == UNANSWERED)
