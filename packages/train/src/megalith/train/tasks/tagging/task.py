"""Training a head that tags words."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from megalith.eval import is_entity_tag
from megalith.models import HeadConfig
from megalith.train.errors import TrainError
from megalith.train.tasks.labelled.examples import Example, refuse_twins
from megalith.train.tasks.labelled.labelling import listed_counts
from megalith.train.tasks.labelled.rows import TokenRows
from megalith.train.tasks.labelled.settings import TaggingData
from megalith.train.tasks.labelled.survey import stored_order
from megalith.train.tasks.labelled.task import LabelledTask
from megalith.train.tasks.tagging.labelling import Tags

logger = logging.getLogger("megalith.train")

_FEW = 10


class TaggingTask(LabelledTask):
    labelling_class = Tags
    labelling: Tags

    def find_head(self, earlier: HeadConfig | None) -> tuple[str, Sequence[str]]:
        data, tags = self.config.data, {seen.name for seen in self.labels}
        assert isinstance(data, TaggingData)
        if sum(one.rows for one in self.surveys) > _FEW and all(one.most_texts == 1 for one in self.surveys):
            logger.warning(
                f"Each example of {data.train.files[0]} is one word, which the model sees with no context. Give a "
                "sentence in each row, or CoNLL with a blank line after each sentence."
            )
        if data.labels:
            return "tagging", data.labels
        if earlier and self.keeps(earlier, "tagging", self.labels):
            return "tagging", earlier.labels
        if untagged := next((seen for seen in self.labels if seen.name in ("-1", "-100")), None):
            raise untagged.first.refusal(
                f"the tag {untagged.name} usually says that a word has none. Give it one, such as O; or, if it is a "
                "tag, list all tags in `data.labels`."
            )
        if (stored := stored_order(self.surveys)) and tags <= set(stored):
            return "tagging", stored
        files = ", ".join(data.train.files)
        if len(tags) < 2:
            raise TrainError(
                f"{files}: every tag is {min(tags)!r}. Name another column in `data.columns.tags`."
            )
        if all(tag.isdecimal() for tag in tags):
            logger.warning(
                f"The tags of {files} are numbers. To score entities, give their names in `data.labels`."
            )
            return "tagging", sorted(tags, key=int)
        refuse_twins((seen.first._replace(label=seen.name) for seen in self.labels), "tag")
        # One slip would otherwise turn the score of entities into one of words.
        odd = [seen for seen in self.labels if not is_entity_tag(seen.name)]
        if odd and "O" in tags and any(tag.startswith(("B-", "B_")) for tag in tags):
            raise odd[0].first.refusal(
                f"the tag {odd[0].name!r} is not O, B-TYPE or I-TYPE, as the others are. Correct "
                "it, or list all tags in `data.labels`."
            )
        return "tagging", sorted(tags, key=lambda tag: (tag != "O", tag[2:] if not odd else "", tag))

    def training_rows(self, examples: Sequence[Example]) -> TokenRows:
        data, labels = self.config.data, self.labelling.head.labels
        assert isinstance(data, TaggingData)
        edge = -1 if data.edge_tag is None else self.labelling.label_numbers.find(data.edge_tag)
        if edge is None:
            raise TrainError(
                f"`data.edge_tag` is {data.edge_tag}, which is no tag; use one of {', '.join(labels)}."
            )
        return self.labelling.encode(examples, data.every_piece, edge)

    def describe_labels(self) -> Iterator[str]:
        yield f"{len(self.labelling.head.labels):,} tags: {listed_counts(self.label_counts())}"
        if not self.labelling.has_entities:
            yield "They are not of the form O, B-TYPE and I-TYPE, so f1 is the macro F1 of words."

    def describe_sample(self, sample: Mapping[str, Any]) -> Iterator[str]:
        tokens = self.labelling.tokenizer.readable_tokens(sample["tokens"][: sample["lengths"]].tolist())
        pairs = zip(tokens, sample["labels"], strict=False)
        yield " ".join(
            token if tag < 0 else f"⟦{token}/{self.labelling.head.labels[tag]}⟧" for token, tag in pairs
        )
