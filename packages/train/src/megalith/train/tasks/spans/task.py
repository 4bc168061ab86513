"""Training a head that finds a question's answer in its context."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megalith.models import HeadConfig
from megalith.train.tasks.labelled.examples import Reading
from megalith.train.tasks.labelled.task import LabelledTask
from megalith.train.tasks.shared.showing import marked
from megalith.train.tasks.spans.labelling import UNANSWERED, Spans, abstaining_if


class SpanTask(LabelledTask):
    labelling_class = Spans
    labelling: Spans

    def find_head(self, earlier: HeadConfig | None) -> tuple[str, Sequence[str]]:
        if all(seen.name == UNANSWERED for seen in self.labels):
            raise self.labels[0].first.refusal(
                "neither this question nor any other has an answer. Name the column that has them in "
                "`data.columns.answers`."
            )
        return "spans", ()

    def learnt_reading(self, reading: Reading) -> Reading:
        return abstaining_if(self._unanswered > 0, reading)

    def describe_labels(self) -> Iterator[str]:
        yield f"{sum(seen.times for seen in self.labels):,} questions, of which {self._unanswered:,} have no answer"

    @property
    def _unanswered(self) -> int:
        return sum(seen.times for seen in self.labels if seen.name == UNANSWERED)

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        ids, (first, last) = sample["tokens"][: sample["lengths"]], sample["labels"]
        yield marked(self.labelling.tokenizer, ids, [first <= place <= last for place in range(len(ids))])
