"""Training a head that finds a question's answer in its context."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megalith.models import HeadConfig
from megalith.train.heads.examples import Example, Reading
from megalith.train.heads.spans import Spans, abstaining_if_needed
from megalith.train.tasks.labelled import LabelledTask
from megalith.train.tasks.showing import marked


class SpanTask(LabelledTask):
    labelling_class = Spans
    labelling: Spans

    def find_head(self, examples: Sequence[Example], earlier: HeadConfig | None) -> tuple[str, Sequence[str]]:
        if not any(example.label for example in examples):
            raise examples[0].refusal(
                "neither this question nor any other has an answer. Name the column that has them in "
                "`data.columns.answers`."
            )
        return "spans", ()

    def learnt_reading(self, reading: Reading, examples: Sequence[Example]) -> Reading:
        return abstaining_if_needed(reading, examples)

    def describe_labels(self, examples: Sequence[Example]) -> Iterator[str]:
        without = sum(not example.label for example in examples)
        yield f"{len(examples):,} questions, of which {without:,} have no answer"

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        ids, (first, last) = sample["tokens"][: sample["lengths"]], sample["labels"]
        yield marked(self.labelling.tokenizer, ids, [first <= place <= last for place in range(len(ids))])
